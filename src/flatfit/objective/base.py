"""The interface between a model and the solver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from flatfit.objective.structure import DENSE, Structure

type Array = np.ndarray


class Derivatives(NamedTuple):
    """For each lane of a batch. `curvature` is minus the Hessian, stored as the objective's `structure` says."""

    value: Array
    gradient: Array
    curvature: Array


class Objective:
    """A log density of `size` coordinates. Each row of `x` is a point.

    `lanes` says, for each row, which of the objective's data sets it is for. An objective with only
    one data set ignores it.
    """

    size: int
    structure: Structure = DENSE
    #: How results name the way that it is maximised.
    method: str = "newton"
    #: An estimate of what the derivatives at one point cost, in the units of `numpy_executor.work_of`.
    work: float = 1e6
    #: How close to a maximum, in standard errors, its derivatives allow a fit to get.
    tolerance: float = 1e-7
    #: Whether `slopes` costs much less than `derivatives`.
    has_slopes: bool = False

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        raise NotImplementedError

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        raise NotImplementedError

    def slopes(self, x: Array, lanes: Array | None = None) -> tuple[Array, Array]:
        """The values and the gradients."""
        return self.derivatives(x, lanes)[:2]

    def information(self, x: Array, lanes: Array | None = None) -> Array | None:
        """A curvature that is a better guide than the Hessian far from a maximum, if there is one."""
        return None

    def has_one_maximum(self) -> bool:
        """Whether its form proves that every local maximum is global."""
        return False

    def has_kinks(self) -> bool:
        """Whether its form has an absolute value, a maximum or a join of pieces, at which Newton's steps can zigzag."""
        return False

    def approach(self, box: Box, start: Array, given: Array, groups: list[Array]) -> tuple[Array, Array]:
        """A better start, if it has its own way to one, and the coordinates that then need no search."""
        return start, given

    def fresh(self) -> Objective:
        """Without any memory of earlier points, so that results repeat."""
        return self

    def with_data(self, arrays: Sequence[Array]) -> Objective:
        """If it reads run-time data: the same for these data sets. Each array has a leading axis of lanes."""
        raise NotImplementedError

    def thinned(self) -> Objective | None:
        """A much cheaper estimate of it, from a sample of many rows, to find a start with."""
        return None

    def smoothed(self, x: Array, rounds: bool) -> Smoothing | None:
        """If its form shows walls or, with `rounds`, kinks: smooth objectives that approach it near the point `x`."""
        return None

    def in_basis(self, origin: Array, basis: Array) -> Objective | None:
        """As a function of `u`, at `origin + basis @ u`, with derivatives that keep their digits in that basis."""
        return None

    def hints(self) -> list[Hint]:
        """What the data suggest for each coordinate."""
        return [Hint((), ())] * self.size

    def latents(self, x: Array, covariance: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        """The conditional modes of the draws that it integrates out, and their errors."""
        return {}, {}

    def fault(self, x: Array) -> str | None:
        """Why none of these points has a finite value: the binding, its line and the row."""
        return None


class Smoothing:
    def __call__(self, softness: float) -> Objective:
        """An objective that differs from the true one by about `softness` for each kink or wall."""
        raise NotImplementedError


class Hint(NamedTuple):
    #: Values that the coordinate is compared with.
    places: tuple[float, ...]
    #: Changes of it that matter.
    sizes: tuple[float, ...]
    #: If it is a frequency or a position among data: values so close that one is on the slope of each maximum.
    grid: tuple[float, ...] = ()
    #: If it is a phase, its period.
    turn: float = 0.0
    #: Whether it enters only means, and those linearly.
    is_linear: bool = False


@dataclass(frozen=True)
class Box:
    """Where a fit may go. Each array is per coordinate, or per lane and coordinate.

    An open end is approached, never evaluated. Coordinates that are not `free` keep their start.
    """

    low: Array
    high: Array
    open_low: Array
    open_high: Array
    free: Array

    @classmethod
    def unbounded(cls, size: int) -> Box:
        never = np.zeros(size, bool)
        return cls(np.full(size, -np.inf), np.full(size, np.inf), never, never.copy(), ~never)

    def holding(self, held: Any) -> Box:
        """With more coordinates held: those of an index, or of a mask per lane."""
        if np.asarray(held).dtype != bool:
            held = np.isin(np.arange(self.low.shape[-1]), held)
        return replace(self, free=self.free & ~held)

    def contains(self, x: Array) -> Array:
        above = np.where(self.open_low, x > self.low, x >= self.low)
        return above & np.where(self.open_high, x < self.high, x <= self.high)

    def towards(self, x: Array, target: Array, margin: float = 0.1) -> Array:
        """`target`, but where that is outside: the closed end, or most of the way from `x` to the open one."""
        with np.errstate(invalid="ignore"):
            low = np.where(self.open_low & np.isfinite(self.low), self.low + margin * (x - self.low), self.low)
            high = np.where(self.open_high & np.isfinite(self.high), self.high - margin * (self.high - x), self.high)
        return np.where(self.contains(target), target, np.clip(target, low, high))
