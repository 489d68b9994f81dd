"""Numbers from text, with a decimal point or a decimal comma, and with or without marks between thousands."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl

from flatfit.data.columns import EMPTY, Column

_SPACES = r" '’\x{a0}\x{2009}\x{202f}"  # noqa: RUF001
#: By decimal mark, what may stand between thousands.
_GROUPING = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_SAMPLE = 1000


def _read(cells: pl.Series, mark: str) -> pl.Series:
    """Null where a cell is no number with this decimal mark."""
    grouped = rf"[1-9]\d{{0,2}}({_GROUPING[mark]}\d{{3}})+"
    is_number = cells.str.contains(rf"^[-+]?(({grouped}|\d*)([{mark}]\d*)?([eEdD][-+]?\d+)?|(?i:inf|infinity))$")
    digits = cells.str.replace_all(_GROUPING[mark], "").str.replace(r"[dD]", "e").str.replace(",", ".", literal=True)
    return pl.select(pl.when(is_number).then(digits.cast(pl.Float64, strict=False))).to_series()


def _readings(cells: pl.Series) -> tuple[Any, Any]:
    """With a decimal point and with a decimal comma. NaN is no number."""
    tidy = cells.str.strip_chars().str.strip_chars('"').str.replace_all("\N{MINUS SIGN}", "-", literal=True)
    return _read(tidy, ".").to_numpy(), _read(tidy, ",").to_numpy()


def marks_shown(cells: pl.Series) -> set[str]:
    """The decimal marks that the first cells of a column of numbers leave no doubt of."""
    point, comma = map(np.isnan, _readings(cells.head(_SAMPLE).drop_nulls()))
    return set() if (point & comma).any() else {mark for mark, only in ((".", comma), (",", point)) if only.any()}


def _plain(cells: pl.Series) -> Any:
    """The numbers of a column that has one mark, which is plainly a decimal mark, or none. Otherwise None."""
    start = cells.head(_SAMPLE)
    if start.str.contains(",", literal=True).any():
        if cells.str.contains(".", literal=True).any():
            return None
        cells = cells.str.replace(",", ".", literal=True)
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count():
        return None
    is_decimal = start.str.contains(r"[.,](\d{0,2}|\d{4,})$|^[-+]?0?[.,]|[.,]\d*[eE]").any()
    return numbers.to_numpy() if is_decimal or not cells.str.contains(".", literal=True).any() else None


def numbers_in(column: Column, cells: Any, whole: bool) -> Any:
    """The numbers in a series or a list of strings. With `whole`, integers keep all their digits."""
    cells = pl.Series(cells, dtype=pl.String)
    if whole and not (integers := cells.cast(pl.Int64, strict=False)).null_count():
        return integers.to_numpy()
    file_mark = column.decimal_mark or (lambda own: own if own == "." else None)
    if (plain := _plain(cells)) is not None:
        return plain
    point, comma = _readings(cells)
    no_point, no_comma = np.isnan(point), np.isnan(comma)
    if (neither := no_point & no_comma).any():
        is_empty = (cells.str.strip_chars().fill_null("") == "").to_numpy()
        if is_empty[neither.argmax()]:
            column.refuse(is_empty, cells, EMPTY)
        column.refuse(neither, cells, "{} is not a number")
    if no_point.any() and no_comma.any():
        odd = min(no_point, no_comma, key=np.count_nonzero)
        column.refuse(odd, cells, "{} has another decimal mark than the rest of the column")
    if no_point.any() or no_comma.any() or not (differ := point != comma).any():
        return comma if no_point.any() else point
    mark = file_mark("," if cells.str.contains(",", literal=True).any() else ".")
    if mark is None:
        first = differ.argmax()
        readings = " or ".join(f"{x:g}" for x in sorted((point[first], comma[first]), key=abs))
        remedy = "write thousands without a mark, or decimals with one more digit"
        column.refuse(differ, cells, f"{{}} is ambiguous: it could be {readings}; {remedy}")
    return point if mark == "." else comma
