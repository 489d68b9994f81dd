"""The standard modules. Each is imported when a model first asks for it."""

from __future__ import annotations

from importlib import import_module

from flatppl.builtins.registry import Library
from flatppl.errors import CompilationError, quoted

VERSION = (0, 1, 0)
MODULES = ("particle-physics",)


def standard_module(name: str) -> Library:
    if name not in MODULES:
        raise CompilationError(f"there is no standard module `{name}`; there are {quoted(MODULES)}")
    library: Library = import_module(f"{__name__}.{name.replace('-', '_')}").MODULE
    return library
