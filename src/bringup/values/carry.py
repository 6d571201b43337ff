"""How one step of a recurrent model or a decoder leads to the next. Workers import this, so it is light."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Feed: TypeAlias = Mapping[str, str | Sequence[str]]  # From an output to the input, or inputs, that take it.


@dataclass(frozen=True)
class Carry:
    outputs: tuple[str, ...]  # The model's, in order.
    state: Mapping[str, str]  # From an input to the output that it takes.
    tokens: str = ""  # The input that takes the chosen token, which comes from the output `logits`.
    logits: str = ""
    masks: tuple[str, ...] = ()  # These grow by one.
    positions: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # These are true from step 1 on.
    # The sizes are fixed, and the cache is padded at its start. Each step then drops one place of padding.
    slides: bool = False

    def choose(self, outputs: Mapping[str, Any]) -> Any:
        """Return the likeliest next token of each row, or None if the model has no tokens."""
        if not self.tokens:
            return None
        scores = np.asarray(outputs[self.logits])
        return (scores[:, -1] if scores.ndim == 3 else scores).astype(np.float32).argmax(-1)

    def advance(self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], token: Any) -> dict[str, Any]:
        following = dict(feeds)
        taken: set[str] = set()
        for name, output in self.state.items():
            # A merged decoder gives an empty stand-in for the encoder's keys, once it has been given them.
            if not (self.flags and np.size(outputs[output]) == 0):
                # A backend may write to its inputs, so two that take one output must not share it.
                is_shared = output in taken
                following[name] = copy.deepcopy(outputs[output]) if is_shared else outputs[output]
                taken.add(output)
        if self.tokens:
            following[self.tokens] = token.reshape(-1, 1).astype(feeds[self.tokens].dtype)
        for name in self.masks:
            following[name] = np.concatenate([feeds[name], np.ones_like(feeds[name][..., :1])], -1)
        if self.slides:
            for name in (*self.state, *self.masks):
                last = tuple(slice(-size, None) for size in np.shape(feeds[name]))
                following[name] = np.ascontiguousarray(following[name][last])
        for name in self.positions:
            following[name] = feeds[name][..., -1:] + np.ones((), feeds[name].dtype)
        return following | {name: np.ones_like(feeds[name]) for name in self.flags}
