"""Models and data as users have them, to a module with its externals bound."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flatppl
from flatfit.problems import InputError
from flatfit.provenance import note_model
from flatppl.api.module import externals_of, graph_of, rebound
lazy from flatfit.data.binding import Binder
lazy from flatfit.data.sources import missing_file
lazy from flatppl.importers.formats import from_json


class Bound(NamedTuple):
    module: flatppl.Module
    #: For each column of text labels, the labels that 1, 2, ... stand for.
    codings: dict[str, tuple[str, ...]]


def is_imported(path: str) -> bool:
    return path.lower().endswith((".json", ".json.gz"))


def read_model(model: flatppl.Module | str | os.PathLike[str], measurement: str | None = None) -> flatppl.Module:
    """A module, or the one in a FlatPPL file, folder or bundle, or in a pyhf or HS3 file with that `measurement`."""
    module = model if isinstance(model, flatppl.Module) else _from_file(model, measurement)
    note_model(module, {})
    return module


def _from_file(model: str | os.PathLike[str], measurement: str | None) -> flatppl.Module:
    name = os.fspath(model)
    if not os.path.exists(name) and "://" not in name:
        if "\n" in name:
            raise InputError("the model must be a path or a module; make a module of text with `flatppl.flatppl(text)`")
        raise missing_file(name)
    if is_imported(name):
        return from_json(Path(name), measurement=measurement)
    if measurement is not None:
        raise InputError(f"{name} has no measurements: they belong to pyhf and HS3 files")
    return flatppl.load(model)


def bind(
    module: flatppl.Module, data: Any, target: str | None = None, codings: Mapping[str, tuple[str, ...]] | None = None
) -> Bound:
    """`module` with the externals that `data` gives, whether or not they had values.

    All that the binding `target` reads must have a value afterwards. `codings` are those of an earlier call, for new
    data with the same labels. For many data sets, `binding.Binder(module).check(data)` gives just the values.
    """
    node = graph_of(module).bindings.get(target or "")
    bound = Bound(module, {})
    if data is not None or (node is not None and externals_of(module)):
        binder = Binder(module)
        required = binder.externals_behind([node] if node else [])
        values, coded = binder.check({} if data is None else data, required, codings)
        bound = Bound(rebound(module, values) if values else module, coded)
    note_model(*bound, before=module)
    return bound
