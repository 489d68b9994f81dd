"""Where a posterior's mass is: its modes in free coordinates, each with a Gaussian, and whether its tails end."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from flatfit.arguments import Setup
from flatfit.bayesian.differences import by_differences
from flatfit.bayesian.free import Ends, FreeDensity
from flatfit.bayesian.leads import NEGLIGIBLE, bumps, relabelled
from flatfit.objective.base import Array
from flatfit.objective.structure import DENSE
from flatfit.problems import FitError, Problem, listed
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.errors import inverse
from flatfit.solver.newton import Solution, climb
from flatfit.solver.search import distinct

#: It is a problem if a larger share of the mass is out of reach.
_WORST_LOSS = 1e-2
#: A chain often crosses a valley that is no deeper, in the logarithm.
_SHALLOW = 4.0
_DISTANCES, _LOG_DISTANCES = 2.0 ** np.arange(-40, 41), 2.0 ** np.arange(-14, 3)


@dataclass(frozen=True)
class Mode:
    """A Gaussian in free coordinates, with covariance `root @ root.T`."""

    centre: Array
    root: Array
    height: float

    @property
    def log_mass(self) -> float:
        return self.height + self.centre.size * math.log(2 * math.pi) / 2 + float(np.linalg.slogdet(self.root)[1])

    def whitened(self, u: Array) -> Array:
        return np.asarray((u - self.centre) @ np.linalg.inv(self.root).T)


@dataclass(frozen=True)
class Landscape:
    #: The first is the solver's maximum. Where there is no mode, it is only a place to start from.
    modes: list[Mode]
    has_mode: bool
    #: The solver's verdict, if the mode was searched for.
    maximum: Maximum | None = None
    #: Why there is no evidence and no posterior, if so.
    improper: Problem | None = None
    #: What any log evidence lacks: by the mass that 64-bit numbers do not reach, and by the density's own error.
    error: float = 0.0
    #: What is wrong with any result, whatever its method.
    problems: tuple[Problem, ...] = ()


def nearest_mode(modes: list[Mode], u: Array) -> Array:
    """For each point, the mode whose Gaussian is highest there."""
    return np.asarray(np.argmax([m.height - np.square(m.whitened(u)).sum(axis=1) / 2 for m in modes], axis=0))


def separate(density: FreeDensity, modes: list[Mode]) -> list[Mode]:
    """Without those that a chain reaches from an earlier one, since no deep valley lies on the line between them."""
    kept, along = modes[:1], np.linspace(0, 1, 33)[:, None]
    for mode in modes[1:]:
        lines = (density.values(mode.centre + along * (other.centre - mode.centre)) for other in kept)
        if not any(line.min() > max(line[0], line[-1]) - _SHALLOW for line in lines):
            kept.append(mode)
    return kept


def root_of(covariance: Array) -> Array:
    """A lower factor. Directions that rounding has left without variance get a little."""
    scales = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(scales, scales)
    try:
        return np.asarray(scales[:, None] * np.linalg.cholesky(correlation))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(correlation)
        return root_of((vectors * np.maximum(values, 1e-13 * scales.size)) @ vectors.T) * scales[:, None]


def _mode_at(density: FreeDensity, x: Array, covariance: Array, height: float) -> Mode:
    centre = density.from_box(x)
    slopes = density.ends.signs() * np.exp(density.ends.log_slopes(centre))
    return Mode(centre, root_of(covariance[np.ix_(density.varied, density.varied)]) / slopes[:, None], height)


def probed(values: Callable[[Array], Array], centre: Array, ends: Ends) -> Mode:
    """Where no curvature gives a width: how far along each axis the log density takes to fall by 1."""
    height, widths = float(values(centre[None])[0]), np.ones(centre.size)
    for index, axis in enumerate(np.eye(centre.size)):
        distances = _LOG_DISTANCES if ends.bounded[index] else _DISTANCES
        is_level = (values(centre + np.outer([*-distances, *distances], axis)) > height - 1).reshape(2, -1).any(axis=0)
        widths[index] = distances[np.argmin(is_level)] / 2 if not is_level.all() else 1.0
    return Mode(centre, np.diag(widths), height)


def _other_modes(
    density: FreeDensity, setup: Setup, maximum: Maximum, first: Mode
) -> tuple[list[Mode], tuple[Problem, ...]]:
    found = maximum.end if maximum.others is None else Solution.joined(maximum.end, maximum.others)
    with np.errstate(all="ignore"):
        images, too_many = relabelled(setup, maximum.x, maximum.value)
        images += bumps(density, first.centre, np.linalg.norm(first.root, axis=1))
    if images:
        ends = climb(setup.objective, np.array(images), setup.box, tolerance=1e-3, most_steps=50)
        found = distinct(Solution.joined(found, ends[ends.converged]), setup.objective)
    message = (
        f"permuting the labels of {listed(too_many)} gives more modes than can be covered, so this result is for "
        "some of them only. Order one of the parameters with `ordered`."
    )
    problems = (Problem("multimodal", tuple(too_many), message),) if too_many else ()
    others = found[1:]
    if not len(others.x):
        return [], problems
    curvature = np.array([setup.objective.structure.dense(lane) for lane in others.curvature])
    among = np.broadcast_to(setup.box.free, others.x.shape)
    with np.errstate(all="ignore"):
        kept = DENSE.factor(curvature, among).ok
    rows = zip(others.x[kept], inverse(curvature[kept], among[kept]), others.value[kept], strict=True)
    return [_mode_at(density, *row) for row in rows], problems


def tails(values: Callable[[Array], Array], mode: Mode, reach: Array, ends: Ends) -> tuple[Array, Array]:
    """For each axis: whether the mass beyond `reach` is infinite, and else about what share of the whole it is.

    The rays start off the mode, so that each stands for a tube. A funnel's neck is high, but holds no such tube.
    """
    size = mode.centre.size
    origin = mode.centre + mode.root @ (np.cos(1.0 + np.arange(size)) / math.sqrt(4 * size))
    far = (reach - origin).reshape(2, size, 1)
    steps = far * np.where(ends.bounded[:, None], [0.9, 1.0], [1e-2, 1.0])
    points = origin + steps[..., None] * np.eye(size)[:, None]
    with np.errstate(all="ignore"):
        logs = values(points.reshape(-1, size)).reshape(2, size, 2) - mode.height
        # Towards an end the density of `u` falls exponentially, and on the whole line that of `log(u)` does.
        places = np.where(ends.bounded[:, None], np.abs(steps), np.log(np.abs(steps)))
        logs += np.where(ends.bounded[:, None], 0.0, places) - np.log(np.linalg.norm(mode.root, axis=1))[:, None]
        rates = -np.diff(logs)[..., 0] / np.diff(places)[..., 0]
        is_there = np.isfinite(logs).all(axis=2)
        shares = np.where(is_there & (rates > 1e-6), np.exp(logs[..., 1]) / rates, 0.0)
    return (is_there & (rates <= 1e-6)).any(axis=0), shares.sum(axis=0)


def improper(labels: tuple[str, ...], is_ridge: bool = False) -> Problem:
    where = "is level along a ridge in" if is_ridge else "does not fall off fast enough in the tails of"
    message = (
        f"the posterior is improper: its density {where} {listed(labels)}, so its integral is infinite. "
        "Give those parameters proper priors, or `bounds`."
    )
    return Problem("not_identified" if is_ridge else "unbounded", labels, message)


def _searched(density: FreeDensity, search: bool | None, is_rough: bool) -> tuple[Setup, Maximum]:
    if is_rough and (rough := by_differences(density.setup.objective, density.setup.box)) is not None:
        setup = density.with_jacobian(rough)
        with suppress(FitError):
            if (maximum := setup.maximize(search is not False)).is_regular:
                return setup, maximum
    setup = density.with_jacobian()
    if search is None and not setup.density.has_latents:  # with latents, the fit that gave the start has searched
        search = not setup.objective.has_one_maximum()
    return setup, setup.maximize(search)


def landscape_of(density: FreeDensity, search: bool | None, is_rough: bool = False) -> Landscape:
    """Unless `search` says otherwise, other modes are looked for wherever the form of the density allows any.

    If it `is_rough`, the modes are only needed to a hundredth of a standard deviation.
    """
    setup, maximum = _searched(density, search, is_rough)
    has_mode = not maximum.causes.keys() & {"pole", "asymptote", "unfinished", "on_end"}
    problems: tuple[Problem, ...] = ()
    if has_mode and maximum.is_regular:
        modes = [_mode_at(density, maximum.x, maximum.covariance, maximum.value)]
        if search or (search is None and not setup.objective.has_one_maximum()):
            others, problems = _other_modes(density, setup, maximum, modes[0])
            modes += others
        most = max(mode.log_mass for mode in modes)
        modes[1:] = [mode for mode in modes[1:] if mode.log_mass > most - NEGLIGIBLE]
    else:
        places = np.array([maximum.x] if has_mode else [setup.start, maximum.end.start[0], maximum.x])
        centres = density.from_box(places)
        modes = [probed(density.values, centres[np.isfinite(density.values(centres)).argmax()], density.ends)]
    found = Landscape(modes, has_mode, maximum, problems=problems)
    if "ridge" in maximum.causes:
        return replace(found, improper=improper(density.labels(maximum.causes["ridge"][density.varied]), True))
    return with_tails(density, found)


def with_tails(density: FreeDensity, landscape: Landscape) -> Landscape:
    first, ends = landscape.modes[0], density.ends
    far = 1e12 * np.linalg.norm(first.root, axis=1) + 1e12
    reach = np.where(ends.bounded, ends.reach(digits=2), first.centre + np.outer([-1, 1], far))
    endless, shares = tails(density.values, first, reach, ends)
    problems = (*landscape.problems, *density.problems)
    if shares.sum() > _WORST_LOSS:
        labels = density.labels(shares >= shares.mean())
        message = (
            f"part of the posterior of {listed(labels)} lies nearer to the edge of its set, or further out, than "
            "64-bit numbers reach, and is left out. Use a lighter-tailed prior, or make its logarithm the parameter."
        )
        problems += (Problem("poor_approximation", labels, message),)
    verdict, error = improper(density.labels(endless)) if endless.any() else None, 2 * shares.sum() + density.error
    return replace(landscape, improper=verdict, error=float(error), problems=problems)
