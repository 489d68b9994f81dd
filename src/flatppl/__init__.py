"""An independent implementation of FlatPPL, with the Python API of its authors' package.

Importing it, parsing and inspecting a model do not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flatppl.api.bindings import Binding, Graph, Parameter, Parameters
from flatppl.api.context import Context
from flatppl.api.literals import Fixed, Reference
from flatppl.api.module import Module, flatppl, load
from flatppl.errors import CompilationError, Location
from flatppl.measures.base import Integration

if TYPE_CHECKING:
    from flatppl.api.compiled import CompiledFunction
    from flatppl.api.transformed import TransformedFunction
    from flatppl.importers.hs3.module import from_hs3
    from flatppl.importers.pyhf_module import from_pyhf

#: The names whose modules are slow to import.
_LATE = {
    "from_hs3": "importers.hs3.module",
    "from_pyhf": "importers.pyhf_module",
    "CompiledFunction": "api.compiled",
    "TransformedFunction": "api.transformed",
}

__all__ = [
    "Binding",
    "CompilationError",
    "CompiledFunction",
    "Context",
    "Fixed",
    "Graph",
    "Integration",
    "Location",
    "Module",
    "Parameter",
    "Parameters",
    "Reference",
    "TransformedFunction",
    "flatppl",
    "from_hs3",
    "from_pyhf",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'flatppl' has no attribute {name!r}")
    return getattr(import_module(f"flatppl.{_LATE[name]}"), name)
