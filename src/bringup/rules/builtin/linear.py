"""Bringing matrix products to the form of a linear layer: MatMul, then Add of a vector.

The order matters. A zero bias comes last, or it would leave each real bias behind.
"""

import numpy as np
import onnx_ir as ir

from bringup.rules.builder import Builder
from bringup.rules.match import Match
from bringup.rules.rule import rule


def _is_bias(m: Match, bias: ir.Value, result: ir.Value) -> bool:
    """Say whether `bias` has one element for each of the last axis of `result`, and adds no axis."""
    dims = m.facts.dims(bias)
    wanted = m.dims(result)
    if not dims or not 0 < len(dims) <= len(wanted) or not isinstance(wanted[-1], int):
        return False
    return dims[-1] == wanted[-1] and all(dim == 1 for dim in dims[:-1])


def _rank_of_a(m: Match) -> int:
    return m.rank("A") if m.opset >= 29 else 2  # From then on, a Gemm takes an A of any rank.


def _last_two_swapped(m: Match) -> list[int]:
    *leading, rows, columns = range(_rank_of_a(m))
    return [*leading, columns, rows]


@rule("Gemm", host_layout=True)
def gemm_to_matmul(m: Match, op: Builder) -> ir.Value:
    """Gemm becomes MatMul and Add."""
    alpha = m.attribute("alpha")
    beta = m.attribute("beta")

    def gemm(a: ir.Value, b: ir.Value, bias: ir.Value | None = None) -> ir.Value:
        a = op.Transpose(a, perm=_last_two_swapped(m)) if m.attribute("transA") and _rank_of_a(m) > 1 else a
        b = op.Transpose(b, perm=[1, 0]) if m.attribute("transB") else b
        y = op.MatMul(a, b) if alpha == 1 else op.Mul(op.MatMul(a, b), alpha)
        return y if bias is None else op.Add(y, bias if beta == 1 else op.Mul(bias, beta))

    operands = m.inputs[:2] if beta == 0 else m.inputs
    # Before it is scaled, a product may be far larger than the result.
    is_scaled = alpha != 1 or (beta != 1 and len(operands) > 2)
    return op.widened(gemm, *operands) if is_scaled else gemm(*operands)


@rule(
    "(x, w, shape, b) => (y) { p = MatMul(x, w)  r = Reshape <allowzero = @zero> (p, shape)  y = Add(r, b) }",
    when=lambda m: _is_bias(m, m["b"], m["r"]) and m.dims("p")[-1:] == m.dims("r")[-1:],
    host_layout=True,
)
def bias_before_reshape(m: Match, op: Builder) -> ir.Value:
    """A bias moves before a Reshape that keeps a MatMul's last axis."""
    bias = m["b"] if m.rank("b") == 1 else op.Reshape(m["b"], [-1])
    return op.like(m.nodes[1], op.Add(op.MatMul(m["x"], m["w"]), bias), m["shape"])


@rule("MatMul", when=lambda m: m.rank("B") == 2)
def add_zero_bias(m: Match, op: Builder) -> ir.Value | None:
    """A MatMul by a matrix, with no bias, gains a bias of zeros."""
    y = m.node.outputs[0]
    width = m.dims("B")[1]
    users = [] if y.is_graph_output() else list(y.uses())
    if len(users) == 1 and users[0].node.op_type == "Add":
        other = users[0].node.inputs[1 - users[0].idx]
        if other is not None and _is_bias(m, other, y):
            return None
    return (
        op.Add(op.MatMul(m["A"], m["B"]), np.zeros(width)) if isinstance(width, int) and m.dims(y) else None
    )
