"""Running a model step after step inside a worker, so that its state never leaves the process."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bringup.backends.base import Runner, refuse_full_disk
from bringup.errors import SetupError
from bringup.values.carry import Carry

_SMALL_STATE = 1 << 16  # Elements. A larger one is sent back only from the last step.


@dataclass(frozen=True)
class StepPlan:
    carry: Carry
    steps: int
    tokens: Sequence[Any] | None = None  # Those that another side chose, which this one must follow.
    keeps_all: bool = True  # If not, only the last step's outputs are sent back.


@dataclass
class StepsRun:
    outputs: list[dict[str, Any]] = field(default_factory=list)  # Of each step that ended well.
    tokens: list[Any] = field(default_factory=list)
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)  # Of each one's inputs.
    error: str = ""  # Of the step after those.


def steps_on(runner: Runner, feeds: Mapping[str, Any], plan: StepPlan) -> StepsRun:
    carry = plan.carry
    done = StepsRun()
    state = set(carry.state.values())
    for step in range(plan.steps):
        try:
            # A backend may reuse its output buffers in the next run.
            outputs = dict(zip(carry.outputs, copy.deepcopy(list(runner(feeds))), strict=True))
            done.tokens.append(carry.choose(outputs) if plan.tokens is None else plan.tokens[step])
            following = carry.advance(feeds, outputs, done.tokens[-1])
        except (SetupError, MemoryError):
            raise
        except Exception as error:
            refuse_full_disk(error)
            done.error = f"{type(error).__name__}: {error}"[:2000]
            break
        done.shapes.append({name: np.shape(value) for name, value in feeds.items()})
        is_small = sum(np.size(outputs[name]) for name in state) <= _SMALL_STATE or state == outputs.keys()
        hidden = () if step == plan.steps - 1 else (() if is_small else state) if plan.keeps_all else outputs
        done.outputs.append(
            copy.deepcopy({name: value for name, value in outputs.items() if name not in hidden})
        )
        feeds = following
    return done
