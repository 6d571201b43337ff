"""Reading the JSON that bringup stores. A user may have moved, edited or saved it again since."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from bringup.errors import BringupError
from bringup.text import printable, shorten

Stored = TypeVar("Stored")


def read_stored(
    path: Path, kind: type[Stored], version: tuple[str, int], error: type[BringupError], way_out: str
) -> Stored:
    """`version` is the key that holds the format's version, and the newest that this release reads."""
    key, newest = version
    try:
        data = json.loads(path.read_bytes())  # Unlike msgspec, it reads what Windows' editors save.
        found = msgspec.convert(data, dict[str, object]).get(key)
        if type(found) is not int or found < 1:
            raise ValueError(f"its {key} is {json.dumps(found)}, and this release reads the number {newest}")
        if found > newest:
            raise error(f"{path} has {key} {found}, from a later release. Upgrade bringup.")
        return msgspec.convert(data, kind, strict=False)  # JSON holds NaN and infinity as strings.
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}. {way_out}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as cause:
        raise error(f"{path} is damaged: {shorten(printable(str(cause)), 200)}. {way_out}") from None
