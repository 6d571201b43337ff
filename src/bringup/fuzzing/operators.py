"""Adding any one operator to a sketch: by its schema and its traits, and by a recipe where it needs one."""

import functools
import re
from typing import Any

import onnx

from bringup.fuzzing import recipes_indexing, recipes_layers  # noqa: F401  # They fill RECIPES.
from bringup.fuzzing.draws import NotValidError
from bringup.fuzzing.graph_builder import RandomGraphBuilder, Sketched, current_schema, types_of
from bringup.fuzzing.recipes import RECIPES, Arguments, OperandRecipe
from bringup.graph.operators import TRAITS, Trait, has_trait

OLDEST_OPSET = 9
_PLAIN = OperandRecipe(lambda g, op, x: {})
_KIND = onnx.defs.OpSchema.AttrType
_OPTION = onnx.defs.OpSchema.FormalParameterOption
# These name a type, or ask for what the reference does not do.
_LEFT_ALONE = frozenset("stash_type dtype output_dtype output_datatype precision saturate seed".split())
_FLOATS = {"epsilon": (1e-3, 0.5), "lambd": (0, 1.5)}


@functools.cache
def opsets_of(op: str) -> tuple[int, ...]:
    """Return the opsets at which an operator is new or changed, and can be generated."""
    versions = {max(OLDEST_OPSET, s.since_version) for s in _all_schemas() if (s.domain, s.name) == ("", op)}
    return tuple(opset for opset in sorted(versions) if _can_generate(op, opset))


@functools.cache
def _all_schemas() -> list[onnx.defs.OpSchema]:
    return list(onnx.defs.get_all_schemas_with_history())


def _can_generate(op: str, opset: int) -> bool:
    schema = current_schema(op, opset)
    if schema is None or has_trait(op, Trait.RANDOM) or not types_of(op, opset, 0):
        return False
    needs_more = any(parameter.option == _OPTION.Single for parameter in schema.inputs[1:])
    is_plain = not any(attribute.required for attribute in schema.attributes.values())
    gives_tensors = any(kind.startswith("tensor(") for kind in schema.outputs[0].types)
    return gives_tensors and (
        op in RECIPES or (is_plain and (has_trait(op, Trait.BROADCASTS) or not needs_more))
    )


def generated_operators() -> list[str]:
    return [op for op in sorted(TRAITS) if opsets_of(op)]


def first_operand(g: RandomGraphBuilder, op: str, dtype: Any = None) -> Sketched:
    recipe = RECIPES.get(op, _PLAIN)
    dtype = dtype or g.one(*types_of(op, g.opset, 0))
    shape = recipe.fitted(g, g.shape(g.one(*recipe.ranks)))
    if shape and g.chance(0.03):
        empty = g.between(0, len(shape) - 1)
        shape = (*shape[:empty], 0, *shape[empty + 1 :])
        g.has_empty_data = True
    # Importers compute on constants with code of their own.
    return g.constant(g.values(shape, dtype)) if g.chance(0.06) else g.data(shape, dtype)


def apply(g: RandomGraphBuilder, op: str, x: Sketched, **fixed: Any) -> Sketched:
    """Add an operator that reads `x`. Other operands, and attributes that are not `fixed`, are drawn."""
    schema = current_schema(op, g.opset)
    recipe = RECIPES.get(op, _PLAIN)
    if schema is None or x.rank not in recipe.ranks:
        raise NotValidError
    arguments: Arguments = recipe.make(g, op, x) | fixed
    operands = arguments.get("operands") or [x]
    if op not in RECIPES and has_trait(op, Trait.BROADCASTS):
        more = g.between(0, 3) if schema.inputs[0].option == _OPTION.Variadic else 1
        operands = g.shuffled([x, *(partner(g, x) for _ in range(more))])
    for name, attribute in sorted(schema.attributes.items()):
        if name not in arguments and name not in _LEFT_ALONE and (attribute.required or g.chance(0.55)):
            arguments[name] = _drawn_attribute(g, attribute, x)
    return g.add(op, arguments.get("outputs", schema.min_output), operands, arguments)[0]


def partner(g: RandomGraphBuilder, x: Sketched) -> Sketched:
    """Return another operand, which broadcasts with `x` in one direction or both."""
    wider = (*g.shape(g.one(0, 0, 0, 1)), *(g.size() if n == 1 and g.chance(0.3) else n for n in x.shape))
    shape = g.one(x.shape, g.broadcasting_to(wider), g.broadcasting_to(wider))
    if g.chance(0.08):
        return x
    return g.data(shape, x.dtype) if g.chance(0.55) else g.constant(g.values(shape, x.dtype))


def _drawn_attribute(g: RandomGraphBuilder, attribute: onnx.defs.OpSchema.Attribute, x: Sketched) -> Any:
    name = attribute.name
    kind = attribute.type
    if name == "axis":
        return g.axis(x.rank) if g.opset >= 11 else g.between(0, x.rank - 1)
    if kind == _KIND.INT:  # Most are switches. A recipe gives any that is not.
        return g.between(0, 1) if attribute.default_value.i in (0, 1) else None
    if kind == _KIND.FLOAT:
        return g.one(*_FLOATS.get(name, (0.25, 0.5, 1.5, 2, 3, -0.5, 0)))
    return g.one(*_choices_in(attribute.description)) if kind == _KIND.STRING else None


@functools.cache
def _choices_in(description: str) -> tuple[str, ...]:
    """A schema lists a string's values only in its description, in quotes or in capitals or after a colon."""
    quoted = re.findall(r"[\"'`]([A-Za-z_]+)[\"'`]", description)
    others = re.findall(r"\b[A-Z]{3,}\b", description) or re.findall(r"[:,] (?:or )?([a-z_]+)\b", description)
    return tuple(sorted(set(quoted or others)))
