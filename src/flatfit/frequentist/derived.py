"""The value of a computed binding at a fit, with its error by the delta method."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flatfit.arguments import Setup
from flatfit.objective.base import Array
from flatfit.objective.batched import Batched
from flatfit.objective.density import ModelDensity
from flatfit.problems import InputError, Problem
from flatfit.results import Result, Table
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.wording import problems_of
from flatppl import Module
from flatppl import program as P
from flatppl.api.module import evaluator_of, graph_of, rebound, unit_of
from flatppl.errors import suggestion
from flatppl.graph import nodes as graph
from flatppl.program import Kind
from flatppl.target import as_reals, flat_labels, require_closed
from flatppl.values.data import Fields, Tensor, Value
lazy from flatfit.data.binding import Binder, Codings
lazy from flatfit.display import frequentist_plots

#: The step of the central differences, in errors. What it leaves is its square times the bend over one error.
_STEP = 1e-3
#: The covariance of more numbers than this is not formed.
_MOST_IN_COVARIANCE = 2000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Derived(Result):
    """`value` and `error` are numbers or arrays; for a record or a table, dicts of them."""

    name: str
    value: Any
    error: Any
    #: A label for each number, and for up to 2,000 of them their covariance.
    names: tuple[str, ...]
    covariance: Array | None
    _flat: tuple[Array, Array]

    def table(self) -> Table:
        columns = {"name": self.names, "value": self._flat[0], "error": self._flat[1]}
        return Table(f"{self.name} at the fit", columns, {"value": "error", "error": "error"})

    def plot(self, ax: Any = None, *, x: Any = None, **figure: Any) -> Any:
        """The values with their errors: as a band against `x`, or else in their order."""
        return frequentist_plots.derived(self.name, *self._flat, x, ax, **figure)


def propagated(function: Callable[[Array], Array], setup: Setup, maximum: Maximum) -> tuple[Array, Array, Array]:
    """A vector function of rows of coordinates: its value, its errors, and its slopes by the coordinates.

    The slopes are differences, which reach every function of the language. What moves with a parameter that has
    no error has none, and what moves with one that has no value has no value either.
    """
    box, x, covariance = setup.box, maximum.x, maximum.covariance
    free = np.flatnonzero(box.free)
    bends = np.abs(setup.objective.structure.diagonal(maximum.end.curvature)[0])
    with np.errstate(divide="ignore"):
        sizes = np.fmin(np.sqrt(covariance.diagonal()), 1 / np.sqrt(bends))
    sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, np.maximum(np.abs(x), 1.0))
    steps = np.eye(x.size)[free] * np.maximum(_STEP * sizes, 1e-11 * np.abs(x))
    above, below = box.towards(x, x + steps), box.towards(x, x - steps)
    values = function(np.vstack([x, above, below]))
    slopes = np.zeros((values.shape[1], x.size))
    with np.errstate(invalid="ignore"):
        slopes[:, free] = (values[1 : 1 + free.size] - values[1 + free.size :]).T / (above - below).sum(axis=1)
        errors = np.sqrt(np.maximum(np.vecdot(slopes @ np.nan_to_num(covariance), slopes), 0.0))
    errors[(slopes[:, np.isnan(covariance.diagonal())] != 0).any(axis=1)] = np.nan
    return np.where((slopes[:, ~np.isfinite(maximum.limit)] != 0).any(axis=1), np.nan, values[0]), errors, slopes


def _parameters(module: Module, density: ModelDensity) -> dict[graph.Node, Value]:
    """The nodes that the parameters stand for. A kernel may give an input another name than its binding's."""
    bindings, position = graph_of(module).bindings, density.coordinates.position
    named = position.fields if isinstance(position, Fields) else {}
    nodes = {name: bindings[name] for name in named if name in bindings}
    for call in graph.ancestors([bindings[density.name]]):
        is_likelihood = isinstance(call, graph.Call) and call.builtin == "likelihoodof"
        if is_likelihood and isinstance(kernel := call.args[1], graph.Function):
            inputs = zip(kernel.inputs, kernel.body.inputs, strict=True)
            nodes |= {name: node for name, own in inputs if (node := getattr(own, "stands_for", None))}
    return {node: named[name] for name, node in nodes.items() if name in named}


def _with_new_data(
    module: Module, binding: graph.Node, parameters: Mapping[graph.Node, Value], data: Any, codings: Codings
) -> Module:
    """The arrays that `binding` reads are given anew, and their lengths follow. What sizes the parameters stays."""
    model, unit = graph_of(module), unit_of(module)
    read = set(graph.ancestors([binding], lambda node: () if node in parameters else node.args))
    externals = {name: model.bindings[name] for name in model.externals}
    lengths = set(graph.ancestors(arg for node in externals.values() for arg in node.args))
    lengths = {node for node in lengths - set(graph.ancestors(parameters)) if isinstance(node, graph.External)}
    kept = {
        name: value
        for name, value in unit.constants.items()
        if name not in externals or lengths.isdisjoint(graph.ancestors([externals[name]]))
    }
    blank = Module(replace(unit, constants=kept), module.context, model)
    values, _ = Binder(blank).check(data, [name for name, node in externals.items() if node in read], codings)
    return rebound(blank, values)


def _leaves(value: Value, name: str) -> dict[str, Tensor]:
    if isinstance(value, Fields):
        return {
            key: leaf for part, item in value.fields.items() for key, leaf in _leaves(item, f"{name}.{part}").items()
        }
    if not isinstance(value, Tensor):
        raise InputError(f"`{name}` is {value.describe()}, and only numbers have errors")
    return {name: value}


def _shaped(value: Value, name: str, arrays: Mapping[str, Array]) -> Any:
    if isinstance(value, Fields):
        return {part: _shaped(item, f"{name}.{part}", arrays) for part, item in value.fields.items()}
    array = arrays[name]
    return (array[..., 0] + 1j * array[..., 1] if _leaves(value, name)[name].node.kind == Kind.COMPLEX else array)[()]


def derived_of(setup: Setup, maximum: Maximum, name: str, data: Any) -> Derived:
    module, density = setup.module, setup.density
    if module is None or not isinstance(density, ModelDensity):
        raise InputError("a function has no bindings to derive; propagate its errors with `covariance`")
    bindings = graph_of(module).bindings
    if name not in bindings or name.startswith("_"):
        raise InputError(f"the model has no binding named `{name}`{suggestion(name, bindings)}")
    parameters, theta = _parameters(module, density), density.coordinates.theta
    if data is not None:
        module = _with_new_data(module, bindings[name], parameters, data, setup.codings)
    evaluator = evaluator_of(module, parameters)
    result = density.target.lowered(lambda: evaluator(bindings[name]))
    nodes = {key: P.cast(as_reals(leaf.node), Kind.REAL) for key, leaf in _leaves(result, name).items()}
    flat = P.concatenate([P.flatten(node) for node in nodes.values()])
    require_closed(evaluator, [flat], [theta], f"`{name}`")
    program = Batched([theta], [flat], "numpy")
    values, errors, slopes = propagated(lambda x: program(x)[0], setup, maximum)

    def shaped(numbers: Array) -> Any:
        parts = np.split(numbers, np.cumsum([node.size for node in nodes.values()])[:-1])
        return _shaped(
            result, name, {key: x.reshape(node.shape) for (key, node), x in zip(nodes.items(), parts, strict=True)}
        )

    covariance = None
    if values.size <= _MOST_IN_COVARIANCE:
        covariance = np.nan_to_num(slopes) @ np.nan_to_num(maximum.covariance) @ np.nan_to_num(slopes).T
        covariance += 0 * np.outer(errors, errors)
    problems = list(problems_of(maximum, setup.coordinates))
    if not np.isfinite(errors).all() and not problems:
        message = f"`{name}` is not finite at or beside the fit, so it has no error there. Use `toys` or `posterior`."
        problems.append(Problem("not_smooth", (name,), message))
    return Derived(
        name=name,
        value=shaped(values),
        error=shaped(errors),
        names=tuple(label for key, node in nodes.items() for label in flat_labels(key, node.shape)),
        covariance=covariance,
        problems=tuple(problems),
        _flat=(values, errors),
    )
