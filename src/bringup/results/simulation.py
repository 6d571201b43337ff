"""What a simulated accelerator saw in one run. Each invocation is read on the inputs of a float run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorReading:
    role: str  # input, weight, bias, sum or output.
    name: str
    format: str
    low: float  # The range before rounding.
    high: float
    saturated: float  # The share of its elements that were past the format's range.
    vanished: float  # The share that were not zero, and became zero.


@dataclass(frozen=True)
class InvocationReading:
    index: int
    pattern: str
    nodes: tuple[str, ...]
    tensors: tuple[TensorReading, ...]
    error: float  # The norm of its own error over that of the float result, on the same inputs.
    total_error: float  # The same against a float run of the whole model, so with all earlier errors.
    # The relative error of the model's outputs if only this invocation rounds. Of many invocations only the
    # most harmful are measured one by one, and the rest have None.
    effect: float | None = None

    @property
    def saturated(self) -> float:
        return max((tensor.saturated for tensor in self.tensors), default=0.0)

    @property
    def vanished(self) -> float:
        return max((tensor.vanished for tensor in self.tensors), default=0.0)


@dataclass(frozen=True)
class Simulation:
    target: str
    invocations: tuple[InvocationReading, ...]
    worst: int | None  # The index of the invocation with the largest error of its own.
    most_harmful: int | None = None  # The index of the one with the largest effect, if any has one.
