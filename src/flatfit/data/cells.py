"""The content of a column as an array of numbers, or as text labels."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from flatfit.data.columns import EMPTY, Column
from flatppl.program import Kind
lazy from flatfit.data.numbers import numbers_in

_TRUTH = {"true": 1, "yes": 1, "y": 1, "t": 1, "false": 0, "no": 0, "n": 0, "f": 0}
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,\s']*([eE][-+]?\d+)?")
#: A number with a unit, a currency or brackets.
_DECORATED_NUMBER = re.compile(r"\W*\d")
_NO_VALUE = re.compile(r"(?i)[-?.]|na|n/a|nan|<na>|null|#n/a|#[a-z/0]+[!?]")
_MISSING = "there is no value; fill it in or remove the row"


class Labels(NamedTuple):
    """Text that names groups."""

    distinct: list[str]
    #: For each cell, its place in `distinct`.
    places: Any

    def coded(self, column: Column, coding: Sequence[str]) -> Any:
        code_of = {label: code for code, label in enumerate(coding, 1)}
        codes = np.array([code_of.get(label, 0) for label in self.distinct])[self.places]
        if not codes.all():
            column.refuse(codes == 0, np.array(self.distinct)[self.places], "{} is not one of the fitted labels")
        return codes


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Alphabetical, with "g2" before "g10", so that the order of the rows does not matter."""

    def key(label: str) -> Any:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label.casefold()), label

    return tuple(sorted(set(labels), key=key))


def _tidy(cell: str | None) -> str:
    return unicodedata.normalize("NFC", (cell or "").strip().strip('"'))


def _distinct(cells: Any) -> tuple[list[str], Any]:
    """The different cells, tidied, and the place of each cell among them."""
    if isinstance(cells, list):
        seen: Any = {}
        places = np.array([seen.setdefault(cell, len(seen)) for cell in cells])
    else:
        seen = cells.fill_null("").unique(maintain_order=True)
        places = cells.fill_null("").replace_strict(seen, np.arange(len(seen))).to_numpy()
    return [_tidy(cell) for cell in seen], places


def _as_labels(column: Column, words: list[str], places: Any) -> Labels:
    """A slip of the pen would make a group of its own. Short labels, like AA and Aa, may differ in case."""
    usual: dict[str, str] = {}
    for at in np.argsort(-np.bincount(places), kind="stable"):
        word, fault = words[at], ""
        plain = "".join(filter(str.isprintable, " ".join(unicodedata.normalize("NFKC", word).split()))).rstrip(".")
        if _NO_VALUE.fullmatch(word):
            fault = "{} marks a missing value, so it cannot be a label"
        elif (other := usual.setdefault(plain.casefold() if len(plain) > 2 else plain, word)) != word:
            fault = f'{{}} is nearly the label "{other[:40]}"; spell them alike, or if they are two groups, less alike'
        if fault:
            column.refuse(places == at, np.array(words, object)[places], fault)
    return Labels(words, places)


def _from_text(column: Column, cells: Any, kind: Kind, has_zero: bool) -> Any:
    """`cells` are a list or a Polars series of strings. One cell that is a number makes it a column of numbers."""
    if not _NUMBER.fullmatch(_tidy(cells[0])):
        words, places = _distinct(cells)
        if "" in words:
            column.refuse(places == words.index(""), [""] * len(places), EMPTY)
        truth = np.array([_TRUTH.get(word.lower(), int(word) if word in ("0", "1") else -1) for word in words])
        # For an integer or a real, "F" and "N" are more likely labels.
        if kind == Kind.BOOL or (has_zero and (truth >= 0).all() and min(map(len, words)) > 1):
            column.refuse(truth[places] < 0, cells, "{} is not true, false, yes, no, 1 or 0")
            return truth[places]
        are_amounts = has_zero and all(map(_DECORATED_NUMBER.match, words))
        if kind == Kind.INT and not are_amounts and not any(map(_NUMBER.fullmatch, words)):
            return _as_labels(column, words, places)
    return numbers_in(column, cells, whole=kind < Kind.REAL)


def _as_array(column: Column) -> Any:
    content = column.content
    if np.ma.is_masked(content):
        column.refuse(np.ma.getmaskarray(content), content, _MISSING)
    if hasattr(content, "to_pylist") and content.null_count:  # Arrow refuses to convert these
        content = content.to_pylist()
    try:
        array = np.asarray(content)
        if array.dtype.kind == "U" and isinstance(content, list | tuple):  # NumPy would turn NaN and True into text
            return np.array(content, object)
        if array.dtype == object and array.ndim == 1 and array.size and np.ndim(array[0]):
            return np.array([np.asarray(row) for row in array])
    except ValueError:
        lengths = [
            np.size(row) if isinstance(row, np.ndarray) or not hasattr(row, "__len__") else len(row) for row in content
        ]
        column.refuse(
            np.array(lengths) != lengths[0], lengths, f"this row has {{}} values, but the first has {lengths[0]}"
        )
        raise column.error("its rows differ in shape") from None
    return array


def _from_objects(column: Column, array: Any, kind: Kind, has_zero: bool) -> Any:
    items = array.ravel().tolist()
    is_text = np.array([isinstance(item, str) for item in items]).reshape(array.shape)
    if not is_text.all():
        is_missing = [item is None or str(item) in ("nan", "<NA>", "NaT") for item in items]
        column.refuse(np.reshape(is_missing, array.shape), array, _MISSING)
        is_number = np.reshape([isinstance(item, Number | np.bool_) for item in items], array.shape)
        column.refuse(~is_number & ~is_text, array, "{} is not a number")
        if is_number.all():
            numbers = np.array(items)
            if numbers.dtype == object:  # decimals, fractions, or integers past 64 bits
                column.refuse(
                    np.reshape([abs(item) > 2**1023 for item in items], array.shape), array, "{} is too large"
                )
                numbers = numbers.astype(float)
            return numbers.reshape(array.shape)
    if array.ndim > 1:
        column.refuse(is_text, array, "{} is text, not a number")
    # More decimals keep a number such as 1.234 from looking like one with a mark between thousands.
    cells = [
        item if isinstance(item, str) else f"{item:.17e}" if isinstance(item, float) else str(item) for item in items
    ]
    values = _from_text(column, cells, kind, has_zero)
    return values if isinstance(values, Labels) else values.reshape(array.shape)


def values_of(column: Column, kind: Kind, has_zero: bool) -> Any:
    """An array or `Labels`, for a set with numbers of this kind. Labels are coded from 1, so 0 hints at amounts."""
    if column.rows is not None:
        return _from_text(column, column.content, kind, has_zero)
    array = _as_array(column)
    if array.dtype.kind in "mM":
        raise column.error("it holds dates or times; give them as numbers, in the unit that the model uses")
    if array.dtype.kind in "SUT":
        array = array.astype(str) if array.dtype.kind == "S" else array.astype(object)
    if array.dtype.kind in "OU":
        return _from_objects(column, array, kind, has_zero) if array.size else np.zeros(array.shape)
    if array.dtype.names:
        raise column.error("it is a table, but the model asks for numbers")
    return array if array.dtype.kind in "biufc" else array.astype(float)


def of_kind(column: Column, array: Any, kind: Kind) -> Any:
    """`array` as numbers of `kind`, which none of them may change by."""
    if array.dtype.kind in "fc":
        column.refuse(np.isnan(array), array, "the value is NaN or missing; fill it in or remove the row")
    if array.dtype.kind == "c" and kind < Kind.COMPLEX:
        column.refuse(array.imag != 0, array, "{} is not a real number")
        array = array.real
    if kind == Kind.BOOL and array.dtype.kind != "b":
        column.refuse((array != 0) & (array != 1), array, "{} is not true, false, 1 or 0")
    if kind == Kind.INT and array.dtype.kind in "fu":
        column.refuse(array != np.floor(array), array, "{} is not a whole number")
        column.refuse(abs(array) >= 2.0**63, array, "{} does not fit in a 64-bit integer")
    return array.astype(kind.dtype, copy=False)
