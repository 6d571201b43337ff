"""Products of many axes written as products of matrices."""

import onnx_ir as ir

from bringup.rules.builder import Builder
from bringup.rules.match import Match
from bringup.rules.rule import rule


@rule("MatMul", when=lambda m: m.rank("A") > 2 and m.rank("B") == 2, host_layout=True)
def flatten_matmul(m: Match, op: Builder) -> ir.Value:
    """A MatMul of three or more axes by a matrix becomes a MatMul of two matrices, reshaped."""
    # [..., k] @ [k, n] -> reshape([rows, k] @ [k, n], [..., n])
    a = m["A"]
    b = m["B"]
    product = op.MatMul(op.Flatten(a, axis=m.rank(a) - 1), b)
    sizes = [dim if isinstance(dim, int) else -1 for dim in (*m.dims(a)[:-1], m.dims(b)[1])]
    if sizes.count(-1) <= 1 and 0 not in sizes:
        return op.Reshape(product, sizes)
    # Without allowzero, a size of 0 would mean "as in the product". So this declines before opset 14.
    shape = op.Concat(op.slice(op.Shape(a), 0, 0, -1), op.slice(op.Shape(b), 0, 1), axis=0)
    return op.Reshape(product, shape, allowzero=1)
