"""Working out from a model's names how its steps follow one another, and what its first step leaves out."""

import re

import numpy as np
import onnx_ir as ir

from bringup.errors import UsageError
from bringup.graph.shapes import dims_of
from bringup.graph.walk import name_of, real_inputs
from bringup.text import listing, quote, suggest
from bringup.values.arrays import Array, Feeds, Value, shape_of
from bringup.values.carry import Carry, Feed

_PAST = re.compile(r"past(_key_values?)?")
_TOKENS = ("decoder_input_ids", "input_ids")


def carry_of(model: ir.Model, feed: Feed) -> Carry:
    """The usual names of a key-value cache need no `feed`."""
    inputs = {name_of(value): value for value in real_inputs(model.graph)}
    outputs = {name_of(value): value for value in model.graph.outputs}
    fed = _outputs_by_input(feed)
    for name, output in fed.items():
        for given, known, noun in ((output, outputs, "output"), (name, inputs, "input")):
            if given not in known:
                raise UsageError(
                    f"--feed: the model has no {noun} {quote(given)}.{suggest(given, known)} "
                    f"It has {listing(map(quote, known))}. Write it as OUTPUT=INPUT."
                )
        if outputs[output].dtype not in (None, inputs[name].dtype):
            raise UsageError(f"--feed: {quote(output)} and {quote(name)} are of different types.")
    presents = {
        re.sub(r"present(_key_values?)?", "", name, count=1): name for name in outputs if "present" in name
    }
    cache = {
        name: presents[rest]
        for name in inputs
        if (rest := _PAST.sub("", name, count=1)) != name and rest in presents
    }
    state = cache | fed
    if not state:
        raise UsageError(
            "--steps needs state to carry, and this model has no `present` outputs for "
            "`past_key_values` inputs. "
            "Name each pair with --feed OUTPUT=INPUT, or use an export that has a cache."
        )
    free = [name for name in inputs if name not in state]
    tokens = next((name for name in _TOKENS if name in free and "logits" in outputs), "")
    mask = tokens.replace("input_ids", "attention_mask")
    grows = mask in free and not isinstance((dims_of(inputs[mask]) or (None,))[-1], int)
    slides = mask in free and not grows and any(_is_longer(outputs[state[n]], inputs[n]) for n in state)
    return Carry(
        tuple(outputs),
        state,
        tokens,
        "logits" if tokens else "",
        masks=(mask,) if grows or slides else (),
        positions=tuple(n for n in free if tokens and n.endswith(("position_ids", "cache_position"))),
        flags=tuple(name for name in free if name == "use_cache_branch"),
        slides=slides,
    )


def _outputs_by_input(feed: Feed) -> dict[str, str]:
    fed: dict[str, str] = {}
    for output, names in feed.items():
        if not names:
            raise UsageError(f"--feed: {quote(output)} goes to no input. Write it as OUTPUT=INPUT.")
        for name in [names] if isinstance(names, str) else names:
            if fed.setdefault(name, output) != output:
                raise UsageError(
                    f"--feed: the input {quote(name)} is given both {quote(fed[name])} and {quote(output)}. "
                    "Keep one of them."
                )
    return fed


def _is_longer(present: ir.Value, past: ir.Value) -> bool:
    sizes = zip(dims_of(present) or (), dims_of(past) or (), strict=False)
    return any(isinstance(old, int) and (not isinstance(new, int) or new > old) for new, old in sizes)


def with_room_for(steps: int, carry: Carry, feeds: Feeds, outputs: Feeds) -> dict[str, Value]:
    """Pad one step's cache and mask at the start, so that this many steps can run at the same sizes."""
    padded = dict(feeds)
    for name, output in carry.state.items():
        sizes = zip(shape_of(outputs[output]), shape_of(feeds[name]), strict=True)
        padded[name] = np.pad(feeds[name], [((steps - 1) * (new > old), 0) for new, old in sizes])
    return padded | {name: np.pad(feeds[name], [(0, 0), (steps - 1, 0)]) for name in carry.masks}


def implied_inputs(carry: Carry) -> list[str]:
    return [*carry.state, *carry.masks, *carry.positions, *carry.flags]


def first_step(model: ir.Model, carry: Carry, given: Feeds) -> dict[str, Value]:
    """Fill in the `implied_inputs` that were left out: no past, a mask of ones, and positions from 0."""
    sizes: dict[object, int] = {}
    for value in real_inputs(model.graph):
        if value.name in given:
            sizes |= dict(zip(dims_of(value) or (), shape_of(given[name_of(value)]), strict=False))
    rows, length = (*shape_of(given.get(carry.tokens, next(iter(given.values()), np.zeros(())))), 1, 1)[:2]
    feeds: dict[str, Value] = {}
    for value in real_inputs(model.graph):
        name = name_of(value)
        dims = dims_of(value) or ()
        if name in given or value.dtype is None:
            feeds |= {name: given[name]} if name in given else {}
            continue
        if name in carry.masks:
            array: Array = np.ones((rows, length))
        elif name in carry.positions:
            array = np.tile(np.arange(length), (rows, 1)) if len(dims) > 1 else np.arange(length)
        else:
            unknown = (rows, *[0] * len(dims))
            known = (dim if isinstance(dim, int) else dim and sizes.get(dim) for dim in dims)
            array = np.zeros([size or other for size, other in zip(known, unknown, strict=False)])
        feeds[name] = array.astype(value.dtype.numpy())
    return feeds
