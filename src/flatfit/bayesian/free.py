"""The density to integrate, in free coordinates: the log of the distance from one end, or the logit between two."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from flatfit.arguments import Setup
from flatfit.objective.base import Array, Box, Derivatives, Hint, Objective, Smoothing
from flatfit.objective.coordinates import Coordinates, ModelCoordinates
from flatfit.objective.density import kept_with
from flatfit.objective.staged import StagedObjective
from flatfit.problems import InputError, Problem
from flatppl import program as P
from flatppl.measures.base import Term

_POINTS_AT_ONCE, _ELEMENTS_AT_ONCE = 2**15, 2**21


class Ends:
    """The scalar maps from free coordinates `u` into the intervals from `low` to `high`, along the last axis."""

    def __init__(self, low: Array, high: Array) -> None:
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        self.low, self.high, self.bounded = low, high, has_low | has_high
        self._one, self._two = np.flatnonzero(has_low ^ has_high), np.flatnonzero(has_low & has_high)
        self._end, self._side = np.where(has_low, low, high)[self._one], np.where(has_low, 1.0, -1.0)[self._one]
        self._width = high[self._two] - low[self._two]

    def __getitem__(self, index: int) -> Ends:
        return Ends(self.low[index : index + 1], self.high[index : index + 1])

    def inside(self, u: Array) -> Array:
        x, one, two = np.array(u, float), self._one, self._two
        with np.errstate(over="ignore"):
            x[..., one] = self._end + self._side * np.exp(u[..., one])
            gap = self._width / (1 + np.exp(np.abs(u[..., two])))
        x[..., two] = np.where(u[..., two] < 0, self.low[two] + gap, self.high[two] - gap)
        return x

    def log_slopes(self, u: Array) -> Array:
        slopes, distance = np.zeros(u.shape), np.abs(u[..., self._two])
        slopes[..., self._one] = u[..., self._one]
        slopes[..., self._two] = np.log(self._width) - distance - 2 * np.log1p(np.exp(-distance))
        return slopes

    def signs(self) -> Array:
        """-1 where the map falls, as it does below a lone upper end."""
        return np.where(np.isfinite(self.high) & ~np.isfinite(self.low), -1.0, 1.0)

    def free(self, x: Array) -> Array:
        u, one, two = np.array(x, float), self._one, self._two
        with np.errstate(divide="ignore", invalid="ignore"):
            u[..., one] = np.log(self._side * (x[..., one] - self._end))
            u[..., two] = np.log(x[..., two] - self.low[two]) - np.log(self.high[two] - x[..., two])
        return u

    def reach(self, digits: float) -> Array:
        """The least and the greatest `u` whose distance from an end still has this many digits in a float."""
        least, most = np.where(self.bounded, -300.0, -1e150), np.where(self.bounded, 300.0, 1e150)
        with np.errstate(divide="ignore"):
            nearest = np.log(np.abs([self.low, self.high]) * 10 ** (digits - 16))
        two = self._two
        least[self._one] = np.maximum(-300, nearest[(self._side < 0).astype(int), self._one])
        least[two], most[two] = np.maximum(-300, nearest[:, two] - np.log(self._width)) * [[1], [-1]]
        return np.array([least, most])


class _Sum(Objective):
    """An objective plus a smooth and cheap one."""

    def __init__(self, main: Objective, extra: Objective, keeps_one_maximum: bool = False) -> None:
        self.main, self.extra, self.keeps_one_maximum = main, extra, keeps_one_maximum
        self.size, self.tolerance = main.size, main.tolerance

    @property
    def work(self) -> float:  # type: ignore[override]
        return self.main.work

    def _dense(self, curvature: Array) -> Array:
        is_dense = self.main.structure is self.structure
        return curvature if is_dense else np.array([self.main.structure.dense(lane) for lane in curvature])

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self.main.values(x, lanes) + self.extra.values(x)

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        (value, gradient, curvature), extra = self.main.derivatives(x, lanes), self.extra.derivatives(x)
        return Derivatives(value + extra.value, gradient + extra.gradient, self._dense(curvature) + extra.curvature)

    def information(self, x: Array, lanes: Array | None = None) -> Array | None:
        main = self.main.information(x, lanes)
        return None if main is None else self._dense(main) + self.extra.derivatives(x).curvature

    def has_one_maximum(self) -> bool:
        return self.keeps_one_maximum and self.main.has_one_maximum()

    def thinned(self) -> Objective | None:
        main = self.main.thinned()
        return None if main is None else _Sum(main, self.extra)

    def smoothed(self, x: Array, rounds: bool) -> Smoothing | None:
        main = self.main.smoothed(x, rounds)
        return None if main is None else _SmoothedSum(main, self.extra)

    def in_basis(self, origin: Array, basis: Array) -> Objective | None:
        main = self.main.in_basis(origin, basis)
        extra = main and self.extra.in_basis(origin, basis)
        return None if main is None or extra is None else _Sum(main, extra)

    def hints(self) -> list[Hint]:
        return self.main.hints()

    def fault(self, x: Array) -> str | None:
        return self.main.fault(x)


class _SmoothedSum(Smoothing):
    def __init__(self, main: Smoothing, extra: Objective) -> None:
        self.main, self.extra = main, extra

    def __call__(self, softness: float) -> Objective:
        return _Sum(self.main(softness), self.extra)


def volume_of(coordinates: Coordinates) -> tuple[P.Node, P.Node]:
    """The variable for the box coordinates, and the log Jacobian from them to the model's values."""
    if isinstance(coordinates, ModelCoordinates):
        return coordinates.theta, coordinates.log_volume
    return coordinates.theta, P.constant(0.0)


def _jacobian_objective(coordinates: Coordinates, box: Box) -> Objective:
    """The log Jacobian from free coordinates to the model's values, as a function of the box coordinates."""
    theta, total = volume_of(coordinates)
    for end, side in ((box.low, 1.0), (box.high, -1.0)):
        if (at := np.flatnonzero(box.free & np.isfinite(end))).size:
            total = total + P.total(P.log(side * (P.take(theta, at) - end[at])))
    widths = (box.high - box.low)[box.free]
    return StagedObjective(theta, [Term(total - np.log(widths[np.isfinite(widths)]).sum())], backend="numpy")


def value_work(objective: Objective) -> float:
    """An estimate of what one value in a large batch costs, in the units of `Objective.work`."""
    if isinstance(objective, StagedObjective):
        return 2 * objective.programs.values.batched.arithmetic + 100 * objective.size
    if hasattr(objective, "function"):  # its work is a call's, and a pass for each coordinate
        return 1e3 + max(0.0, objective.work - 1e5) / objective.size
    return objective.work / (objective.size + 1) / 4


class FreeDensity:
    """The log density of the free coordinates of all that is not fixed. Its integral is the evidence."""

    def __init__(self, setup: Setup, error: float = 0.0, problems: tuple[Problem, ...] = ()) -> None:
        """`error` and `problems` are those of the log density itself, where hidden draws are integrated out of it."""
        self.setup, self.coordinates, box = setup, setup.coordinates, setup.box
        self.error, self.problems = error, problems
        #: The box coordinates that it varies.
        self.varied = np.flatnonzero(box.free)
        if not self.varied.size:
            raise InputError("every parameter is fixed, so there is nothing to integrate over")
        self.size, self.ends = self.varied.size, Ends(box.low[self.varied], box.high[self.varied])

    @cached_property
    def work(self) -> float:
        return value_work(self.setup.objective)

    def labels(self, which: Any = slice(None)) -> tuple[str, ...]:
        return tuple(self.coordinates.labels_of(np.atleast_1d(self.varied[which])))

    def filled(self, inside: Array) -> Array:
        """Box coordinates, from those that vary."""
        if self.size == self.setup.start.size:
            return inside
        x = np.tile(self.setup.start, (len(inside), 1))
        x[:, self.varied] = inside
        return x

    def to_box(self, u: Array) -> Array:
        return self.filled(self.ends.inside(u))

    def from_box(self, x: Array) -> Array:
        return self.ends.free(x[..., self.varied])

    def to_model(self, u: Array) -> Array:
        return self.coordinates.to_model(self.to_box(u))

    def log_volume(self, x: Array) -> Array | float:
        theta, volume = volume_of(self.coordinates)
        if volume.value is not None:
            return float(volume.value)
        objective: Objective = kept_with(
            self.coordinates, "volume", lambda: StagedObjective(theta, [Term(volume)], backend="numpy")
        )
        return objective.values(x)

    def box_values(self, inside: Array) -> Array:
        """The log density of the box coordinates that vary. Where the model gives no number, there is no mass."""
        x = self.filled(inside)
        with np.errstate(all="ignore"):
            values = self.setup.objective.values(x) + self.log_volume(x)
        return np.where(np.isfinite(values) & self.setup.box.contains(x).all(axis=1), values, -np.inf)

    def values(self, u: Array) -> Array:
        step = max(1, min(_POINTS_AT_ONCE, _ELEMENTS_AT_ONCE // self.size))
        parts = [u[at : at + step] for at in range(0, len(u), step)]
        return np.concatenate(
            [self.box_values(self.ends.inside(part)) + self.ends.log_slopes(part).sum(axis=1) for part in parts]
        )

    def with_jacobian(self, objective: Objective | None = None) -> Setup:
        """A setup whose maximum is this density's mode. `objective` stands in for the model's own.

        The solver keeps to its box, where it knows the data's hints and the symmetries.
        """
        setup, box, objective = self.setup, self.setup.box, objective or self.setup.objective
        is_plain = volume_of(self.coordinates)[1].value is not None
        if self.ends.bounded.any() or not is_plain:
            key = ("jacobian", box.low.tobytes(), box.high.tobytes(), box.free.tobytes())
            extra = kept_with(self.coordinates, key, lambda: _jacobian_objective(self.coordinates, box))
            objective = _Sum(objective, extra, keeps_one_maximum=is_plain)
        box = replace(box, open_low=box.open_low | box.free, open_high=box.open_high | box.free)
        middle = self.to_box(np.zeros((1, self.size)))[0]
        return replace(setup, objective=objective, box=box, start=box.towards(middle, setup.start))
