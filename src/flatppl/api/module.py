"""`Module`: a parsed and checked model."""

from __future__ import annotations

import gc
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.api import bundles
from flatppl.api.bindings import Binding, Graph, Parameters, is_public, reached
from flatppl.api.context import Context, build, registered_for_queries, registry_of
from flatppl.api.literals import as_python, literal
from flatppl.api.places import DiskFile
from flatppl.api.query_text import query_text
from flatppl.api.set_trees import is_state_set
from flatppl.api.units import Unit
from flatppl.errors import CompilationError, Span, Unknown, suggestion
from flatppl.graph import nodes
from flatppl.graph.evaluate import Evaluator
from flatppl.measures.base import Integration, Lowering
from flatppl.settings import Settings, settings_in
from flatppl.target import Target
from flatppl.values.data import Value
from flatppl.values.membership import from_python, require_member
from flatppl.values.sets import Set
from flatppl.values.states import state_of
lazy from flatppl.api.compiled import CompiledFunction, Options
lazy from flatppl.api.query import Query
lazy from flatppl.api.sampling import draw
lazy from flatppl.api.transformed import TransformedFunction, transform_query
lazy from flatppl.inference import LogDensity, Request, log_density_of
lazy from flatppl.pyhf import PyhfView


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large model is many objects and no garbage, which the collector would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Module:
    """An immutable FlatPPL module. Make one with `flatppl` or `load`."""

    def __init__(self, unit: Unit, context: Context, model: nodes.ModuleGraph, gradient: bool = False) -> None:
        self._unit, self._context, self._graph = unit, context, model
        self._bound = {model.bindings[name]: value for name, value in unit.constants.items()}
        #: Whether the compiled query also returns its Jacobian.
        self._gradient = gradient

    @classmethod
    def _parse(cls, unit: Unit, context: Context, gradient: bool = False) -> Module:
        with _collector_paused():
            module = cls(unit, context, build(unit, context), gradient)
            _checked(module)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return Module._parse, (self._unit, Context(), self._gradient)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Module):
            return NotImplemented
        if self._gradient != other._gradient or hash(self) != hash(other):
            return False
        return self._unit is other._unit or self._unit.digest == other._unit.digest

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self._graph.statements) - {"inputs"})  # the digest would read all data

    @cached_property
    def _inspector(self) -> Evaluator:
        return evaluator_of(self)

    @property
    def context(self) -> Context:
        return self._context

    @property
    def source(self) -> str:
        return self._unit.text

    @property
    def source_name(self) -> str:
        return self._unit.name

    @cached_property
    def bindings(self) -> Mapping[str, Binding]:
        """The public bindings, in source order."""
        model = self._graph
        return MappingProxyType({name: Binding(self, name) for name in model.bindings if is_public(name, model)})

    @cached_property
    def parameters(self) -> Parameters:
        """The `elementof` bindings, in source order."""
        return Parameters(self, settings_of(self))

    @cached_property
    def pyhf(self) -> PyhfView:
        """What pyhf's `model.config` would say of a model that was imported from pyhf."""
        return PyhfView(self)

    def __getattr__(self, name: str) -> Binding:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self.bindings:
            return self.bindings[name]
        if name == "pyhf":
            raise AttributeError("this module has no pyhf settings record")
        raise AttributeError(f"this module has no attribute or binding `{name}`{suggestion(name, self.bindings)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError("a module is immutable; `set` gives a new one")
        super().__setattr__(name, value)

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *self.bindings}

    def __repr__(self) -> str:
        names = list(self.bindings)
        return f"<Module {self.source_name}: {len(names)} bindings: {', '.join(names[:8])}{', ...' * (len(names) > 8)}>"

    def _public(self, name: str) -> str:
        if name not in self.bindings:
            raise KeyError(f"no public binding named `{name}`{suggestion(name, self.bindings)}")
        return name

    def constant(self, name: str) -> Any:
        """A literal, or a value bound with `set`, as Python values. Nothing is evaluated."""
        if self._public(name) in self._unit.constants:
            return as_python(self._unit.constants[name])
        statement = self._graph.statements[name]
        if len(statement.names) > 1:
            raise CompilationError(f"`{name}` is part of a value, not a literal", statement.span, "constant")
        return literal(statement.value, self._graph)

    def graph(self) -> Graph:
        edges = tuple((used, name) for name, binding in self.bindings.items() for used in binding.dependencies)
        return Graph(tuple(self.bindings), edges, self.bindings)

    def upstream(self, name: str) -> tuple[str, ...]:
        """The public bindings that this one depends on, in source order."""
        return tuple(used for used in reached(self, [self._public(name)]) if used in self.bindings)

    def downstream(self, name: str) -> tuple[str, ...]:
        """The public bindings that depend on this one, in source order."""
        return self.graph()._downstream(self._public(name))

    def slice(self, outputs: str | Iterable[str]) -> Module:
        """A module of just these bindings and what they depend on. `outputs` brings `inputs` along."""
        names = [self._public(name) for name in ([outputs] if isinstance(outputs, str) else outputs)]
        companions = ["flatppl_compat", *(["inputs"] if "outputs" in names else [])]
        names += [name for name in companions if name in self.bindings]
        statements = [self._graph.statements[name] for name in (*names, *reached(self, names, into_bound=True))]
        texts = {statement.span.start: statement.documented_text for statement in statements}
        kept = {name.name for statement in statements for name in statement.names}
        constants = {name: value for name, value in self._unit.constants.items() if name in kept}
        text = "".join(f"{texts[start]}\n" for start in sorted(texts))
        return Module._parse(replace(self._unit, text=text, constants=constants), self._context, self._gradient)

    def query(
        self,
        outputs: str | Sequence[str] | Mapping[str, str],
        *,
        inputs: str | Sequence[str] = "parameters",
        layout: str = "record",
        gradient: bool = False,
    ) -> Module:
        """A query for these bindings or expressions, as a function of the parameters and any listed externals."""
        unit = Unit("<query>", query_text(self, outputs, inputs, layout), self._unit.place)
        module = Module._parse(unit, self._context, gradient)
        if gradient and "inputs" not in module.bindings:
            raise ValueError("a query needs an input to have a gradient")
        return module

    def pack(self, *, include_context: bool = False) -> bytes:
        """A ZIP bundle of this module with its bound values, and of every module and data file that it loads."""
        return bundles.pack(self._unit, registry_of(self._context) if include_context else {})

    def save(self, path: str | os.PathLike[str], *, include_context: bool = False) -> None:
        """Writes `pack()` to a file."""
        bundles.write_whole(path, self.pack(include_context=include_context))

    def set(self, /, **constants: Any) -> Module:
        """A module in which these `external`s have values. They are copied, and checked against their sets."""
        externals = externals_of(self)
        for name in constants:
            if name not in externals:
                message = f"`{name}` is not an unbound external of this module{suggestion(name, externals)}"
                raise CompilationError(message, stage="set", source=self.source_name)
        return rebound(self, constants)

    def compile(
        self,
        *,
        dtype: Any = "float32",
        autodiff: bool = True,
        integration: Integration | None = None,
        optimize_forward: bool = False,
        target: str | None = None,
        checks: str = "nan",
        sufficient_statistics: bool = True,
        prepare_fixed_data: bool = True,
    ) -> CompiledFunction:
        """The JAX function from this module's `inputs` to its `outputs`."""
        options = Options.checked(dtype, autodiff, integration, target, checks, sufficient_statistics)
        return Query(self, options).compile(self._gradient)

    def compile_transformed(
        self,
        *,
        logdensity: bool = False,
        dtype: Any = "float32",
        autodiff: bool = True,
        integration: Integration | None = None,
        optimize_forward: bool = False,
        target: str | None = None,
        checks: str = "nan",
        sufficient_statistics: bool = True,
        prepare_fixed_data: bool = True,
    ) -> TransformedFunction:
        """This query of one continuous input, in that input's own and in free coordinates."""
        options = Options.checked(dtype, autodiff, integration, target, checks, sufficient_statistics)
        return transform_query(self, options, logdensity)

    def logdensity(
        self,
        measure: str | None = None,
        *,
        unconstrained: bool = True,
        jacobian: bool = True,
        bounds: bool = True,
        dtype: Any = "float32",
        target: str | None = None,
        integration: Integration | None = None,
        optimize_forward: bool = False,
        sufficient_statistics: bool = True,
        prepare_fixed_data: bool = True,
    ) -> LogDensity:
        """The log density of a measure or a likelihood, ready for an optimiser or a sampler."""
        options = Options.checked(dtype, True, integration, target, "nan", sufficient_statistics)
        if measure is not None:
            registered_for_queries(self._context, self._unit)
        return log_density_of(
            self, Request(measure, options, bool(unconstrained), bool(jacobian and unconstrained), bounds)
        )

    def sample(self, name: str, n: int, /, *, seed: int = 0, **parameters: Any) -> Any:
        """`n` draws of a measure, a kernel or a random value, as NumPy arrays with the draws along the first axis.

        `parameters` give values to inputs and to earlier draws: one value, or `n` of them for predictive draws.
        """
        return draw(self, name, n, seed, parameters)


# Functions, not methods: every public attribute of a module would hide a binding of that name.


def settings_of(module: Module) -> Settings | None:
    """An import has them without parsing its text."""
    return vars(module).get("_settings") or settings_in(graph_of(module).bindings)


def graph_of(module: Module) -> nodes.ModuleGraph:
    return module._graph


def unit_of(module: Module) -> Unit:
    return module._unit


def _member(given: Any, declared: Set, what: str) -> Value:
    if is_state_set(declared) and not isinstance(given, Value):  # in Python a state is two 64-bit words
        given = state_of(P.constant(np.ascontiguousarray(given, "<u8").view(np.uint8)))
    return require_member(from_python(given, what), declared, what)


def rebound(module: Module, given: Mapping[str, Any]) -> Module:
    """A module in which these externals have new values, whether or not they had any."""
    values = {**module._unit.constants, **given}
    bindings, evaluator = module._graph.bindings, Evaluator()
    for name in sorted(values, key=lambda name: bindings[name].serial):  # sizes come before what they size
        with bindings[name].span:
            if name in given or len(values) < len(given) + len(module._bound):
                try:
                    values[name] = _member(values[name], evaluator.value_set(bindings[name]), f"`{name}`")
                except Unknown as error:
                    raise CompilationError(f"cannot bind `{name}` yet: {error.message}", stage="set") from None
            evaluator.values[bindings[name]] = values[name]
    return Module(replace(module._unit, constants=values), module._context, module._graph, module._gradient)


def _checked(module: Module) -> Evaluator:
    """Raises the first static error. A data file that `inputs` lists is not opened."""
    model, evaluator = module._graph, evaluator_of(module)
    for use in model.statements["inputs"].uses if "inputs" in model.statements else ():
        if isinstance(node := model.bindings.get(use.name), nodes.LoadData):
            evaluator.leave_unread(node)
    evaluator.check(model)
    return evaluator


def outdated_spellings(module: Module) -> list[tuple[Span, str]]:
    """Checks a module in full, with its bound values and data files. Gives each older spelling and today's."""
    _checked(module).require_files()
    return sorted(module._graph.outdated.items(), key=lambda item: item[0].location)


def evaluator_of(module: Module, given: Mapping[nodes.Node, Value] | None = None) -> Evaluator:
    """A new evaluator, with the module's bound data and any further values."""
    return Evaluator({**module._bound, **(given or {})})


def externals_of(module: Module) -> dict[str, nodes.Node]:
    """The externals that have no value yet."""
    model, bound = module._graph, module._bound
    return {name: node for name, node in model.bindings.items() if name in model.externals and node not in bound}


def target_of(module: Module, name: str, lowering: Lowering, given: Mapping[nodes.Node, Value] | None = None) -> Target:
    bindings = module._graph.bindings
    if name not in bindings or name.startswith("_"):
        raise ValueError(f"no public binding named `{name}`{suggestion(name, bindings)}")
    return Target(evaluator_of(module, given), bindings[name], name, lowering)


def flatppl(
    source: str,
    *,
    context: Context | None = None,
    name: str | None = None,
    source_path: str | os.PathLike[str] | None = None,
) -> Module:
    """Parses and checks FlatPPL text. Its relative paths start from the folder of `source_path`."""
    if not isinstance(source, str):
        raise TypeError(f"the source must be a string, not {type(source).__name__}; for a file use `load`")
    label = name or (str(source_path) if source_path else "<flatppl>")
    unit = Unit(label, source, DiskFile.at(source_path or "<flatppl>"), posixpath.dirname(name or ""))
    return Module._parse(unit, context or Context())


def load(path: str | os.PathLike[str], *, context: Context | None = None) -> Module:
    """The module in a file, a folder, a ZIP bundle, or at a URL that is in the FlatPPL cache."""
    return (context or Context()).load(path)
