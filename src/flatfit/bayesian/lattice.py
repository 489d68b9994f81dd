"""A density on a product of axes, and the search for axes that hold its mass and resolve its shape.

The axes that it finds are even in `t`, with the free coordinate at `centre + scale * sinh(t)`. The density of `t`
falls smoothly to nothing at both ends, so the plain sum over such a grid converges exponentially.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flatfit.bayesian.free import Ends, FreeDensity
from flatfit.bayesian.importance import BUDGET
from flatfit.bayesian.modes import Mode
from flatfit.bayesian.weights import resampled, shares
from flatfit.display.progress import progress
from flatfit.objective.base import Array

#: By the number of axes, the fewest points on each that make a smooth picture and good quantiles.
_FEWEST_POINTS = {1: 1001, 2: 121, 3: 41, 4: 21}
MOST_AXES = max(_FEWEST_POINTS)
_POINTS_AT_ONCE, _MOST_POINTS, _MOST_ROUNDS = 2**15, 4e6, 30
_TAIL, _TOLERANCE = 1e-10, 1e-6


class Axis(NamedTuple):
    """Rising box coordinates, and the length that each stands for."""

    points: Array
    weights: Array

    @classmethod
    def through(cls, points: Array) -> Axis:
        """With the weights of the trapezoid rule."""
        gaps = np.diff(points, prepend=points[0], append=points[-1])
        return cls(points, (gaps[:-1] + gaps[1:]) / 2)

    def quantiles(self, masses: Array, levels: Any) -> Any:
        return np.interp(levels, np.cumsum(masses) - masses / 2, self.points)


@dataclass(frozen=True)
class Lattice:
    axes: Sequence[Axis]
    #: The share of the whole at each point, and the log of the whole.
    masses: Array
    log_total: float

    @classmethod
    def of(cls, density: FreeDensity, axes: Sequence[Axis]) -> Lattice:
        """Beside the result, only one chunk of points is ever in memory."""
        shape = tuple(axis.points.size for axis in axes)
        logs, log_weights = np.empty(math.prod(shape)), [np.log(axis.weights) for axis in axes]
        with progress("grid", logs.size) as advance:
            for start in range(0, logs.size, _POINTS_AT_ONCE):
                indices = np.unravel_index(np.arange(start, min(logs.size, start + _POINTS_AT_ONCE)), shape)
                chunk = density.box_values(
                    np.stack([axis.points[at] for axis, at in zip(axes, indices, strict=True)], 1)
                )
                logs[start : start + chunk.size] = chunk + sum(
                    w[at] for w, at in zip(log_weights, indices, strict=True)
                )
                advance(chunk.size)
        if (top := logs.max()) == -np.inf:
            return cls(axes, np.zeros(shape), -math.inf)
        logs -= top
        total = np.exp(logs, out=logs).sum()
        logs /= total
        return cls(axes, logs.reshape(shape), float(top + math.log(total)))

    def marginal(self, *kept: int) -> Array:
        return np.asarray(self.masses.sum(axis=tuple(at for at in range(len(self.axes)) if at not in kept)))

    @cached_property
    def roughness(self) -> Array:
        """For each axis, the size of the ripples that are nearly too short for it, which bounds the total's error.

        Ripples along several axes at once count for each: a thin diagonal ridge shows only in those.
        """
        spectrum = self.masses
        for count in self.masses.shape:
            waves = np.exp(0.9j * math.pi * np.outer(np.arange(count), [0, 1, -1]))
            spectrum = np.tensordot(spectrum, waves.real, (0, 0)) + 1j * np.tensordot(spectrum, waves.imag, (0, 0))
        return np.array([2 * np.abs(spectrum.take([1, 2], axis)).max() for axis in range(spectrum.ndim)])

    def draws(self, density: FreeDensity, count: int, rng: np.random.Generator) -> Array:
        """Box coordinates, each spread over the cell of its point unless that would leave the support."""
        indices = np.unravel_index(resampled(self.masses.ravel(), count, rng), self.masses.shape)

        def placed(spread: float) -> Array:
            columns = [
                np.interp(at + spread * (rng.random(count) - 0.5), np.arange(axis.points.size), axis.points)
                for axis, at in zip(self.axes, indices, strict=True)
            ]
            return np.stack(columns, 1)

        points = placed(1.0)
        return np.where(np.isfinite(density.box_values(points))[:, None], points, placed(0.0))


@dataclass(frozen=True)
class Stretch:
    """The stretched axes. Each array has an entry for each."""

    ends: Ends
    centre: Array
    scale: Array
    low: Array
    high: Array
    step: Array

    @property
    def counts(self) -> Array:
        return np.asarray(np.ceil((self.high - self.low) / self.step - 1e-9).astype(int) + 1)

    def places(self, u: Array) -> Array:
        return np.asarray(np.arcsinh((u - self.centre) / self.scale))

    def axis(self, index: int, count: int) -> Axis:
        t, step = np.linspace(self.low[index], self.high[index], count, retstep=True)
        u, ends = (self.centre[index] + self.scale[index] * np.sinh(t))[:, None], self.ends[index]
        weights = step * self.scale[index] * np.cosh(t) * np.exp(ends.log_slopes(u)[:, 0])
        order = slice(None, None, int(ends.signs()[0]))
        return Axis(ends.inside(u)[order, 0], weights[order])

    def within(self, most: float) -> Stretch:
        """With at most about this many points in all."""
        return replace(self, step=self.step * max(1.0, (self.counts.prod(dtype=float) / most) ** (1 / self.step.size)))


def _first_stretch(ends: Ends, modes: list[Mode]) -> tuple[Stretch, Array]:
    """Axes that reach round every mode, and the largest steps that would not pass over one."""
    masses = shares(np.array([mode.log_mass for mode in modes]))
    centres = np.array([mode.centre for mode in modes])
    widths = np.array([np.linalg.norm(mode.root, axis=1) for mode in modes])
    narrowest = np.array([1 / np.linalg.norm(np.linalg.inv(mode.root), axis=0) for mode in modes])
    centre = masses @ centres
    scale = 2 * np.sqrt(masses @ (np.square(widths) + np.square(centres - centre)))
    unit = Stretch(ends, centre, scale, *np.ones((3, centre.size)))
    low, high = unit.places(centres - 8 * widths).min(axis=0), unit.places(centres + 8 * widths).max(axis=0)
    steps = (narrowest / np.hypot(scale, centres - centre))[masses > _TOLERANCE / 100].min(axis=0)
    return replace(unit, low=low, high=high, step=steps), 2 * steps


def resolved(density: FreeDensity, modes: list[Mode], is_rough: bool = False) -> tuple[Lattice, Stretch, float]:
    """A lattice, its axes, and a bound on the error of its log total. A rough one has fewer points at most."""
    (stretch, widest), size = _first_stretch(density.ends, modes), density.size
    fewest = _FEWEST_POINTS[size]
    most = min(_MOST_POINTS / (10 if is_rough else 1), max(BUDGET / 6 / density.work, 1.2 * fewest**size))
    least_t, most_t = stretch.places(np.clip(density.ends.reach(digits=2), -1e100, 1e100))
    for _ in range(_MOST_ROUNDS):
        stretch = replace(stretch, low=np.maximum(stretch.low, least_t), high=np.minimum(stretch.high, most_t))
        stretch = replace(stretch, step=np.minimum(stretch.step, (stretch.high - stretch.low) / 15)).within(most)
        lattice = Lattice.of(density, [stretch.axis(index, count) for index, count in enumerate(stretch.counts)])
        low, high, used = stretch.low.copy(), stretch.high.copy(), stretch
        outside = 0.0
        for index, sign in enumerate(density.ends.signs()):
            masses = lattice.marginal(index)[:: int(sign)]
            t = np.linspace(low[index], high[index], masses.size)
            heights = masses / (t[1] - t[0])
            first, last = np.flatnonzero(heights > min(_TAIL, heights.max() / 2))[[0, -1]]
            low[index] = t[first - 1] if first else t[0] - max(0.7, -t[0] / 4)
            high[index] = t[last + 1] if last < t.size - 1 else t[-1] + max(0.7, t[-1] / 4)
            outside += heights[0] + heights[-1]
        low, high = np.maximum(low, least_t), np.minimum(high, most_t)
        must_grow = (low < stretch.low).any() or (high > stretch.high).any()
        step = stretch.step
        if not must_grow:
            step = np.where(lattice.roughness > _TOLERANCE, step / 1.6, step)
            step = np.minimum(step, (high - low) / (fewest - 1)) if (stretch.counts < fewest).any() else step
        stretch = replace(stretch, low=low, high=high, step=step).within(most)
        if not must_grow and (stretch.step > 0.9 * used.step).all():
            break
    error = lattice.roughness.max() + outside + 1e-14 * (1 + abs(lattice.log_total))
    return lattice, used, math.inf if (used.step > widest).any() and error < 1 else float(error)
