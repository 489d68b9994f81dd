"""A fit's setup in a form that can be sent to a worker, and that needs no observed data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from flatfit.arguments import Choices, Model, Setup, Values, box_and_start, choices_of, with_held_exposed
from flatfit.data import bind, read_model
from flatfit.objective.base import Objective
from flatfit.objective.density import LOWERING, ModelDensity, default_target, density_of, kept_with, shown_names
from flatfit.objective.staged import StagedObjective
from flatfit.problems import InputError
from flatppl import Module
from flatppl.api.module import externals_of, graph_of, target_of
from flatppl.executors.numpy_executor import Backend
from flatppl.graph import nodes as graph
from flatppl.importers.imported import lean
from flatppl.values.data import Value, tensor
lazy from flatfit.latents.methods import chosen


def module_of(model: Model, target: str | None, data: Any, what: str) -> Module:
    if callable(model):
        raise InputError(f"`{what}` needs a FlatPPL model: a function closes over its data, so it can have no others")
    return bind(lean(read_model(model), target), data).module


def missing_observations(module: Module, target: str) -> list[graph.Node]:
    """The observed values that wait for externals, and that nothing but their own likelihood reads."""
    bindings, unbound = graph_of(module).bindings, set(externals_of(module).values())
    if not unbound or target not in bindings:
        return []
    nodes = graph.ancestors([bindings[target]])
    calls = {node for node in nodes if isinstance(node, graph.Call) and node.builtin == "likelihoodof"}
    read = set(graph.ancestors([bindings[target]], lambda node: node.args[:2] if node in calls else node.args))
    observed = dict.fromkeys(node.args[2] for node in nodes if node in calls)
    return [node for node in observed if node not in read and unbound.intersection(graph.ancestors([node]))]


def with_objective(setup: Setup, objective: Objective) -> Setup:
    """Hidden draws are integrated out as the setup's choices say."""
    if not isinstance(objective, StagedObjective):
        objective = chosen(objective.fresh(), setup.box, setup.choices.integrate, setup.choices.reml)
    return replace(setup, objective=objective)


def with_integration(choices: Choices, integrate: str) -> Choices:
    if integrate not in ("auto", "laplace", "quadrature"):
        raise InputError(f'`integrate` must be "auto", "laplace" or "quadrature", not {integrate!r}')
    return replace(choices, integrate=integrate)


def density_given(module: Module, target: str, backend: Backend, given: Mapping[graph.Node, Value]) -> ModelDensity:
    return ModelDensity(target_of(module, target, LOWERING, given), shown_names(module), backend)


def density_without_data(module: Module, target: str | None, backend: Backend) -> ModelDensity:
    """Observations that are missing get a placeholder, since not even their size need be known."""
    if backend not in (None, "numpy", "jax"):
        raise InputError(f'`backend` must be "numpy" or "jax", not {backend!r}')
    name = target or kept_with(module, "target", lambda: default_target(module))
    if not (missing := missing_observations(module, name)):
        return density_of(module, name, backend)
    placeholders = dict.fromkeys(missing, tensor(0.0))
    density: ModelDensity = kept_with(
        module, (name, backend, "without data"), lambda: density_given(module, name, backend, placeholders)
    )
    return density


@dataclass(frozen=True)
class Recipe:
    module: Module
    target: str
    choices: Choices
    backend: Backend

    @classmethod
    def of(cls, setup: Setup) -> Recipe:
        if setup.module is None or not isinstance(setup.density, ModelDensity):
            raise InputError("`executor`, `resume` and toys need a FlatPPL model, not a function")
        return cls(setup.module, setup.density.name, setup.choices, setup.density.backend)

    @classmethod
    def without_data(
        cls, module: Module, target: str | None, start: Values, fixed: Values, bounds: Values, backend: Backend
    ) -> Recipe:
        density = density_without_data(module, target, backend)
        return cls(module, density.name, choices_of(density, module, start, fixed, bounds), backend)

    def setup(self, density: ModelDensity | None = None) -> Setup:
        """It has no objective yet: that comes with the data."""
        exposed = with_held_exposed(
            density or density_without_data(self.module, self.target, self.backend), self.choices
        )
        return Setup(exposed, Objective(), self.choices, *box_and_start(exposed.coordinates, self.choices), self.module)
