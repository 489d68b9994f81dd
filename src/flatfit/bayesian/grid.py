"""`grid`: the posterior of a few parameters, tabulated in model coordinates."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flatfit.arguments import Model, Setup, Values, placed, prepare
from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.hidden import free_density
from flatfit.bayesian.lattice import MOST_AXES, Axis, Lattice, Stretch, resolved
from flatfit.bayesian.modes import Landscape, landscape_of
from flatfit.bayesian.weights import generator, moments
from flatfit.objective.base import Array
from flatfit.objective.density import ModelDensity
from flatfit.problems import FitError, InputError, Problem, listed, warn_of, whole_number
from flatfit.provenance import recorded
from flatfit.results import Result, Table
from flatppl.executors.numpy_executor import Backend
lazy from flatfit.bayesian.curves import lattice_curve, shown, update_curves
lazy from flatfit.display.bayesian_plots import Curve, approximations, update
lazy from flatfit.display.figures import Destination

MOST_POINTS = 10**8
#: The grid is poor if its evidence is off by more.
_WORST_ERROR = 0.05
#: Even axes leave out this share of the mass at each end. They give way to stretched ones if that puts the ends more
#: than so many interquartile ranges apart.
_TAIL, _WIDEST_EVEN = 1e-8, 30.0

Points = int | Mapping[str, Any] | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Marginal(Result):
    """The density of one parameter. `weights @ density` is 1."""

    name: str
    points: Array
    weights: Array
    density: Array
    mean: float
    sd: float

    def quantile(self, level: Any) -> Any:
        if not np.all((np.asarray(level) >= 0) & (np.asarray(level) <= 1)):
            raise InputError(f"the level of a quantile must be from 0 to 1, not {level}")
        return Axis(self.points, self.weights).quantiles(self.weights * self.density, level)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.density, dtype, copy=copy)

    def table(self) -> Table:
        title = f"Marginal density of {self.name}: mean {self.mean:.6g}, sd {self.sd:.6g}"
        return Table(title, {"point": self.points, "density": self.density})

    def plot(self, ax: Any = None, *, width: float | None = None, path: Destination = None) -> Any:
        return approximations({self.name: [Curve("grid", self.points, self.density)]}, ax, width, path)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Grid(Result):
    target: str
    #: By flat label: the points of each axis, which need not be even, and the length that each stands for.
    axes: Mapping[str, Array]
    weights: Mapping[str, Array]
    #: With an axis for each of `axes`. Its sum, with their weights, is 1.
    density: Array
    log_evidence: float
    #: A bound on the error of `log_evidence`.
    error: float
    _density: FreeDensity
    _lattice: Lattice
    #: For a grid of the user's, one that resolves the density.
    _exact: Lattice | None

    def _index(self, name: str) -> int:
        coordinates = self._density.coordinates
        label = coordinates.labels[coordinates.element(name, "the marginal")]
        if label not in self.axes:
            raise InputError(f"`{name}` is no axis of the grid; those are {listed(list(self.axes))}")
        return list(self.axes).index(label)

    @recorded
    def marginal(self, name: str) -> Marginal:
        index = self._index(name)
        (points, weights), masses = self._lattice.axes[index], self._lattice.marginal(index)
        mean, sd = map(float, moments(points, masses))
        return Marginal(
            name=name,
            points=points,
            weights=weights,
            density=masses / weights,
            mean=mean,
            sd=sd,
            problems=self.problems,
        )

    def sample(self, n: int, seed: int = 0) -> dict[str, Array]:
        density, count = self._density, whole_number(n, "n", 1, 2**26)
        x = density.filled(self._lattice.draws(density, count, generator(seed)))
        return density.coordinates.named(density.coordinates.to_model(x))

    def table(self) -> Table:
        marginals = [self.marginal(label) for label in self.axes]
        numbers = {"mean": [m.mean for m in marginals], "sd": [m.sd for m in marginals]}
        numbers |= {f"{level:.0%}": [m.quantile(level) for m in marginals] for level in (0.05, 0.5, 0.95)}
        shape = " x ".join(map(str, self.density.shape))
        title = f"Posterior of {self.target} on {shape} points: {'ok' if self.ok else 'NOT OK'}"
        notes = [f"log evidence {self.log_evidence:.8g}, error {self.error:.2g}"]
        return Table(title, {"parameter": list(self.axes), **numbers}, dict.fromkeys(numbers, "sd"), notes)

    def plot(
        self,
        ax: Any = None,
        *,
        names: Sequence[str] | str | None = None,
        width: float | None = None,
        path: Destination = None,
    ) -> Any:
        """Its marginals. Those of a grid with given `points` are drawn over the exact ones."""
        panels = {}
        for label in shown(self._density, names, ax, list(self.axes)):
            index, exact = self._index(label), self._exact
            panels[label] = [lattice_curve("exact", exact, index)] if exact else []
            panels[label].append(lattice_curve("grid", self._lattice, index))
        return approximations(panels, ax, width, path)

    def plot_update(
        self, ax: Any = None, *, name: str | None = None, width: float | None = None, path: Destination = None
    ) -> Any:
        """Prior, likelihood and posterior along one axis. Any other parameters are held at the highest point."""
        name = next(iter(self.axes)) if name is None else name
        curves = update_curves(self._density, self._exact or self._lattice, self._index(name))
        return update(name, curves, len(self.axes) > 1, ax, width, path)


def _in_model_coordinates(setup: Setup) -> tuple[Setup, list[str]]:
    """A setup whose coordinates are all model values, and the label of each that varies."""
    if isinstance(setup.density, ModelDensity) and not setup.coordinates.is_identity:
        density = setup.density.exposing(np.flatnonzero(setup.coordinates.own < 0))
        start = setup.coordinates.to_model(setup.start[None])[0]
        choices = replace(setup.choices, start=start)
        setup = replace(placed(density, choices), module=setup.module, codings=setup.codings)
    own, labels = list(setup.coordinates.own), setup.coordinates.labels
    return setup, [labels[own.index(at)] for at in np.flatnonzero(setup.box.free)]


def _requested(points: Points, density: FreeDensity, labels: list[str]) -> list[Array | int | None]:
    """For each axis: its points, their number, or nothing."""
    if not isinstance(points, Mapping):
        if points is not None and np.ndim(points) and len(labels) > 1:
            raise InputError("with several parameters, `points` is a count or a dict of counts or values by name")
        points = dict.fromkeys(labels, points)
    found: dict[str, Array | int | None] = dict.fromkeys(labels)
    for name, given in points.items():
        named = [density.coordinates.labels[at] for at in density.coordinates.elements(name, "`points`").flat]
        if not (named := [label for label in named if label in found]):
            raise InputError(f"`points` names `{name}`, which is no axis of the grid; those are {listed(labels)}")
        if given is not None and np.ndim(given):
            given = np.asarray(given)
            is_valid = given.ndim == 1 and given.size > 1 and given.dtype.kind in "iuf" and np.isfinite(given).all()
            if not is_valid or not (np.diff(given) > 0).all():
                raise InputError(f"the points of `{name}` must be two or more finite numbers, in rising order")
            given = given.astype(float)
        elif given is not None:
            given = whole_number(given, "points", 3, MOST_POINTS)
        found |= dict.fromkeys(named, given)
    return list(found.values())


def _axis(request: Array | int | None, exact: Lattice, stretch: Stretch, index: int) -> Axis:
    if request is None:
        return exact.axes[index]
    if not isinstance(request, int):
        return Axis.through(request)
    first, lower, upper, last = exact.axes[index].quantiles(exact.marginal(index), [_TAIL, 0.25, 0.75, 1 - _TAIL])
    if last - first > _WIDEST_EVEN * (upper - lower):
        return stretch.axis(index, request)
    return Axis.through(np.linspace(first, last, request))


def _lattices(
    density: FreeDensity, landscape: Landscape, requests: list[Array | int | None]
) -> tuple[Lattice, Lattice | None, float]:
    """The lattice, one that resolves the density if that is another, and the error of the first's log total."""
    if landscape.improper is not None:
        if not all(isinstance(request, np.ndarray) for request in requests):
            raise FitError([landscape.improper])
        return Lattice.of(density, [Axis.through(np.asarray(request)) for request in requests]), None, math.inf
    is_chosen = any(request is not None for request in requests)
    exact, stretch, error = resolved(density, landscape.modes, is_rough=is_chosen)
    if not is_chosen:
        return exact, None, error
    axes = [_axis(request, exact, stretch, index) for index, request in enumerate(requests)]
    if (count := math.prod(axis.points.size for axis in axes)) > MOST_POINTS:
        raise InputError(f"a grid of {count:,} points is past the limit of {MOST_POINTS:,}")
    lattice = Lattice.of(density, axes)
    apart = abs(lattice.log_total - exact.log_total)
    # A finer grid than ours, over our range, is the better judge of its own error.
    is_finer = (
        count > exact.masses.size
        and apart <= error
        and not any(isinstance(request, np.ndarray) for request in requests)
    )
    own = float(lattice.roughness.max()) + 4 * _TAIL * len(axes) if is_finer else math.inf
    return lattice, exact, min(apart + error, own)


@recorded
def grid(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    points: Points = None,
    search: bool | None = None,
    integrate: str = "auto",
    backend: Backend = None,
) -> Grid:
    """The target's density, normalised, for up to four parameters that are not fixed.

    By default the range and the resolution follow from the density. `points` is the number on each axis, or a dict
    that gives some parameters a number or the points themselves.
    """
    setup = prepare(
        model, target, data=data, start=start, fixed=fixed, bounds=bounds, integrate=integrate, backend=backend
    )
    if (size := int(setup.box.free.sum())) > MOST_AXES:
        raise InputError(f"a grid takes at most {MOST_AXES} parameters, not {size}; fix some, or use `posterior`")
    setup, labels = _in_model_coordinates(setup)
    density = free_density(setup, search)
    requests, landscape = _requested(points, density, labels), landscape_of(density, search, is_rough=True)
    lattice, exact, error = _lattices(density, landscape, requests)
    if lattice.log_total == -math.inf:
        raise FitError([Problem("no_finite_start", tuple(labels), "the density is 0 at all of the given `points`.")])
    problems = (landscape.improper,) if landscape.improper else landscape.problems
    if not problems and not error <= _WORST_ERROR:
        message = (
            f"the grid is too coarse or too narrow for the density: its log evidence may be off by {error:.2g}. "
            "Give it more points or a wider range, or use `posterior`."
        )
        problems = (Problem("poor_approximation", tuple(labels), message),)
    values = lattice.masses.copy()
    for index, axis in enumerate(lattice.axes):
        values /= axis.weights.reshape(-1, *[1] * (size - index - 1))
    result = Grid(
        target=setup.density.name,
        axes={label: axis.points for label, axis in zip(labels, lattice.axes, strict=True)},
        weights={label: axis.weights for label, axis in zip(labels, lattice.axes, strict=True)},
        density=values,
        log_evidence=math.nan if landscape.improper else lattice.log_total,
        error=error + landscape.error,
        problems=problems,
        _density=density,
        _lattice=lattice,
        _exact=exact,
    )
    warn_of(result.problems)
    return result
