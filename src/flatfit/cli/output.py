"""Runs a command's work and delivers its result: to standard output, to files, and as the exit status."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any, NoReturn

import numpy as np

from flatfit.cli.options import Outputs
from flatfit.data import is_imported
from flatfit.display.files import require_writable, write_whole
from flatfit.display.tables import as_csv, as_text, printable
from flatfit.problems import FitError, InputError
from flatppl.api.module import unit_of
lazy from flatfit.display.figures import format_of
lazy from flatfit.display.report import require_html
lazy from flatfit.results import Result
lazy from flatppl import Module
lazy from flatppl.api.units import Unit


def _loaded_files(unit: Unit) -> Iterator[str]:
    yield from (str(unit.place.follow(path)) for path in unit.data)
    for loaded in unit.modules.values():
        yield from (str(loaded.place), *_loaded_files(loaded))


def files_read(module: Module, model: str, data: Iterable[str]) -> list[str]:
    """The model's file, those that it loads, and those named as FILE or NAME=FILE."""
    loaded = () if is_imported(model) else _loaded_files(unit_of(module))  # an import is slow to parse, and loads none
    return [model, *loaded, *(path for item in data for path in (item, item.partition("=")[2]))]


def require_new(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Refuses to write over an input, under any of its names, or to write two things to one file."""
    existing = [path for path in inputs if path and os.path.exists(path)]
    taken = set()
    for path in filter(None, outputs):
        require_writable(path)
        if os.path.exists(path) and any(os.path.samefile(path, other) for other in existing):
            raise InputError(f"{path} is an input of this command; name another file for the output")
        if (real := os.path.realpath(path)) in taken:
            raise InputError(f"{path} is named for two outputs")
        taken.add(real)


def deliver(outputs: Outputs, inputs: Iterable[str | None], work: Callable[[], Result], resume: str | None) -> NoReturn:
    """Checks the names of the output files before the work, and prints its result before writing them."""
    require_new((outputs.csv, outputs.plot, outputs.report, None if os.path.isdir(resume or ".") else resume), inputs)
    if outputs.plot:
        format_of(outputs.plot)
    if outputs.report:
        require_html(outputs.report)
    try:
        result: Any = work()
    except FitError as failure:
        if outputs.json:
            print(json.dumps({"ok": False, "problems": list(map(asdict, failure.problems))}))
        _tell(failure.problems)
        sys.exit(1)
    print(result.to_json() if outputs.json else as_text(result, most=None), flush=True)
    if outputs.json:
        _tell(result.problems)
    if outputs.csv:
        records = result.columns() if hasattr(result, "draws") else result.records()
        write_whole(outputs.csv, as_csv(records).encode(errors="replace"))
    if outputs.plot:
        result.plot(path=outputs.plot)
    if outputs.report:
        result.report(outputs.report)
    sys.exit(0 if np.all(result.ok) else 1)


def _tell(problems: Iterable[Any]) -> None:
    for problem in problems:
        print(f"flatfit: {printable(str(problem))}", file=sys.stderr)
