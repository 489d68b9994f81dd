"""What a module says about its bindings: types, sets, sources and dependencies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
lazy import networkx

from flatppl.api import set_trees
from flatppl.api.set_trees import Extents, Tree
from flatppl.errors import CompilationError, Location, Span
from flatppl.graph import nodes as graph
from flatppl.measures.base import Measure
from flatppl.measures.likelihood import Likelihood
from flatppl.settings import Settings
from flatppl.values.data import Fields, Items, Tensor, Text, Tuple, Value
from flatppl.values.functions import Function
from flatppl.values.sets import Set, enclosing
lazy from flatppl.api.module import Module

_KINDS = {
    graph.Parameter: "parameter",
    graph.External: "observation",
    graph.LoadData: "observation",
    graph.Draw: "draw",
}
_TYPE_NAMES = {Text: "string", Likelihood: "likelihood", Function: "function", Set: "set", Items: "vector"}


def is_public(name: str, model: graph.ModuleGraph) -> bool:
    return name in model.bindings and not name.startswith("_")


def reached(module: Module, names: Iterable[str], through_public: bool = True, into_bound: bool = False) -> list[str]:
    """The bindings that `names` refer to, directly or not, in source order.

    A bound external refers to nothing, but `into_bound` follows its declaration.
    """
    model, bound = module._graph, module._unit.constants
    pending = list(names)
    found: set[str] = set()
    while pending:
        name = pending.pop()
        for use in () if name in bound and not into_bound else model.statements[name].uses:
            if use.name in model.statements and use.name not in found:
                found.add(use.name)
                if through_public or not is_public(use.name, model):
                    pending.append(use.name)
    return sorted(found, key=lambda name: model.statements[name].place_of(name))


def value_type(value: Value) -> str | None:
    if isinstance(value, Tensor | Fields):
        return set_trees.type_text(set_trees.tree_of(enclosing(value)))
    if isinstance(value, Tuple):
        return f"tuple({', '.join(str(value_type(item)) for item in value.items)})"
    return next((name for kind, name in _TYPE_NAMES.items() if isinstance(value, kind)), None)


@dataclass(frozen=True, repr=False)
class Binding:
    """A handle on one name of a module. It has no value and no arithmetic."""

    module: Module
    name: str

    @property
    def _node(self) -> graph.Node:
        return self.module._graph.bindings[self.name]

    @cached_property
    def _value(self) -> Value | None:
        """None where it needs data or sizes that are not bound, or a rule that does not exist."""
        return self.module._inspector.try_to(self._node)

    @property
    def _place(self) -> Span | None:
        if self.name in self.module._unit.constants:
            return None
        return self.module._graph.statements[self.name].value.span

    @property
    def kind(self) -> str:
        declares = self._place is not None and self._node.span == self._place
        statement = self.module._graph.statements[self.name]
        is_part_of_draw = isinstance(self._node, graph.Component) and isinstance(self._node.args[0], graph.Draw)
        if is_part_of_draw and self._node.args[0].span == statement.value.span:
            return "draw"
        return _KINDS.get(type(self._node), "derived") if declares else "derived"

    @property
    def phase(self) -> str:
        return self._node.phase.name.lower()

    @cached_property
    def domain(self) -> Tree | None:
        """The declared set of an input, the support of a draw or a measure, or a set that holds a computed value."""
        node, evaluator = self._node, self.module._inspector
        if isinstance(node, graph.Parameter | graph.External | graph.Draw | graph.LoadData):
            return set_trees.tree_at(evaluator, node.args[-1])
        if isinstance(self._value, Tensor | Fields):
            return set_trees.tree_of(enclosing(self._value))
        return set_trees.tree_at(evaluator, node) if self._is_measure else None

    @property
    def _is_measure(self) -> bool:
        return isinstance(self._value, Measure) or (self._value is None and getattr(self._node, "builtin", "") == "iid")

    @property
    def _member_set(self) -> Tree:
        return set_trees.UNKNOWN if self._is_measure or self.domain is None else self.domain

    @cached_property
    def _is_kernel(self) -> bool:
        if not isinstance(function := self._value, Function) or not isinstance(self._node, graph.Function):
            return False
        try:
            sets = {name: function.domain(name) for name in function.inputs}
            point = {name: values.template(name) for name, values in sets.items() if values}
            return len(point) == len(sets) and isinstance(function.run(point), Measure)
        except CompilationError:
            return isinstance(self._node.body.output, graph.Law)

    @property
    def value_type(self) -> str | None:
        if self._is_measure:
            variate = set_trees.type_text(self.domain or set_trees.UNKNOWN)
            return f"measure({variate})" if variate else "measure"
        if self._is_kernel:
            return "kernel"
        return set_trees.type_text(self._member_set) or (value_type(self._value) if self._value else None)

    @property
    def shape(self) -> Extents | None:
        return set_trees.shape_of(self._member_set)

    @property
    def size(self) -> int | None:
        return set_trees.size_of(self._member_set)

    @property
    def source(self) -> str | None:
        return self._place.text if self._place else None

    @property
    def span(self) -> tuple[int, int] | None:
        return self._place.bytes if self._place else None

    @property
    def location(self) -> Location | None:
        return self._place.location if self._place else None

    @cached_property
    def dependencies(self) -> tuple[str, ...]:
        names = reached(self.module, [self.name], through_public=False)
        return tuple(name for name in names if is_public(name, self.module._graph))

    @cached_property
    def inputs(self) -> Mapping[str, Tree] | None:
        value = self._value
        if not isinstance(value, Likelihood | Function) or not (isinstance(value, Likelihood) or self._is_kernel):
            return None

        def tree(name: str) -> Tree:
            try:
                return set_trees.tree_of(value.domain(name))
            except CompilationError:
                return self.module.bindings[name]._member_set if name in self.module.bindings else set_trees.UNKNOWN

        return MappingProxyType({name: tree(name) for name in value.inputs})

    def __repr__(self) -> str:
        where = f", line {self.location.line}: {' '.join((self.source or '').split())[:80]}" if self.location else ""
        return f"<Binding {self.name}: {' '.join(filter(None, (self.value_type, self.kind)))}{where}>"


@dataclass(frozen=True, repr=False, eq=False)
class Parameter:
    """An `elementof` binding. The optional fields come from the settings record of an imported model."""

    name: str
    domain: Tree | None
    shape: Extents | None
    size: int | None
    binding: Binding
    init: Any = None
    lo: Any = None
    hi: Any = None
    fixed: Any = None
    constraint: str | None = None
    width: Any = None
    centre: Any = None
    original_name: str | None = None
    role: str | None = None

    def __repr__(self) -> str:
        return f"<Parameter {self.name} in {set_trees.set_text(self.domain or set_trees.UNKNOWN)}>"


class Parameters(Mapping[str, Parameter]):
    """The `elementof` bindings of a module, in source order."""

    def __init__(self, module: Module, settings: Settings | None) -> None:
        self._parameters: dict[str, Parameter] = {}
        for name, binding in module.bindings.items():
            if binding.kind != "parameter":
                continue
            extras: dict[str, Any] = {"role": "poi" if settings and settings.poi == name else None}
            if given := settings and settings.parameters.get(name):
                arrays = {key: getattr(given, key) for key in ("init", "lo", "hi", "fixed", "width")}
                for key, array in (arrays | {"centre": given.auxdata}).items():
                    extras[key] = _per_element(array, binding.shape)
                extras.update(constraint=given.constraint, original_name=given.name)
            self._parameters[name] = Parameter(name, binding.domain, binding.shape, binding.size, binding, **extras)

    def __getitem__(self, name: str) -> Parameter:
        return self._parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __repr__(self) -> str:
        return f"<Parameters {', '.join(self)}>"


def _per_element(array: Any, shape: Any) -> Any:
    if array is None or array.size != 1:
        return array
    return np.full(shape, array.item()) if shape and None not in shape else array.item()


@dataclass(frozen=True)
class Graph:
    """The public bindings. Each edge is `(dependency, dependent)`."""

    nodes: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]
    bindings: Mapping[str, Binding]

    def _downstream(self, name: str) -> tuple[str, ...]:
        dependents: dict[str, list[str]] = {}
        for dependency, dependent in self.edges:
            dependents.setdefault(dependency, []).append(dependent)
        found: set[str] = set()
        pending = [name]
        while pending:
            new = dependents.pop(pending.pop(), [])
            found.update(new)
            pending += new
        return tuple(node for node in self.nodes if node in found)

    def to_dot(self) -> str:
        """The text for Graphviz."""
        shapes = {"parameter": "diamond", "observation": "box", "draw": "ellipse", "derived": "plain"}
        lines = [f'  "{name}" [shape={shapes[self.bindings[name].kind]}];' for name in self.nodes]
        return "\n".join(["digraph flatppl {", *lines, *(f'  "{a}" -> "{b}";' for a, b in self.edges), "}\n"])

    def to_networkx(self) -> Any:
        """A `networkx.DiGraph`. That package must be installed."""
        result = networkx.DiGraph()
        for name, binding in self.bindings.items():
            result.add_node(name, kind=binding.kind, binding=binding)
        result.add_edges_from(self.edges)
        return result
