"""Tables in text files. This finds the header and the separator; Polars reads the rows."""

from __future__ import annotations

import csv
import io
import operator
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from flatfit.data.columns import Column, name_key
from flatfit.data.numbers import marks_shown
from flatfit.problems import InputError

_SEPARATORS = (",", ";", "\t", "|", " ")
#: The header is looked for in this many lines, and each is compared with a few that follow it.
_TOP_LINES, _FOLLOWING = 200, 20
#: A number, or the mark of a missing one.
_VALUE = re.compile(r"[-+\N{MINUS SIGN}]?([.,]?\d[\d.,]*([eEdD][-+]?\d+)?|[iI]nf)|NA|(?i:nan|#?n/a)")
#: "#1" may be a label and "#N/A" is a missing value, so a comment needs its space.
_COMMENT = r"(?m)^#(?: .*)?$"
_SUMMARY = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?|summe|gesamt|mean|average")


class _Layout(NamedTuple):
    separator: str
    #: The number of lines above the first row of data.
    top: int
    #: Empty where the file has no header.
    names: list[str]
    width: int


def _fields(line: str, separator: str) -> list[str]:
    spaced = " ".join(line.split()) if separator == " " else line
    return [field.strip() for field in next(csv.reader([spaced], delimiter=separator, skipinitialspace=True), [])]


def _is_data(row: list[str]) -> bool:
    return all(_VALUE.fullmatch(field) for field in row if field)


def _layouts(lines: list[str], separator: str, keys: set[str]) -> Iterator[tuple[tuple[int, ...], _Layout]]:
    """For each line that could begin the table, how well it does so, and the table."""
    split = [(at, _fields(line.removeprefix("# "), separator)) for at, line in enumerate(lines)]
    rows = [(at, row, lines[at].startswith("# ")) for at, row in split if any(row)]
    for place, (at, row, is_comment) in enumerate(rows[:_TOP_LINES]):
        below = [row for _, row, is_comment in rows[place + 1 : place + 1 + _FOLLOWING] if not is_comment]
        width = Counter(map(len, below or [row])).most_common(1)[0][0]
        has_spare_separator = width == len(row) + 1 and not any(other[-1] for other in below if len(other) == width)
        fits, is_full = width == len(row) or has_spare_separator, 2 * sum(map(bool, row)) > len(row)
        splits = len(row) > 1 and (separator != " " or any(map(_VALUE.fullmatch, chain(row, *below))))
        named = len(keys.intersection(map(name_key, row)))
        # The last entry settles that "1,5;2,5" is split at its semicolon.
        score = (named, fits, is_full, not is_comment, -at, splits, separator in ";\t")
        size = width if fits else len(row)
        if not named and any(map(_VALUE.fullmatch, row)):  # then there is no header
            yield score, _Layout(separator, at, [], size)
        else:
            yield score, _Layout(separator, at + 1, row, size)
        if len(below) == _FOLLOWING and all(map(_is_data, [row, *below])):
            return


def _layout(lines: list[str], wanted: Collection[str], source: str) -> _Layout:
    """The line with the most wanted names is the header. Among equals, it is the first that is as wide as the next."""
    keys = {name_key(name) for name in wanted}
    try:
        found = [pair for separator in _SEPARATORS for pair in _layouts(lines, separator, keys)]
    except csv.Error as error:
        raise InputError(f"{source} is not a table of text: {error}") from None
    if not found:
        raise InputError(f"{source} is empty")
    best = max(found, key=operator.itemgetter(0))[1]
    first, *rest = lines[best.top : best.top + _FOLLOWING] or [""]
    counts = [str(number) for number in range(best.width)]
    if not best.names and _fields(first, best.separator) in (counts, ["", *counts[:-1]]) and "." in "".join(rest):
        raise InputError(
            f"{source}, row {best.top + 1}: this could be data, or the column numbers that pandas writes as a header; "
            "remove the row, or add a header of names above it"
        )
    return best._replace(separator="\t") if best.width == 1 else best  # in one column, a comma is part of a number


def _irregular_rows(body: str, layout: _Layout, source: str) -> pl.DataFrame:
    """Polars does not say where a row is too long, and takes a quote inside a cell to open a string."""
    rows: list[list[str | None]] = []
    try:
        for row in csv.reader(io.StringIO(body), delimiter=layout.separator, skipinitialspace=True, strict=True):
            if len(row) > layout.width and any(map(str.strip, row)):
                raise csv.Error(
                    f"it has {len(row)} cells, but the table has {layout.width} columns; "
                    f"a cell that holds {layout.separator!r} needs quotes"
                )
            rows.append([*row, *[None] * layout.width][: layout.width])
    except csv.Error as error:
        cause = str(error) if "cells" in str(error) else f"a quote is out of place or never closed ({error})"
        raise InputError(f"{source}, row {layout.top + len(rows) + 1}: {cause}") from None
    return pl.DataFrame(rows, schema=_schema(layout), orient="row")


def _schema(layout: _Layout) -> dict[str, type[pl.String]]:
    return {str(at): pl.String for at in range(layout.width)}


def _rows(body: str, layout: _Layout, source: str) -> pl.DataFrame:
    """A row of strings for each row of the file, blank or not."""
    if "#" in body:
        body = re.sub(_COMMENT, "", body)
    if layout.separator == " ":
        body = pl.Series([body]).str.replace_all(r"[ \t]+", " ").str.replace_all(r"(?m)^ | $", "").item()
    try:
        frame = pl.read_csv(body.encode(), has_header=False, separator=layout.separator, schema=_schema(layout))
        if frame.height == body.count("\n") + (not body.endswith("\n")):
            return frame
    except pl.exceptions.PolarsError:
        pass
    return _irregular_rows(body, layout, source)


def _is_filled(cells: pl.Series) -> pl.Series:
    return (cells.str.strip_chars() != "").fill_null(False)


def _refuse_summary(frame: pl.DataFrame, row: int, source: str) -> None:
    """A last row of totals would be fitted as one more observation."""
    for cells in frame.iter_columns():
        if _SUMMARY.fullmatch(word := (cells[-1] or "").strip()) and (cells == cells[-1]).sum() == 1:
            fault = f'"{word}" marks a summary of the rows above, not data; remove the row, or change the word'
            raise InputError(f"{source}, row {row}: {fault}")


def read_delimited(text: str, source: str, wanted: Collection[str]) -> list[Column]:
    """The columns of a table. In a file without a header, their names are empty."""
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n", _TOP_LINES + _FOLLOWING)
    layout = _layout([line.replace("\0", "") for line in lines[: _TOP_LINES + _FOLLOWING]], wanted, source)
    frame = _rows(text[sum(map(len, lines[: layout.top])) + layout.top :], layout, source)
    is_filled = _is_filled(frame.to_series())
    if not is_filled.all():
        is_filled = reduce(operator.or_, map(_is_filled, frame))
    if layout.width == 1:  # this is how a spreadsheet writes an empty cell there
        is_filled |= (frame.to_series() == "").fill_null(False)
    rows = is_filled.arg_true().to_numpy().astype(int) + layout.top + 1
    if not rows.size:
        raise InputError(f"{source} has no rows of data under its header")
    frame = frame.filter(is_filled)
    _refuse_summary(frame, rows[-1], source)

    @cache
    def decimal_mark(own: str) -> str | None:
        shown = set().union(*map(marks_shown, frame.iter_columns()))
        if len(shown) == 1 and (layout.separator != "," or "." in shown or own == ","):
            return shown.pop()
        return "." if own == "." and (layout.separator == "," or (layout.separator != ";" and not shown)) else None

    names = layout.names + [""] * (layout.width - len(layout.names))
    kept = [(name, cells) for name, cells in zip(names, frame, strict=True) if name or _is_filled(cells).any()]
    # With one column, an empty cell is written just as a blank row is.
    skips = np.flatnonzero(np.diff(rows, prepend=layout.top) > 1)
    gap = layout.top + int(skips[0]) + 1 if skips.size and len(kept) == 1 else None
    return [Column(name, source, cells, rows, decimal_mark, gap) for name, cells in kept]
