"""Named data as it was given, with the place that each value came from."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from flatfit.problems import InputError, listed

EMPTY = "the cell is empty; fill it in or remove the row"
_UNIT = re.compile(r"\s+(\(.*\)|\[.*\])$")


@lru_cache(4096)
def name_key(name: str) -> str:
    """What two spellings of a name share: "Dose rate (mg)" is `dose_rate`."""
    plain = unicodedata.normalize("NFKC", name).strip().strip("\"'\ufeff")
    return re.sub(r"[\s-]+", "_", _UNIT.sub("", plain)).casefold()


@dataclass(frozen=True, eq=False)
class Column:
    """One named item of the data: a column, an array, a number, or a table of further columns."""

    name: str
    #: The file, or "the data".
    source: str
    #: Numbers, text, a series of any table library, a mapping, a frame or a path. Only what is used is converted.
    content: Any
    #: For a text file, the row of the file that holds each value.
    rows: Any = None
    #: For a text file, the decimal mark that the rest of it shows, if any. The argument is this column's own mark.
    decimal_mark: Callable[[str], str | None] | None = None
    #: In a file of one column, the first blank row between values, which may be an empty cell.
    gap: int | None = None

    def __str__(self) -> str:
        return f"{self.source}, column `{self.name}`" if self.name else self.source

    def error(self, fault: str, index: Sequence[int] = ()) -> InputError:
        """`index` is that of the value in its array."""
        if not len(index):
            return InputError(f"{self}: {fault}")
        row = int(index[0]) + 1
        place = f"row {row}"
        if self.rows is not None and self.rows[row - 1] != row:
            place = f"row {self.rows[row - 1]} (data row {row})"
        entry = f", entry {', '.join(str(at + 1) for at in index[1:])}" if len(index) > 1 else ""
        return InputError(f"{self}, {place}{entry}: {fault}")

    def refuse(self, wrong: Any, values: Any, fault: str) -> None:
        """Raises for the first of `values` that is `wrong`. In `fault`, {} stands for it."""
        if count := np.count_nonzero(wrong):
            index = tuple(int(at) for at in np.unravel_index(np.argmax(wrong), np.shape(wrong)))
            value = values[index[0] if len(index) == 1 else index]
            shown = f'"{value[:40]}"' if isinstance(value, str) else str(value)[:40]
            more = f" ({count - 1} more like it)" if count > 1 else ""
            raise self.error(fault.replace("{}", shown) + more, index)


def find(name: str, columns: Sequence[Column], others: Collection[str]) -> Column | None:
    """The column for `name`. Another spelling serves unless it could as well be meant for one of `others`."""
    found = [column for column in columns if column.name == name]
    if not found:
        key, present = name_key(name), {column.name for column in columns}
        found = [column for column in columns if name_key(column.name) == key and column.name not in others]
        rivals = [other for other in others if found and name_key(other) == key and other not in present]
        if len(rivals) > 1:
            raise found[0].error(f"this could be {listed(rivals)}; spell its name as the model does")
    if len(found) > 1:
        raise InputError(f"`{name}` is given more than once ({found[0]} and {found[1]}); rename or remove one")
    return found[0] if found else None


def numbered(name: str, columns: Sequence[Column]) -> list[Column]:
    """The columns `X1`, `X2`, ... (or `X_1`, `X.1`, `X[1]`, also from 0) of a matrix `X`."""
    pattern = re.compile(rf"{re.escape(name_key(name))}[_.\[]?(\d{{1,9}})\]?")
    matches = [(int(match[1]), column) for column in columns if (match := pattern.fullmatch(name_key(column.name)))]
    matches.sort(key=lambda pair: pair[0])
    first = min(matches[0][0], 1) if matches else 0
    for wanted, (number, column) in enumerate(matches, first):
        if number != wanted:
            raise column.error(f"the columns of `{name}` must be numbered in a row, but this is not number {wanted}")
    return [column for _, column in matches]
