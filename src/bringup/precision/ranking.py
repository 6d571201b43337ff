"""A study's layers as `compare` reports them."""

from bringup.graph.walk import name_of, operations, writes
from bringup.precision.causes import Explained, explain
from bringup.precision.effects import Effect
from bringup.precision.layers import Layer
from bringup.precision.result import LayerEffect, blame_of
from bringup.precision.study import NOISE, LayerEffects
from bringup.search.ranking import harm_of
from bringup.text import count

_LARGE_REGION = 12  # Nodes. The usual fusions, such as a LayerNorm's, have fewer.


def ranked_layers(study: LayerEffects) -> list[LayerEffect]:
    found = [
        _reported(study, layers, effect) for layers, effect in study.effects.items() if effect.error > NOISE
    ]
    return sorted(found, key=lambda layer: (-harm_of(layer.effect), layer.depth))


def _reported(study: LayerEffects, layers: tuple[Layer, ...], effect: Effect) -> LayerEffect:
    nodes = list(dict.fromkeys(node for layer in layers for node in study.nodes_of(layer)))
    why = (
        Explained("several", f"{len(layers)} layers, measured together")
        if layers[1:]
        else explain(study, layers[0])
    )
    return LayerEffect(
        tuple(map(name_of, nodes)),
        tuple(node.op_type for node in nodes),
        layers[-1].name,
        harm_of(effect.error),
        why.cause,
        blame_of(why.cause),
        why.sentence,
        study.pair.depth(layers[-1]),
        effect.score,
        not layers[-1].original.nodes,
        why.histogram,
    )


def alignment_of(study: LayerEffects) -> tuple[int, int]:
    values = {name_of(value) for node in operations(study.pair.original.graph) for value in writes(node)}
    return len(values.intersection(study.pair.layers)), len(values)


def caveats(study: LayerEffects, error: float) -> list[str]:
    """`error` is that of the changed model itself, on the study's samples."""
    notes = []
    sizes = [len(study.nodes_of(layer)) for layer in study.pair.layers.values() if layer.differs]
    if large := [size for size in sizes if size > _LARGE_REGION]:
        notes.append(
            f"No value could be aligned inside {count(len(large), 'region')} of up to {max(large):,} nodes. "
            "Each counts as one layer, and most of its nodes may be innocent."
        )
    if any(len(layers) > 1 and effect.error > NOISE for layers, effect in study.effects.items()):
        notes.append(
            "The model is large, or the budget small, so the layers that matter least were "
            "measured in groups."
        )
    low, high = sorted(map(harm_of, (error, study.together.error)))
    if high > 2 * low + NOISE:
        notes.append(
            f"All the layers together give an error of {study.together.error:.2g}, and the changed model "
            f"{error:.2g}, so the ranking does not account for all of it."
        )
    return notes
