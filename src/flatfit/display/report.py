"""One self-contained HTML page for a result: its verdict, tables and plots, and what is needed to repeat it."""

from __future__ import annotations

import base64
import hashlib
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from flatfit.display.files import write_whole
from flatfit.display.tables import cells, notes_of, text_columns
from flatfit.problems import FitError, InputError
from flatfit.results import Result
from flatppl import CompilationError
from flatppl.api.module import unit_of
from flatppl.api.units import Unit
from flatppl.values.data import nodes_of

_MOST_ROWS, _MOST_SOURCE_CHARACTERS = 2000, 300_000


class _Picture(NamedTuple):
    caption: str
    #: In base 64. Where it is empty, the caption says why.
    png: str


def require_html(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot save a report as {os.fspath(path)}: the name must end in .html")


def _pictures(result: Result) -> Iterator[_Picture]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plot.png")
        for caption, plot in result.plots().items():
            try:
                plot(path=path)
                yield _Picture(caption, base64.b64encode(path.read_bytes()).decode())
            except (InputError, FitError, CompilationError) as reason:
                yield _Picture(f"{caption} is not drawn: {reason}", "")


def _data(unit: Unit) -> Iterator[tuple[str, bytes]]:
    """All numbers that the model's source does not hold, by name."""
    for name, value in sorted(unit.constants.items()):
        for node in nodes_of(value):
            array = np.asarray(node.value)
            yield f"{name}{list(array.shape) or ''}", array.astype(array.dtype.newbyteorder("<")).tobytes()
    yield from sorted(unit.data.items())
    for _, loaded in sorted(unit.modules.items()):
        yield from _data(loaded)


def _facts(result: Result) -> dict[str, Any]:
    record = result.provenance
    facts: dict[str, Any] = {"Call": record.call or None, "Seed": record.seed}
    if record.module is not None:
        data, digest = list(_data(unit_of(record.module))), hashlib.sha256()
        for name, content in data:
            digest.update(name.encode(errors="replace") + hashlib.sha256(content).digest())
        facts["Model"] = record.module.source_name
        facts["Model SHA-256"] = hashlib.sha256(record.module.source.encode(errors="replace")).hexdigest()
        if data:
            facts |= {"Data": ", ".join(name for name, _ in data), "Data SHA-256": digest.hexdigest()}
    facts |= {f"{label} SHA-256": checksum() for label, checksum in record.checksums.items()}
    packages = ["flatfit", "numpy", *(name for name in ("scipy", "jax", "blackjax", "polars") if name in sys.modules)]
    versions = [*(f"{name} {version(name)}" for name in packages), f"Python {platform.python_version()}"]
    facts["Versions"] = f"{', '.join(versions)} on {platform.system()} {platform.machine()}"
    return {name: fact for name, fact in facts.items() if fact is not None}


def write_report(result: Result, path: str | os.PathLike[str]) -> None:
    require_html(path)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("flatfit.display"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    module, table = result.provenance.module, result.table()
    source = "" if module is None else module.source
    page = pages.get_template("report.html").render(
        title=table.title,
        ok=bool(np.all(result.ok)),
        problems=result.problems,
        names=list(table.columns),
        is_text=text_columns(table),
        rows=cells(table, _MOST_ROWS),
        notes=notes_of(result, table),
        pictures=list(_pictures(result)),
        source=source[:_MOST_SOURCE_CHARACTERS],
        left_out=max(0, len(source) - _MOST_SOURCE_CHARACTERS),
        facts=_facts(result),
    )
    write_whole(path, page.encode(errors="replace"))
