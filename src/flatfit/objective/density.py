"""A model's log density with its coordinates: what can be reused by every call on that model."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy import jax

from flatfit.objective.base import Objective
from flatfit.objective.coordinates import Coordinates, ModelCoordinates
from flatfit.objective.exposed import ExposedChart, exposing
from flatfit.objective.staged import StagedObjective
from flatfit.problems import InputError, listed
from flatppl import Integration, Module
from flatppl import program as P
from flatppl.api.module import graph_of, settings_of, target_of
from flatppl.executors.numpy_executor import Backend
from flatppl.graph import nodes as graph
from flatppl.measures.base import Lowering, Term
from flatppl.measures.fundamental import indicator
from flatppl.program import Node
from flatppl.settings import Settings
from flatppl.target import Target
from flatppl.values.data import nodes_of
lazy from flatfit.latents.collapse import marginal_of
lazy from flatfit.objective.traced import objective_of

LOWERING = Lowering(Integration(rtol=1e-10), keep_latents=True)
_kept: dict[int, dict[Hashable, Any]] = {}


def kept_with(owner: object, key: Hashable, build: Callable[[], Any]) -> Any:
    """`build()`, remembered while `owner` lives. What it gives must not refer to `owner`."""
    if id(owner) not in _kept:
        weakref.finalize(owner, _kept.pop, id(owner), None)
        _kept[id(owner)] = {}
    store = _kept[id(owner)]
    if key not in store:
        store[key] = build()
    return store[key]


def settings(module: Module) -> Settings:
    found: Settings = kept_with(module, "settings", lambda: settings_of(module) or Settings())
    return found


def targets(module: Module) -> dict[str, list[str]]:
    """The posteriors and the likelihoods of a model that no other of their kind is built from."""
    bindings = {name: node for name, node in graph_of(module).bindings.items() if not name.startswith("_")}
    found = {}
    for kind, makers in (
        ("posterior", ("bayesupdate", "restrict")),
        ("likelihood", ("likelihoodof", "joint_likelihood")),
    ):
        made = {
            node: name
            for name, node in reversed(bindings.items())
            if isinstance(node, graph.Call) and node.builtin in makers
        }
        inner = set(graph.ancestors(arg for node in made for arg in node.args))
        found[kind] = [name for node, name in reversed(made.items()) if node not in inner]
    return found


def default_target(module: Module) -> str:
    written_for = settings(module).likelihood
    found = targets(module)
    if written_for and not found["posterior"]:
        return written_for
    for kind, names in found.items():
        if len(names) > 1:
            raise InputError(f"the model has more than one {kind}: name one of {listed(names)} as the target")
        if names:
            return names[0]
    raise InputError(
        "the model has no likelihood or posterior; make one with `likelihoodof`, or name a measure as the target"
    )


class Density:
    name: str
    coordinates: Coordinates
    objective: Objective

    @property
    def has_latents(self) -> bool:
        """Whether its objective integrates hidden draws out."""
        return False


class ModelDensity(Density):
    """`exposed` gives, by block, the flat elements that have to be coordinates of their own."""

    coordinates: ModelCoordinates

    def __init__(
        self, target: Target, shown: Mapping[str, str], backend: Backend, exposed: Mapping[str, Any] | None = None
    ) -> None:
        self.target, self.name, self.shown, self.backend, self.exposed = (
            target,
            target.name,
            shown,
            backend,
            dict(exposed or {}),
        )
        space = copy.copy(target.space)
        space.blocks = [exposing(b, self.exposed[b.name]) if b.name in self.exposed else b for b in space.blocks]
        self.coordinates = ModelCoordinates(space, shown)

    @cached_property
    def walls(self) -> list[Term]:
        """The inequalities of the sets that the coordinates no longer keep."""
        space, members = self.coordinates.space, self.coordinates.position
        insides = [
            block.values.inside(block.variable) for block in space.blocks if isinstance(block.chart, ExposedChart)
        ]
        return [
            indicator(P.all_of(x))
            for x in P.substitute(insides, dict(zip(space.variables, nodes_of(members), strict=True)))
        ]

    @cached_property
    def terms(self) -> list[Term]:
        terms = [*self.target.terms(self.coordinates.position), *self.walls]
        hidden = [latent.variable for term in terms for latent in term.latents]
        self.target.require_closed([term.log_density for term in terms], [self.coordinates.theta, *hidden])
        return terms

    @property
    def has_latents(self) -> bool:
        return any(term.latents for term in self.terms)

    @cached_property
    def objective(self) -> Objective:  # type: ignore[override]
        return self.objective_for(self.terms)

    def objective_for(self, terms: Sequence[Term], data: Sequence[Node] = ()) -> Objective:
        """The objective of terms that read `coordinates.theta` and the variables `data`, which `with_data` fills."""
        if any(term.latents for term in terms):
            return marginal_of(self.coordinates.theta, terms, self.coordinates.box, data, self.backend)
        return StagedObjective(self.coordinates.theta, terms, data, self.backend)

    def exposing(self, elements: Any) -> ModelDensity:
        """The density in coordinates that include these flat model values."""
        exposed = dict(self.exposed)
        for block, parameter in zip(self.coordinates.space.blocks, self.coordinates.parameters, strict=True):
            wanted = np.flatnonzero(np.isin(parameter.elements, elements))
            if (self.coordinates.own[parameter.elements[wanted]] < 0).any():
                exposed[block.name] = np.union1d(wanted, exposed.get(block.name, wanted))
        return ModelDensity(self.target, self.shown, self.backend, exposed)


def shown_names(module: Module) -> dict[str, str]:
    """For an imported model, the file's own name of each parameter."""
    return {binding: parameter.name for binding, parameter in settings(module).parameters.items()}


def density_of(module: Module, name: str | None, backend: Backend) -> ModelDensity:
    chosen = name or kept_with(module, "target", lambda: default_target(module))

    def build() -> ModelDensity:
        try:
            return ModelDensity(target_of(module, chosen, LOWERING), shown_names(module), backend)
        except ValueError as error:
            raise InputError(str(error)) from None

    density: ModelDensity = kept_with(module, (chosen, backend), build)
    return density


class FunctionDensity(Density):
    """A JAX function from a dict of parameters to a log density."""

    def __init__(
        self, function: Callable[[dict[str, Any]], Any], shapes: Mapping[str, tuple[int, ...]], backend: Backend
    ) -> None:
        self.name, self.coordinates = getattr(function, "__name__", "function"), Coordinates(shapes)
        parameters, size = self.coordinates.parameters, len(self.coordinates.labels)

        def of_vector(x: Any) -> Any:
            return function({p.name: x[p.elements[0] : p.elements[-1] + 1].reshape(p.shape) for p in parameters})

        with jax.enable_x64(True):
            try:
                closed, result = jax.make_jaxpr(of_vector, return_shape=True)(np.zeros(size))
            except KeyError as error:
                raise InputError(
                    f"the function reads the parameter {error}, which `start` and `fixed` do not give"
                ) from error
        if getattr(result, "shape", None) != ():
            raise InputError("the function must return one number, the log density; sum its terms")
        if result.dtype != np.float64:
            raise InputError(
                f"the function returns {result.dtype}, which is too coarse for a fit. Keep its data in NumPy float64 "
                "arrays, and remove any cast to float32; JAX arrays made outside the function are float32 by default"
            )
        self.objective = objective_of(of_vector, closed, size, backend)
        if isinstance(self.objective, StagedObjective):
            self.coordinates.theta = self.objective.programs.theta
