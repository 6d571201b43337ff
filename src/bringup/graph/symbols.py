"""Naming a model's open dimensions by their true equalities, so that nothing broadcasts at run time.

Compilers that take open dimensions assume that much. This proves it, for operators that treat every size
alike; a model with any other is left to be compiled for each shape.
"""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from bringup.graph.copy import copy_model
from bringup.graph.operators import Trait, has_trait
from bringup.graph.refine import set_description
from bringup.graph.shapes import Dim, Dims, dims_of, infer, is_static, volume
from bringup.graph.walk import is_constant, name_of, operations, real_inputs, writes

InputDims = Mapping[str, Sequence[int | str]]  # The dimensions of each input.

_MOST_ROUNDS = 64


def generalise(model: ir.Model) -> tuple[ir.Model, InputDims] | None:
    """Return a model that is right for all inputs that `accepts`, and its signature; or None."""
    declared = {name_of(value): dims_of(value) for value in real_inputs(model.graph)}
    tensors = all(isinstance(value.type, ir.TensorType) for value in real_inputs(model.graph))
    if None in declared.values() or not tensors:
        return None
    names: dict[object, str] = {}
    signature = {
        name: tuple(
            dim if isinstance(dim, int) else names.setdefault(dim or (name, axis), f"d{len(names)}")
            for axis, dim in enumerate(dims or ())
        )
        for name, dims in declared.items()
    }
    for _ in range(_MOST_ROUNDS):
        known = infer(model, signature)
        shapes = {name: entry.dims for name, entry in known.items()}
        try:
            pairs = (pair for node in operations(model.graph) for pair in _must_match(node, shapes))
            clash = next(((a, b) for a, b in pairs if a != b or a is None), None)
        except _UnprovenError:
            return None
        if clash is None:
            made = copy_model(model)
            for value in (*real_inputs(made.graph), *(v for node in made.graph for v in writes(node))):
                set_description(value, known.get(name_of(value)))
            return made, signature
        old, new = clash if isinstance(clash[0], str) else clash[::-1]
        if old not in names.values() or not (isinstance(new, int) or new in names.values()):
            return None
        assert new is not None
        signature = {name: tuple(new if d == old else d for d in dims) for name, dims in signature.items()}
    return None


def accepts(signature: InputDims, shapes: Mapping[str, Sequence[int]]) -> bool:
    sizes: dict[str, int] = {}
    return all(
        len(dims) == len(shapes[name])
        and all(
            size == dim if isinstance(dim, int) else 0 < size == sizes.setdefault(dim, size)
            for dim, size in zip(dims, shapes[name], strict=True)
        )
        for name, dims in signature.items()
    )


class _UnprovenError(Exception):
    pass


def _must_match(node: ir.Node, shapes: Mapping[str, Dims | None]) -> Iterator[tuple[Dim, Dim]]:
    given = [value for value in node.inputs if value is not None]
    operands = [dims for value in given if (dims := shapes.get(name_of(value))) is not None]
    op = "" if node.domain or len(operands) < len(given) else node.op_type
    if op == "PRelu":
        yield from _stretched(operands[1], operands[0])
    elif has_trait(op, Trait.BROADCASTS):
        yield from _aligned(operands)
    elif op == "MatMul":
        left, right = operands
        yield left[-1], right[-min(2, len(right))]
        yield from _aligned([left[:-2], right[:-2]])
    elif op == "Gemm":
        left, right = (
            (*dims[:-2], *dims[-2:][::-1]) if node.attributes.get_int(flag, 0) else dims
            for dims, flag in zip(operands, ("transA", "transB"), strict=False)
        )
        yield left[-1], right[0]
        for bias in operands[2:]:
            yield from _stretched(bias, (*left[:-1], right[1]))
    elif has_trait(op, Trait.ANY_BATCH):
        if not is_static(operands[0][1:]) or not all(map(is_constant, given[1:])):
            raise _UnprovenError
        if op == "Reshape":  # Otherwise it would be valid for only some sizes.
            result = shapes.get(name_of(node.outputs[0]))
            if not result or isinstance(result[0], int) or volume(result[1:]) != volume(operands[0][1:]):
                raise _UnprovenError
    elif not has_trait(op, Trait.ANY_SIZE) and not (op and _has_fixed_sizes(node, shapes)):
        raise _UnprovenError


def _has_fixed_sizes(node: ir.Node, shapes: Mapping[str, Dims | None]) -> bool:
    values = [value for value in (*node.inputs, *writes(node)) if value is not None]
    return all(is_static(shapes.get(name_of(value))) for value in values)


def _aligned(operands: Sequence[Dims]) -> Iterator[tuple[Dim, Dim]]:
    for axis in range(1, max(map(len, operands)) + 1):
        sizes = [dims[-axis] for dims in operands if len(dims) >= axis and dims[-axis] != 1]
        yield from ((sizes[0], size) for size in sizes[1:])


def _stretched(small: Dims, full: Dims) -> Iterator[tuple[Dim, Dim]]:
    """Here only one of the two may broadcast."""
    return ((a, b) for a, b in zip(reversed(small), reversed(full), strict=False) if a != 1)
