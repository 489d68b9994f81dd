"""The arguments that every entry point shares, checked and put into the solver's terms."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flatfit.data import bind, read_model
from flatfit.objective.base import Array, Box, Objective
from flatfit.objective.coordinates import Coordinates
from flatfit.objective.density import (
    Density,
    FunctionDensity,
    ModelDensity,
    default_target,
    density_of,
    kept_with,
    settings,
)
from flatfit.objective.staged import StagedObjective
from flatfit.problems import FitError, InputError, Problem, listed
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.maximize import maximize
from flatfit.solver.search import NoFiniteStart
from flatfit.solver.starts import centre
from flatppl import Module
from flatppl.executors.numpy_executor import Backend
from flatppl.importers.imported import lean
from flatppl.measures.likelihood import Likelihood
lazy from flatfit.latents.methods import chosen, confirmed

Model = Module | str | os.PathLike[str] | Callable[[dict[str, Any]], Any]
Values = Mapping[str, Any] | None


@dataclass(frozen=True)
class Choices:
    """What the user, or an imported file, says of each flat model value. NaN is nothing."""

    start: Array
    fixed: Array
    low: Array
    high: Array
    #: How hidden draws are integrated out, and whether the fixed effects are too.
    integrate: str = "auto"
    reml: bool = False


@dataclass(frozen=True, eq=False)
class Setup:
    """A density, the box to search and the start."""

    density: Density
    objective: Objective
    choices: Choices
    box: Box
    start: Array
    #: The coordinates whose start was chosen.
    given: Array
    module: Module | None = None
    codings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def coordinates(self) -> Coordinates:
        return self.density.coordinates

    def maximize(self, search: bool | None = None) -> Maximum:
        try:
            return maximize(self.objective, self.box, self.start, self.given, self.coordinates.groups, search)
        except NoFiniteStart as failure:
            fault = self.objective.fault(failure.tried) or "the log density, or a derivative of it, is NaN or infinite"
            where = "at the start" if len(failure.tried) == 1 else "at any of the starts that were tried"
            message = (
                f"there is no finite log density {where}. {fault}. "
                "Correct the data or the model, or give a valid `start`."
            )
            labels = self.coordinates.labels_of(np.flatnonzero(self.box.free))
            raise FitError([Problem("no_finite_start", tuple(labels), message)]) from None

    def solve(self, search: bool | None = None) -> tuple[Setup, Maximum]:
        """The maximum, and the setup that it belongs to."""
        maximum = self.maximize(search)
        if isinstance(self.objective, StagedObjective) or not isinstance(self.density, ModelDensity):
            return self, maximum
        integrate, labels = self.choices.integrate, self.coordinates.labels_of
        objective, maximum = confirmed(self.objective, self.box, maximum, integrate, labels)
        choices = replace(self.choices, integrate=objective.method if objective.method == "quadrature" else integrate)
        return replace(self, objective=objective, choices=choices), maximum

    def exposing(self, elements: list[int], at: Array) -> Setup:
        """A setup that starts from the coordinates `at`, in which these flat model values are coordinates too."""
        if (self.coordinates.own[elements] >= 0).all():
            return replace(self, start=at)
        assert isinstance(self.density, ModelDensity)
        choices = replace(self.choices, start=self.coordinates.to_model(at[None])[0])
        density = self.density.exposing(self.coordinates.all_but_largest(elements, choices.start))
        if (density.coordinates.own[elements] < 0).any():
            raise InputError(
                f"{listed([self.coordinates.labels[at] for at in elements])} cannot be varied alone within its set"
            )
        return replace(placed(density, choices), module=self.module, codings=self.codings)


def _bounds(coordinates: Coordinates, bounds: Values) -> tuple[Array, Array]:
    if bounds is not None and not isinstance(bounds, Mapping):
        raise InputError("`bounds` must be a dict from parameter names to pairs (low, high)")
    for name, pair in (bounds or {}).items():
        if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
            raise InputError(f"`{name}` in `bounds` must be a pair (low, high), with None for no bound")
    low, high = (
        {name: end if pair[side] is None else pair[side] for name, pair in (bounds or {}).items()}
        for side, end in enumerate((-np.inf, np.inf))
    )
    return coordinates.spread(low, "`bounds`"), coordinates.spread(high, "`bounds`")


def _from_file(module: Module, density: ModelDensity) -> list[Array]:
    """The starts, fixed flags and bounds of an imported likelihood."""
    columns = np.full((4, len(density.coordinates.labels)), np.nan)
    given = settings(module).parameters if isinstance(density.target.subject, Likelihood) else {}
    for block, parameter in zip(density.coordinates.space.blocks, density.coordinates.parameters, strict=True):
        if (entry := given.get(block.name)) is not None:
            for column, values in zip(columns, (entry.init, entry.fixed, entry.lo, entry.hi), strict=True):
                column[parameter.elements] = np.nan if values is None else np.ravel(values)
    return list(columns)


def choices_of(density: Density, module: Module | None, start: Values, fixed: Values, bounds: Values) -> Choices:
    coordinates = density.coordinates
    own = [coordinates.spread(start, "`start`"), coordinates.spread(fixed, "`fixed`"), *_bounds(coordinates, bounds)]
    if module is not None and isinstance(density, ModelDensity) and settings(module).parameters:
        init, is_fixed, low, high = kept_with(density, "file", lambda: _from_file(module, density))
        # A value that the user fixes need not keep the file's bounds, which are only a range to search.
        low, high = (np.where(np.isnan(own[1]), end, np.nan) for end in (low, high))
        init = np.fmin(np.fmax(init, own[2]), own[3]) + 0 * init
        defaults = [init, np.where(is_fixed == 1, init, np.nan), low, high]
        own = [np.where(np.isnan(mine), default, mine) for mine, default in zip(own, defaults, strict=True)]
    return Choices(own[0], own[1], own[2], own[3])


def box_and_start(coordinates: Coordinates, choices: Choices) -> tuple[Box, Array, Array]:
    """The box, the start, and which coordinates of it were chosen."""
    own, direct = coordinates.own, coordinates.own >= 0

    def gathered(flat: Array) -> Array:
        result = np.full(coordinates.box.low.size, np.nan)
        known = direct & ~np.isnan(flat)
        result[own[known]] = flat[known]
        return result

    low, high, declared = gathered(choices.low), gathered(choices.high), coordinates.box
    box = Box(
        np.fmax(declared.low, low),
        np.fmin(declared.high, high),
        declared.open_low & ~(low > declared.low),
        declared.open_high & ~(high < declared.high),
        np.isnan(gathered(choices.fixed)),
    )
    if (empty := ~(box.low < box.high) & box.free).any():
        raise InputError(
            f"`bounds` leave no room for {listed(coordinates.labels_of(np.flatnonzero(empty)))}; "
            "to hold a value use `fixed`"
        )
    wanted = np.where(np.isnan(choices.fixed), choices.start, choices.fixed)
    start = gathered(wanted)
    given = ~np.isnan(start)
    start = np.where(given, start, centre(box))
    if (indirect := ~direct & ~np.isnan(wanted)).any():
        converted = coordinates.from_model(np.where(np.isnan(wanted), coordinates.to_model(start[None])[0], wanted))
        for parameter in coordinates.parameters:
            if indirect[parameter.elements].any() and not direct[parameter.elements].any():
                start[parameter.coordinates], given[parameter.coordinates] = converted[parameter.coordinates], True
    outside = coordinates.labels_of(np.flatnonzero(~(box.contains(start) & np.isfinite(start))))
    if not outside and indirect.any():
        off = indirect & ~np.isclose(coordinates.to_model(start[None])[0], wanted, rtol=1e-4, atol=1e-6)
        outside = [coordinates.labels[at] for at in np.flatnonzero(off)]
    if outside:
        raise InputError(f"the start or fixed value of {listed(outside)} is outside its set or its bounds")
    return box, start, given


def with_held_exposed(density: Density, choices: Choices) -> Density:
    """The density in coordinates that include every model value that is fixed or bounded."""
    held = ~np.isnan([choices.fixed, choices.low, choices.high]).all(axis=0)
    if isinstance(density, ModelDensity) and (held & (density.coordinates.own < 0)).any():
        density = density.exposing(np.flatnonzero(held))
        if (tied := ~np.isnan([choices.low, choices.high]).all(axis=0) & (density.coordinates.own < 0)).any():
            raise InputError(
                f"{listed([density.coordinates.labels[at] for at in np.flatnonzero(tied)])} "
                "follows from the other elements, so it takes no bounds"
            )
    return density


def placed(density: Density, choices: Choices) -> Setup:
    density = with_held_exposed(density, choices)
    objective, (box, start, given) = density.objective.fresh(), box_and_start(density.coordinates, choices)
    if density.has_latents or choices.reml:
        objective = chosen(objective, box, choices.integrate, choices.reml)
    return Setup(density, objective, choices, box, start, given)


def _function_density(function: Callable[..., Any], start: Values, fixed: Values, backend: Backend) -> Density:
    if not isinstance(start, Mapping) or not start:
        raise InputError("a function needs `start`, a dict that gives each parameter its shape and first value")
    whole = {name: value for name, value in (fixed if isinstance(fixed, Mapping) else {}).items() if "[" not in name}
    shapes = {name: np.shape(value) for name, value in {**start, **whole, **start}.items()}
    return FunctionDensity(function, shapes, backend)


def prepare(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    integrate: str = "auto",
    reml: bool = False,
    backend: Backend = None,
) -> Setup:
    if backend not in (None, "numpy", "jax"):
        raise InputError(f'`backend` must be "numpy" or "jax", not {backend!r}')
    if integrate not in ("auto", "laplace", "quadrature"):
        raise InputError(f'`integrate` must be "auto", "laplace" or "quadrature", not {integrate!r}')
    if not isinstance(model, Module | str | os.PathLike):
        if not callable(model):
            raise InputError(
                f"the model must be a flatppl.Module, the path of one, or a JAX function, not {type(model).__name__}"
            )
        if data is not None or target is not None:
            raise InputError("a function takes no `target` or `data`; let it close over its data")
        density = _function_density(model, start, fixed, backend)
        return placed(density, replace(choices_of(density, None, start, fixed, bounds), reml=reml))
    module = lean(read_model(model), target)
    module, codings = bind(module, data, target or kept_with(module, "target", lambda: default_target(module)))
    density = density_of(module, target, backend)
    choices = replace(choices_of(density, module, start, fixed, bounds), integrate=integrate, reml=reml)
    return replace(placed(density, choices), module=module, codings=codings)
