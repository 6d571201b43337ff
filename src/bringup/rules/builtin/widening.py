"""Computing 16-bit floats in float32."""

from collections.abc import Sequence

import onnx_ir as ir

from bringup.graph.operators import TRAITS, Trait
from bringup.graph.walk import subgraphs, writes
from bringup.rules.builder import HALF_TYPES, Builder
from bringup.rules.match import Match
from bringup.rules.rule import rule

# Exact in themselves, but they count in the data's type, or compare with a float32 attribute.
_COMPUTE = ("Range", "Shrink", "ThresholdedRelu")
# These have no trait to say so, but only move data, or have a type as part of their meaning.
_KEEP = ("BitCast", "CenterCropPad", "DequantizeLinear", "DequantizePacked", "TensorScatter", "Unpack")
_EXACT_REDUCTIONS = (None, "none", "max", "min")


def computes_in_half(m: Match) -> bool:
    """Say whether the root is an ONNX operator that does arithmetic on 16-bit floats, and gives them."""
    node = m.node
    kind = m.node.op_type
    if node.domain or kind not in TRAITS or kind in _KEEP or list(subgraphs(node)):
        return False
    if TRAITS[kind] & (Trait.EXACT | Trait.RANDOM) and kind not in _COMPUTE:
        return False
    inputs, outputs = (list(map(m.facts.dtype, values)) for values in (m.inputs, writes(node)))
    if None in inputs + outputs or any(set(HALF_TYPES).isdisjoint(types) for types in (inputs, outputs)):
        return False
    if kind in ("Resize", "Upsample"):
        return bool(m.attribute("mode") != "nearest")
    return not kind.startswith("Scatter") or m.attribute("reduction") not in _EXACT_REDUCTIONS


def wide_inputs(m: Match, op: Builder) -> list[ir.Value | None]:
    wide = {value: op.wide(value) for value in dict.fromkeys(m.inputs)}
    return [None if value is None else wide[value] for value in m.node.inputs]


def cast_back(m: Match, op: Builder, results: Sequence[ir.Value | None]) -> list[ir.Value | None]:
    return [
        op.cast(new, m.dtype(old)) if new is not None and old.name else None
        for old, new in zip(m.node.outputs, results, strict=False)
    ]


@rule("*", when=computes_in_half)
def widen_to_float32(m: Match, op: Builder) -> list[ir.Value | None]:
    """Arithmetic in float16 or bfloat16 is done in float32, between Casts."""
    node = m.node
    results = op.add(node.op_type, wide_inputs(m, op), list(node.attributes.values()), len(node.outputs))
    for old, new in zip(node.outputs, results, strict=True):
        if not old.name:  # An omitted output can change what an operator does.
            new.name = ""
    return cast_back(m, op, results)
