"""The module that an importer returns. Printing and parsing its numbers takes longer than a fit, so both wait."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flatppl.api.context import Context, build
from flatppl.api.module import Module
from flatppl.api.places import DiskFile
from flatppl.api.units import Unit
from flatppl.graph.nodes import ModuleGraph
from flatppl.settings import Settings
from flatppl.values.data import tensor


class Line(NamedTuple):
    """A line that is slow to print or to parse."""

    #: The binding that it makes.
    name: str
    printed: Callable[[], str]
    #: What stands for it in the lean module.
    lean: str = ""
    #: The value of the external that `lean` declares.
    values: np.ndarray | None = None


class ImportedModule(Module):
    """An ordinary module, but that its text is printed and parsed only when something needs it."""

    def __init__(self, name: str, lines: Sequence[str | Line], settings: Settings | None, context: Context) -> None:
        self._name, self._lines, self._settings = name, lines, settings
        self._context, self._bound, self._gradient = context, {}, False

    def _built(self, lines: list[str], values: Mapping[str, np.ndarray]) -> Module:
        constants = {name: tensor(array) for name, array in values.items()}
        unit = Unit(self._name, "\n".join([*lines, ""]), DiskFile.at("<flatppl>"), constants=constants)
        return Module(unit, self._context, build(unit, self._context))

    @cached_property
    def _whole(self) -> Module:
        return self._built([line if isinstance(line, str) else line.printed() for line in self._lines], {})

    @cached_property
    def _lean(self) -> Module:
        values = {line.name: line.values for line in self._lines if isinstance(line, Line) and line.values is not None}
        return self._built([line if isinstance(line, str) else line.lean for line in self._lines], values)

    @property
    def _unit(self) -> Unit:  # type: ignore[override]
        return self._whole._unit

    @property
    def _graph(self) -> ModuleGraph:  # type: ignore[override]
        return self._whole._graph

    @property
    def source_name(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        return ImportedModule, (self._name, self._lines, self._settings, Context())


def lean(module: Module, *needed: str | None) -> Module:
    """A module that is quicker to build and has the same values for the bindings `needed`; or else `module` itself.

    In that of an import the tables are bound externals, and the settings, the presets and the likelihoods of single
    channels are left out. Take the settings from `module`.
    """
    if not isinstance(module, ImportedModule):
        return module
    left_out = {line.name for line in module._lines if isinstance(line, Line) and not line.lean}
    return module._lean if left_out.isdisjoint(needed) else module
