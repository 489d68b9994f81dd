"""The module that an importer returns. Printing and parsing its numbers takes longer than a fit, so both wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flatppl.api.context import Context, build
from flatppl.api.module import Module, externals_of
from flatppl.api.places import DiskFile
from flatppl.api.units import Unit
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

    def __init__(
        self, name: str, lines: Sequence[str | Line], settings: Settings | None, context: Context, is_lean: bool = False
    ) -> None:
        self._name, self._lines, self._settings, self._is_lean = name, lines, settings, is_lean
        self._context, self._gradient = context, False

    @cached_property
    def _parsed(self) -> Module:
        """The text is generated from checked input, so it is not evaluated here to check it again."""
        slow = [line for line in self._lines if isinstance(line, Line)]
        texts = {line.name: line.lean if self._is_lean else line.printed() for line in slow}
        constants = {line.name: tensor(line.values) for line in slow if self._is_lean and line.values is not None}
        text = "".join(f"{line if isinstance(line, str) else texts[line.name]}\n" for line in self._lines)
        unit = Unit(self._name, text, DiskFile.at("<flatppl>"), constants=constants)
        return Module(unit, self._context, build(unit, self._context))

    @cached_property
    def _lean(self) -> Module:
        return ImportedModule(self._name, self._lines, self._settings, self._context, is_lean=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parsed, name) if name in ("_unit", "_graph", "_bound") else super().__getattr__(name)

    @property
    def source_name(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        return ImportedModule, (self._name, self._lines, self._settings, Context(), self._is_lean)


def lean(module: Module, *needed: str | None) -> Module:
    """A module that is quicker to build, with the same settings and the same bindings `needed`; or `module` itself.

    In that of an import the tables are bound externals, and the settings record, the presets and the likelihoods of
    single channels are left out.
    """
    if not isinstance(module, ImportedModule) or module._is_lean:
        return module
    left_out = {line.name for line in module._lines if isinstance(line, Line) and not line.lean}
    # Binding an external gives a plain module, whose settings would have to be in its text.
    return module._lean if left_out.isdisjoint(needed) and not externals_of(module._lean) else module
