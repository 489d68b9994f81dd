"""A result's table as text and as HTML, with each value rounded to its error."""

from __future__ import annotations

import html
import math
import textwrap
from typing import Any

import numpy as np

from flatfit.results import Result, Table

_MOST_ROWS = 60


def rounded(value: float, error: float) -> str:
    """`value` to the decimal place of the second digit of `error`."""
    if not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return f"{value:.6g}"
    place = int(f"{error:.1e}".split("e")[1]) - 1
    if -6 <= place <= 3 or (place < 0 and abs(value) > 1e-3):
        return f"{round(value, -place) + 0.0:.{max(0, min(-place, 17))}f}"
    digits = int(f"{value:e}".split("e")[1]) - place if value else 0
    return f"{value:.{min(digits, 16)}e}" if digits >= 0 and value else "0"


def _cell(value: Any, error: float | None) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.6g}" if error is None else rounded(float(value), float(error))
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))  # a name cannot steer the terminal


def cells(table: Table, most: int | None = None) -> list[list[str]]:
    """The rows as text, of which `most` are kept."""
    count = len(next(iter(table.columns.values()), ()))

    def row(index: int) -> list[str]:
        errors = {name: table.columns[other][index] for name, other in table.rounded_to.items()}
        return [_cell(column[index], errors.get(name)) for name, column in table.columns.items()]

    if most is None or count <= most:
        return [row(index) for index in range(count)]
    gap = [f"... {count - most} more", *[""] * (len(table.columns) - 1)]
    return [*map(row, range(most - 5)), gap, *map(row, range(count - 5, count))]


def as_text(result: Result, most: int | None = _MOST_ROWS) -> str:
    table = result.table()
    rows = [[_cell(name, None) for name in table.columns], *cells(table, most)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_text = [len(column) > 0 and isinstance(column[0], str) for column in table.columns.values()]
    lines = [
        "  ".join(c.ljust(w) if left else c.rjust(w) for c, w, left in zip(row, widths, is_text, strict=True)).rstrip()
        for row in rows
    ]
    remarks = [
        textwrap.fill(_cell(remark, None), 100, subsequent_indent="  ") for remark in (*table.notes, *result.problems)
    ]
    return "\n".join([_cell(table.title, None), *lines, *remarks])


def as_html(result: Result, most: int | None = _MOST_ROWS) -> str:
    table = result.table()

    def row(tag: str, texts: Any) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    body = "".join(row("td", texts) for texts in cells(table, most))
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in table.notes)
    problems = "".join(f"<p><strong>{p.kind}</strong>: {html.escape(p.message)}</p>" for p in result.problems)
    head = f"<caption>{html.escape(table.title)}</caption><thead>{row('th', table.columns)}</thead>"
    return f"<div><table>{head}<tbody>{body}</tbody></table>{notes}{problems}</div>"
