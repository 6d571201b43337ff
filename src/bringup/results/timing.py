"""How long a model takes. All times are in seconds for one run."""

from dataclasses import dataclass

_CLOCK_NOISE = 20e-6  # Calling any runtime from Python takes about this long, and it varies by as much.


@dataclass(frozen=True)
class Timing:
    seconds: float  # The median.
    low: float  # The middle half of the runs lies between these two.
    high: float
    runs: int  # Warm ones. With none, the times are those of the first run.

    def less(self, seconds: float) -> "Timing":
        """Return these times without a cost that each run had. What is left is never under the noise."""
        median, low, high = (
            max(min(own, _CLOCK_NOISE), own - seconds) for own in (self.seconds, self.low, self.high)
        )
        return Timing(median, low, high, self.runs)

    def exceeds(self, other: "Timing", factor: float) -> bool:
        """Say whether these runs take over `factor` times the other's, even where noise favours them."""
        return self.low > factor * other.high + _CLOCK_NOISE
