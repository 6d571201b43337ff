"""Tables as CSV."""

import csv
import io
import re
from collections.abc import Iterable

from bringup.text import printable


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    def as_text(cell: object) -> object:  # A spreadsheet would run a cell that starts like a formula.
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(cell)) if isinstance(cell, str) else cell

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return text.getvalue()
