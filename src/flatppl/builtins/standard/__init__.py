"""The standard modules. Each is imported when a model first asks for it."""

from __future__ import annotations

from importlib import import_module

from flatppl.builtins.registry import Library
from flatppl.errors import CompilationError, quoted

VERSION = (0, 1, 0)
MODULES = (
    "particle-physics",
    "pyhf-helpers",
    "regression",
    "ext-linear-algebra",
    "special-functions",
    "polynomials",
    "splines",
    "distances",
)
#: Older names that published models use, and the modules that took their place.
FORMER_NAMES = {"pyhf_helpers": "pyhf-helpers", "generalized-linear-models": "regression"}


def standard_module(name: str) -> Library:
    current = FORMER_NAMES.get(name, name)
    if current not in MODULES:
        raise CompilationError(f"there is no standard module `{name}`; there are {quoted(MODULES)}")
    module = import_module(f"{__name__}.{current.replace('-', '_')}")
    library: Library = module.ONE_ROW if name == "generalized-linear-models" else module.MODULE
    return library
