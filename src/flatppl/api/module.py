"""`Module`: a parsed and checked model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flatppl.api.context import Context, Imports
from flatppl.errors import CompilationError, Source, Unknown, suggestion
from flatppl.graph import nodes as graph
from flatppl.graph.evaluate import Evaluator
from flatppl.graph.special_forms import build_module
from flatppl.measures.base import Integration, Lowering
from flatppl.target import Target
from flatppl.values.data import Value
from flatppl.values.membership import from_python, require_member

if TYPE_CHECKING:
    from flatppl.api.compiled import CompiledFunction
    from flatppl.api.transformed import TransformedFunction
    from flatppl.inference import LogDensity


class Module:
    """An immutable FlatPPL module. Make one with `flatppl` or `load`."""

    def __init__(
        self, source: Source, imports: Imports, model: graph.ModuleGraph, bound: Mapping[graph.Node, Value]
    ) -> None:
        self._source, self._imports, self._graph, self._bound = source, imports, model, dict(bound)

    @classmethod
    def parse(cls, source: Source, imports: Imports) -> Module:
        model = build_module(source, imports)
        Evaluator().check(model)
        return cls(source, imports, model, {})

    @property
    def context(self) -> Context:
        return self._imports.context

    @property
    def source(self) -> str:
        return self._source.text

    @property
    def source_name(self) -> str:
        return self._source.name

    def __repr__(self) -> str:
        names = [name for name in self._graph.bindings if not name.startswith("_")]
        return f"<Module {self.source_name}: {len(names)} bindings: {', '.join(names[:8])}{', ...' * (len(names) > 8)}>"

    def set(self, /, **constants: Any) -> Module:
        """A module in which these `external`s have values. They are copied, and checked against their sets."""
        externals = externals_of(self)
        for name in constants:
            if name not in externals:
                message = f"`{name}` is not an unbound external of this module{suggestion(name, externals)}"
                raise CompilationError(message, stage="set", source=self.source_name)
        given = {externals[name]: from_python(value, f"`{name}`") for name, value in constants.items()}
        evaluator = Evaluator(self._bound)
        for node in sorted(given, key=lambda node: node.serial):
            with node.span:
                try:
                    declared = evaluator.value_set(node)
                except Unknown as error:
                    raise CompilationError(f"cannot bind `{node.name}` yet: {error.message}", stage="set") from None
                given[node] = evaluator.values[node] = require_member(given[node], declared, f"`{node.name}`")
        return Module(self._source, self._imports, self._graph, self._bound | given)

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
        from flatppl.api.compiled import Options
        from flatppl.api.query import Query

        options = Options.checked(dtype, autodiff, integration, target, checks, sufficient_statistics)
        return Query(self, options).compile()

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
        from flatppl.api.compiled import Options
        from flatppl.api.transformed import transform_query

        options = Options.checked(dtype, autodiff, integration, target, checks, sufficient_statistics)
        return transform_query(self, options, logdensity)[0]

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
        from flatppl.api.compiled import Options
        from flatppl.inference import log_density_of

        options = Options.checked(dtype, True, integration, target, "nan", sufficient_statistics)
        return log_density_of(self, measure, options, unconstrained, jacobian and unconstrained)


# Functions, not methods: every public attribute of a module would hide a binding of that name.


def graph_of(module: Module) -> graph.ModuleGraph:
    return module._graph


def evaluator_of(module: Module, given: Mapping[graph.Node, Value] | None = None) -> Evaluator:
    """A new evaluator, with the module's bound data and any further values."""
    return Evaluator({**module._bound, **(given or {})})


def externals_of(module: Module) -> dict[str, graph.Node]:
    """The externals that have no value yet."""
    bindings = module._graph.bindings
    return {
        name: node for name, node in bindings.items() if isinstance(node, graph.External) and node not in module._bound
    }


def target_of(module: Module, name: str, lowering: Lowering, given: Mapping[graph.Node, Value] | None = None) -> Target:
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
    label = name or (str(source_path) if source_path else "<flatppl>")
    folder = Path(source_path).parent if source_path else Path()
    return Module.parse(Source(label, source), Imports(context or Context(), folder, (label,)))


def load(path: str | os.PathLike[str], *, context: Context | None = None) -> Module:
    """The module in a file or a folder."""
    return (context or Context()).load(path)
