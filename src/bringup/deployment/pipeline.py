"""Running the pieces of a model one after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bringup.backends.base import Backend, Runner
from bringup.backends.composite import blaming


@dataclass(frozen=True)
class PieceRunner:
    backend: Backend
    inputs: Sequence[str]
    outputs: Sequence[str]
    runner: Runner


def chain(steps: Sequence[PieceRunner], outputs: Sequence[str]) -> Runner:
    last_use = {name: step for step in steps for name in step.inputs if name not in outputs}

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        values = dict(feeds)
        for step in steps:
            with blaming(step.backend, compiling=False):
                results = list(step.runner({name: _own(values[name]) for name in step.inputs}))
                if len(results) != len(step.outputs):
                    raise RuntimeError(f"Wrong number of outputs: {len(results)}, not {len(step.outputs)}")
            values.update(zip(step.outputs, results, strict=True))
            for name in step.inputs:
                if last_use.get(name) is step:
                    del values[name]
        return [values[name] for name in outputs]

    return run


def _own(value: Any) -> Any:
    """A backend may write to its inputs, and may need them dense and of numpy's usual types."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.array(value, order="C")
    return array.view(array.dtype.name) if array.dtype.kind in "iu" else array
