"""An independent implementation of FlatPPL, with the Python API of its authors' package.

Importing it, parsing and inspecting a model do not import JAX.
"""

from flatppl.api.bindings import Binding, Graph, Parameter, Parameters
from flatppl.api.context import Context
from flatppl.api.literals import Fixed, Reference
from flatppl.api.module import Module, flatppl, load
from flatppl.errors import CompilationError, Location
from flatppl.measures.base import Integration
lazy from flatppl.api.compiled import CompiledFunction
lazy from flatppl.api.transformed import TransformedFunction
lazy from flatppl.importers.hs3.module import from_hs3
lazy from flatppl.importers.pyhf_module import from_pyhf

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
