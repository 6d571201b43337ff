"""How an option is declared. The command's flag, the function's keyword and its row of the manual follow."""

import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bringup.errors import UsageError

REQUIRED: Any = object()


@dataclass(frozen=True)
class Range:
    """The numbers that an option takes. They are always finite."""

    low: float = -math.inf
    high: float = math.inf
    excludes_low: bool = False

    def __contains__(self, value: Any) -> bool:
        is_above = value > self.low if self.excludes_low else value >= self.low
        return bool(is_above and value <= self.high)

    def __str__(self) -> str:
        low = "zero" if self.low == 0 else f"{self.low:,}"
        if self.high < math.inf:
            return f"from {self.low:,} to {self.high:,}"
        if self.excludes_low:
            return f"a finite number above {low}"
        return f"{low} or more" if self.low > -math.inf else "a finite number"


POSITIVE = Range(0, excludes_low=True)
NOT_NEGATIVE = Range(0)


@dataclass(frozen=True)
class Option:
    # As in "-b --backend". One in capitals is an argument of the command. With none, it is for Python only.
    flags: str
    metavar: str = ""  # With none, the flag takes no value, and turns the default round.
    help: str = ""
    default: Any = None
    parse: Callable[[str], Any] = str  # Raises ValueError with how to write it.
    # For a flag that may repeat: makes the keyword's value of all that were given.
    gather: Callable[[Sequence[Any]], Any] | None = None
    within: Range | None = None
    choices: tuple[str, ...] = ()
    group: str = "Options"  # Its heading in the help.
    required: bool = False  # By the command, whatever the function's default.

    @property
    def flag(self) -> str:
        return self.flags.split()[-1].partition("/")[0] if self.flags else ""

    @property
    def is_argument(self) -> bool:
        return bool(self.flags) and not self.flags.startswith("-")

    def is_default(self, value: Any) -> bool:
        if isinstance(value, list | tuple | dict) and not value:
            return not self.default
        return value is None or (isinstance(value, str | Real) and bool(value == self.default))

    def check(self, value: Any) -> None:
        if value is None:
            return
        if self.within is not None:
            kind = Integral if self.parse is int else Real
            if not isinstance(value, kind):
                noun = "a whole number" if kind is Integral else "a number"
                raise UsageError(f"{self.flag} must be {noun}, not {value!r}.")
            if not isinstance(value, Integral) and not math.isfinite(value):
                raise UsageError(f"{self.flag} must be a finite number, not {value}.")
            if value not in self.within:
                raise UsageError(f"{self.flag} must be {self.within}, not {value}.")
        if self.choices and not all(one in self.choices for one in listed(value)):
            raise UsageError(f"{self.flag} must be {' or '.join(self.choices)}, not {value!r}.")


def option(flags: str, metavar: str = "", help: str = "", default: Any = None, **more: Any) -> Any:
    """Declare an option as the default of a job's parameter. The function is then given the value."""
    return Option(flags, metavar, help, default, **more)


def argument(metavar: str = "MODEL", default: Any = REQUIRED, **more: Any) -> Any:
    return Option(metavar, metavar, default=default, **more)


def listed(given: Any) -> list[Any]:
    """Take one thing where a list of them is expected."""
    return list(given) if isinstance(given, list | tuple | Set | Iterator) else [given]
