"""`laplace`: the Gaussian at the mode, and a check of it by importance sampling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flatfit.arguments import Model, Values, prepare
from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.hidden import free_density
from flatfit.bayesian.importance import BUDGET, Integrand, importance_sample
from flatfit.bayesian.mixture import Mixture
from flatfit.bayesian.modes import Landscape, Mode, landscape_of, root_of
from flatfit.bayesian.weights import WORST_K, Weights, generator, moments
from flatfit.objective.base import Array
from flatfit.objective.coordinates import ModelCoordinates
from flatfit.problems import FitError, InputError, Problem, listed, require_choice, warn_of, whole_number
from flatfit.provenance import recorded
from flatfit.results import Result, Table
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.wording import problems_of
from flatppl import program as P
from flatppl.executors.numpy_executor import Backend
from flatppl.target import flat_labels
lazy from flatfit.bayesian.curves import laplace_curves, shown
lazy from flatfit.display.bayesian_plots import approximations
lazy from flatfit.display.figures import Destination

#: A Gaussian is poor if a mean is off by more standard deviations, or a standard deviation by a greater factor.
_WORST_SHIFT, _WORST_RATIO = 0.5, 1.5
_FEWEST_CHECKED, _MOST_CHECKED, _MOST_ADAPTED_SIZE = 2000, 40_000, 100


@dataclass(frozen=True)
class Gaussian:
    """Over the coordinates that vary: the free ones, or else those of the solver's box."""

    density: FreeDensity
    mode: Mode
    is_free: bool

    def draws(self, count: int, rng: np.random.Generator) -> Array:
        return np.asarray(self.mode.centre + rng.standard_normal((count, self.density.size)) @ self.mode.root.T)

    def log_density(self, points: Array) -> Array:
        return np.asarray(self.mode.height - self.mode.log_mass - np.square(self.mode.whitened(points)).sum(axis=1) / 2)

    def exact(self, points: Array) -> Array:
        return self.density.values(points) if self.is_free else self.density.box_values(points)

    def to_box(self, points: Array) -> Array:
        return self.density.to_box(points) if self.is_free else self.density.filled(points)

    def marginal(self, index: int, x: Array) -> Array:
        """The density of one box coordinate."""
        ends, sd = self.density.ends[index], np.linalg.norm(self.mode.root[index])
        with np.errstate(all="ignore"):
            u = ends.free(x[:, None]) if self.is_free else x[:, None]
            logs = -np.square((u - self.mode.centre[index]) / sd) / 2 - (ends.log_slopes(u) if self.is_free else 0)
            return np.asarray(np.nan_to_num(np.exp(logs[:, 0])) / (sd * math.sqrt(2 * math.pi)))


@dataclass(frozen=True)
class _Check:
    pareto_k: float = math.nan
    correction: float = math.nan
    shift: float = math.nan
    ratio: float = math.nan
    problems: tuple[Problem, ...] = ()


def _checked(gaussian: Gaussian, landscape: Landscape, rng: np.random.Generator) -> _Check:
    """Its own weights cannot show what it fails to cover, so the true moments come from an adapted proposal."""
    density, mode = gaussian.density, gaussian.mode
    count = int(np.clip(BUDGET / 40 / (density.work + density.size**2), _FEWEST_CHECKED, _MOST_CHECKED))
    points = gaussian.draws(count, rng)
    weights = own = Weights(gaussian.exact(points) - gaussian.log_density(points))
    is_known = own.is_reliable and own.effective_size > 100
    if density.size <= _MOST_ADAPTED_SIZE:
        sample = importance_sample(Integrand.of(density), Mixture.at(landscape.modes), count / 4, rng, BUDGET / 8)
        if sample.is_reliable or sample.weights.effective_size > own.effective_size:
            points = sample.points if gaussian.is_free else density.ends.inside(sample.points)
            weights, is_known = sample.weights, sample.is_reliable
    with np.errstate(all="ignore"):
        mean, sd = moments(points, weights.smoothed)
        shifts, ratios = np.abs(mode.centre - mean) / sd, np.linalg.norm(mode.root, axis=1) / sd
        ratio = float(ratios[np.abs(np.log(ratios)).argmax()])
        is_off = ~((shifts <= _WORST_SHIFT) & (np.abs(np.log(ratios)) <= math.log(_WORST_RATIO)))
    check = _Check(own.pareto_k, weights.log_mean - mode.log_mass, float(shifts.max()), ratio)
    if is_known and own.is_reliable and not is_off.any():
        return check
    labels = density.labels(is_off if is_known and is_off.any() else slice(None))
    findings = [f"the Pareto k of its weights is {own.pareto_k:.2f} (over {WORST_K})"] * (not own.is_reliable)
    if is_known:
        findings += [f"a mean is off by {check.shift:.2g} standard deviations"] * (check.shift > _WORST_SHIFT)
        findings += [f"a width is {ratio:.2g} times the true one"] * (max(ratio, 1 / ratio) > _WORST_RATIO)
    else:
        findings.append("importance sampling cannot correct it")
    message = f"the Gaussian is a poor approximation for {listed(labels)}: {', and '.join(findings)}. Use `posterior`."
    problems = (Problem("poor_approximation", labels, message),)
    return replace(check, problems=problems) if is_known else _Check(own.pareto_k, problems=problems)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Laplace(Result):
    target: str
    #: "free" or "model": those in which the density is expanded, and `errors` and `covariance` are given.
    coordinates: str
    #: Always in model coordinates.
    mode: Mapping[str, Any]
    errors: Mapping[str, Any]
    #: A label for each row of `covariance`.
    names: tuple[str, ...]
    covariance: Array
    #: That of the Gaussian, so of this mode alone.
    log_evidence: float
    pareto_k: float
    #: What importance sampling adds to `log_evidence`. It and the next two are NaN where that is unreliable.
    correction: float
    #: The largest error of a mean, in true standard deviations, and the worst ratio of a width to the true one.
    mean_shift: float
    width_ratio: float
    _gaussian: Gaussian | None
    _landscape: Landscape

    def _require_gaussian(self) -> Gaussian:
        if self._gaussian is None:
            raise FitError(self.problems)
        return self._gaussian

    def sample(self, n: int, seed: int = 0) -> dict[str, Array]:
        """Draws in model coordinates. With `coordinates="model"` they may leave the parameters' sets."""
        gaussian = self._require_gaussian()
        count = whole_number(n, "n", 1, 2**28 // gaussian.density.size)
        coordinates = gaussian.density.coordinates
        return coordinates.named(coordinates.to_model(gaussian.to_box(gaussian.draws(count, generator(seed)))))

    def logdensity(self, values: Mapping[str, Any]) -> Any:
        """That of `sample`'s draws, at model values for every parameter that varies. They may have leading axes."""
        gaussian = self._require_gaussian()
        density, coordinates = gaussian.density, gaussian.density.coordinates
        flat, lanes = _flat_values(density, values)
        x = flat if coordinates.is_identity else np.array([coordinates.from_model(row) for row in flat])
        points = density.from_box(x) if gaussian.is_free else x[:, density.varied]
        with np.errstate(all="ignore"):
            logs = gaussian.log_density(points) - density.log_volume(x)
            logs = logs - (density.ends.log_slopes(points).sum(axis=1) if gaussian.is_free else 0)
        return np.where(np.isnan(logs), -np.inf, logs).reshape(lanes)[()]

    def table(self) -> Table:
        labels = [label for name, value in self.mode.items() for label in flat_labels(name, np.shape(value))]
        mode = np.concatenate([np.ravel(value) for value in self.mode.values()])
        errors = dict(zip(self.names, np.sqrt(self.covariance.diagonal()), strict=True))
        error = "error" if self.coordinates == "model" else "error (free)"
        columns = {"parameter": labels, "mode": mode, error: [errors.get(label, np.nan) for label in labels]}
        notes = [
            f"log evidence {self.log_evidence:.4f}, correction {self.correction:+.3f}; Pareto k {self.pareto_k:.2f}; "
            f"worst mean shift {self.mean_shift:.2f} sd, width ratio {self.width_ratio:.2f}"
        ]
        title = f"Laplace approximation of {self.target} in {self.coordinates} coordinates: "
        rounded = {error: error} | ({"mode": error} if self.coordinates == "model" else {})
        return Table(title + ("ok" if self.ok else "NOT OK"), columns, rounded, notes)

    def plot(
        self,
        ax: Any = None,
        *,
        names: Sequence[str] | str | None = None,
        width: float | None = None,
        path: Destination = None,
    ) -> Any:
        """Its marginals over the exact ones, by default for the first parameters that vary."""
        gaussian = self._require_gaussian()
        return approximations(
            laplace_curves(gaussian, self._landscape, shown(gaussian.density, names, ax)), ax, width, path
        )


def _flat_values(density: FreeDensity, values: Mapping[str, Any]) -> tuple[Array, tuple[int, ...]]:
    """A row of flat model values for each point, and the shape of the points."""
    coordinates, varying = density.coordinates, set(density.labels())
    known = coordinates.named(coordinates.to_model(density.setup.start[None])[0])
    for name in values:
        coordinates.elements(name, "the point")
    parts = []
    for parameter in coordinates.parameters:
        if parameter.name not in values and varying.intersection(coordinates.labels[at] for at in parameter.elements):
            raise InputError(f"the point has no value for `{parameter.name}`")
        array = np.asarray(values.get(parameter.name, known[parameter.name]))
        array = np.stack([array.real, array.imag], -1) if parameter.is_complex else array.astype(float)
        lanes = array.ndim - len(parameter.shape)
        if array.shape[max(0, lanes) :] != parameter.shape:
            raise InputError(f"the last axes of `{parameter.name}` must have the shape {parameter.shape}")
        parts.append(array.reshape(*array.shape[:lanes], -1))
    shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    flat = np.concatenate([np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts], -1)
    return flat.reshape(-1, flat.shape[-1]), shape


def _in_free_coordinates(density: FreeDensity, maximum: Maximum) -> tuple[Array, dict[str, tuple[int, ...]]]:
    """The covariance in the free coordinates that `flatppl` defines, and each parameter's shape in those."""
    coordinates, slopes = density.coordinates, np.ones(maximum.x.size)
    with np.errstate(all="ignore"):
        slopes[density.varied] = density.ends.signs() * np.exp(density.ends.log_slopes(density.from_box(maximum.x)))
    shapes = [parameter.shape for parameter in coordinates.parameters]
    if isinstance(coordinates, ModelCoordinates):
        shapes = [block.chart.shape for block in coordinates.space.blocks]
        for block, parameter in zip(coordinates.space.blocks, coordinates.parameters, strict=True):
            if block.chart.to_box(P.variable("free", block.chart.shape))[0].op is P.tanh:
                slopes[parameter.coordinates] *= 2  # `tanh` is the logistic map, run twice as fast
    with np.errstate(all="ignore"):
        covariance = maximum.covariance / np.outer(slopes, slopes)
    return covariance, {p.name: shape for p, shape in zip(coordinates.parameters, shapes, strict=True)}


def _gaussian_at(density: FreeDensity, maximum: Maximum, landscape: Landscape, is_free: bool) -> Gaussian | None:
    covariance = maximum.covariance[np.ix_(density.varied, density.varied)]
    if not (maximum.is_regular and np.isfinite(covariance).all() and (landscape.has_mode or not is_free)):
        return None
    if is_free:
        return Gaussian(density, landscape.modes[0], is_free)
    height = maximum.value + np.sum(density.log_volume(maximum.x[None]))
    return Gaussian(density, Mode(maximum.x[density.varied], root_of(covariance), float(height)), is_free)


@recorded
def laplace(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    coordinates: str = "free",
    seed: int = 0,
    search: bool | None = None,
    integrate: str = "auto",
    backend: Backend = None,
) -> Laplace:
    """The Gaussian at the highest mode: in "free" coordinates with their Jacobian, or in the "model" ones without."""
    require_choice("coordinates", coordinates, ("free", "model"))
    rng, is_free = generator(seed), coordinates == "free"
    setup = prepare(
        model, target, data=data, start=start, fixed=fixed, bounds=bounds, integrate=integrate, backend=backend
    )
    density, named = free_density(setup, search), setup.coordinates.named
    setup, landscape = density.setup, landscape_of(density, search)
    maximum = landscape.maximum if is_free and landscape.maximum else setup.maximize(search)
    if is_free:
        covariance, shapes = _in_free_coordinates(density, maximum)
        sds, places = np.sqrt(covariance.diagonal()), [p.coordinates for p in setup.coordinates.parameters]
        errors = {name: sds[at].reshape(shape)[()] for (name, shape), at in zip(shapes.items(), places, strict=True)}
        names = tuple(label for name, shape in shapes.items() for label in flat_labels(name, shape))
    else:
        covariance = setup.coordinates.model_covariance(maximum.x[None], maximum.covariance[None])[0]
        errors, names = named(np.sqrt(covariance.diagonal())), setup.coordinates.labels
    gaussian, check = _gaussian_at(density, maximum, landscape, is_free), _Check()
    if landscape.improper is not None:
        check = _Check(problems=(landscape.improper,))
    elif gaussian is not None:
        check = _checked(gaussian, landscape, rng)
    elif "no_curvature" not in maximum.causes:
        message = "no Gaussian fits the density at its highest point. Use `posterior`."
        check = _Check(problems=(Problem("poor_approximation", density.labels(), message),))
    result = Laplace(
        target=setup.density.name,
        coordinates=coordinates,
        mode=named(setup.coordinates.reported(maximum.x, maximum.limit)),
        errors=errors,
        names=names,
        covariance=covariance,
        log_evidence=math.nan if gaussian is None or landscape.improper else gaussian.mode.log_mass,
        pareto_k=check.pareto_k,
        correction=check.correction,
        mean_shift=check.shift,
        width_ratio=check.ratio,
        problems=(*problems_of(maximum, setup.coordinates), *density.problems, *check.problems),
        _gaussian=gaussian,
        _landscape=landscape,
    )
    warn_of(result.problems)
    return result
