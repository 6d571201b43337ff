"""The geometry of sliding windows, which convolution and pooling share."""

from dataclasses import dataclass

from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match


@dataclass(frozen=True)
class Window:
    """Along one spatial axis."""

    size: int | None
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int  # How far the last window reaches past the padding, with `ceil_mode`.

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def windows_of(m: Match) -> list[Window]:
    sizes = [dim if isinstance(dim, int) else None for dim in m.dims(m.inputs[0])[2:]]
    kernels, strides, dilations, pads = map(m.attribute, ("kernel_shape", "strides", "dilations", "pads"))
    auto = m.attribute("auto_pad")
    ceil = m.attribute("ceil_mode")
    if not all(isinstance(kernel, int) for kernel in kernels or [None]):
        raise RuleDeclinedError("the size of its kernel is not known")
    found = []
    for axis, (size, kernel, stride, dilation) in enumerate(
        zip(sizes, kernels, strides, dilations, strict=True)
    ):
        span = (kernel - 1) * dilation + 1
        overhang = 0
        before, after = (0, 0) if auto == "VALID" else (pads[axis], pads[axis + len(sizes)])
        if size is None and stride > 1 and (ceil or auto.startswith("SAME")):
            raise RuleDeclinedError("its padding depends on a size that is not fixed")
        if auto.startswith("SAME"):
            total = span - 1 - ((size or 1) - 1) % stride
            # A stride longer than the kernel leaves elements over, and some runtimes skip half of them first.
            skips = total < (-1 if auto == "SAME_UPPER" else -2)
            is_agreed = not skips if m.node.op_type == "Conv" else total >= 0 and dilation == 1
            if not is_agreed:
                raise RuleDeclinedError("runtimes disagree on this form of auto_pad")
            total = max(total, 0)
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
            after = total - before
        elif size is not None and size + before + after < span:
            raise RuleDeclinedError("its window is larger than its input")
        elif ceil and size is not None:
            overhang = -(size + before + after - span) % stride
            if size + before + after + overhang - span >= size + before:  # It would start in the padding.
                overhang = 0
        found.append(Window(size, kernel, stride, dilation, before, after, overhang))
    return found


def spatial_pads(windows: list[Window]) -> list[int]:
    """Return the `pads` of a Pad that gives every window all of its elements."""
    return [0, 0, *(w.before for w in windows), 0, 0, *(w.after + w.overhang for w in windows)]
