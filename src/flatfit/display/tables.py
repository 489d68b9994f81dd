"""A result's table as text, as HTML and as CSV. The first two round each value to its error."""

from __future__ import annotations

import csv
import html
import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flatfit.results import Result, Table

_MOST_ROWS, _MOST_LABELS = 60, 30
#: A spreadsheet runs text that starts like this as a formula.
_FORMULA_STARTS = tuple("=+-@\t\r\n")


def rounded(value: float, error: float) -> str:
    """`value` to the decimal place of the second digit of `error`."""
    if not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return f"{value:.6g}"
    place = int(f"{error:.1e}".split("e")[1]) - 1
    value = round(value, -place) + 0.0
    if abs(value) < 1e15 and (-6 <= place <= 3 or (place < 0 and abs(value) > 1e-3)):
        return f"{value:.{max(0, min(-place, 17))}f}"
    return f"{value:.{min(int(f'{value:.16e}'.split('e')[1]) - place, 16)}e}" if value else "0"


def printable(text: str) -> str:
    """So that a name from a file cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cell(value: Any, error: float | None) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.6g}" if error is None else rounded(float(value), float(error))
    return printable(str(value))


def cells(table: Table, most: int | None = None) -> list[list[str]]:
    """The rows as text, of which `most` are kept."""
    count = len(next(iter(table.columns.values()), ()))
    errors = {name: table.columns[by] if isinstance(by, str) else by for name, by in table.rounded_to.items()}

    def row(index: int) -> list[str]:
        return [
            _cell(column[index], errors[name][index] if name in errors else None)
            for name, column in table.columns.items()
        ]

    if most is None or count <= most:
        return [row(index) for index in range(count)]
    gap = [f"... {count - most} more", *[""] * (len(table.columns) - 1)]
    return [*map(row, range(most - 5)), gap, *map(row, range(count - 5, count))]


def text_columns(table: Table) -> list[bool]:
    return [len(column) > 0 and isinstance(column[0], str) for column in table.columns.values()]


def notes_of(result: Result, table: Table) -> list[str]:
    """The table's own, and what the codes of text labels stand for."""
    codings = [
        f"{name}: "
        + ", ".join(f"{code} = {label}" for code, label in enumerate(labels[:_MOST_LABELS], 1))
        + ", ..." * (len(labels) > _MOST_LABELS)
        for name, labels in result.provenance.codings.items()
    ]
    return [*table.notes, *codings]


def as_text(result: Result, most: int | None = _MOST_ROWS) -> str:
    table = result.table()
    rows = [list(map(printable, table.columns)), *cells(table, most)]
    widths, is_text = [max(map(len, column)) for column in zip(*rows, strict=True)], text_columns(table)
    lines = [
        "  ".join(c.ljust(w) if left else c.rjust(w) for c, w, left in zip(row, widths, is_text, strict=True)).rstrip()
        for row in rows
    ]
    remarks = [
        textwrap.fill(
            printable(str(remark)), 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        for remark in (*notes_of(result, table), *result.problems)
    ]
    return "\n".join([printable(table.title), *lines, *remarks])


def as_html(result: Result, most: int | None = _MOST_ROWS) -> str:
    table = result.table()

    def row(tag: str, texts: Any) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    body = "".join(row("td", texts) for texts in cells(table, most))
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in notes_of(result, table))
    problems = "".join(f"<p><strong>{p.kind}</strong>: {html.escape(p.message)}</p>" for p in result.problems)
    head = f"<caption>{html.escape(table.title)}</caption><thead>{row('th', table.columns)}</thead>"
    # The classes keep a notebook from reading a name with dollars as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table>{head}<tbody>{body}</tbody></table>{notes}{problems}</div>'
    )


def as_csv(columns: Mapping[str, Sequence[Any]]) -> str:
    """With all digits. Text that a spreadsheet would run gets the leading apostrophe that keeps it text."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value

    text = io.StringIO()
    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()
