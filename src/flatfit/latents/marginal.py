"""The log density of the parameters with the hidden draws integrated out, as an objective for the solver.

The gradient is exact, and the curvature is its differences. For a small model these cost little, since
all the points are lanes of one batch. For a large one most of the way is covered without them: see `guides`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flatfit.latents import guides, starts
from flatfit.latents.anchors import Anchor, Anchors
from flatfit.latents.floors import Floors
from flatfit.latents.laplace import TOLERANCE, Integral, Laplace
from flatfit.objective import faults
from flatfit.objective.base import Array, Box, Derivatives, Hint, Objective
from flatfit.objective.structure import unit_scales
from flatppl import program as P
from flatppl.executors.numpy_executor import single_threaded_blas
from flatppl.measures.base import map_terms

#: The step of a difference, in conditional standard errors.
_STEP = 2e-4
#: From more standard errors away than this, a predicted mode needs several corrections.
_FAR = 3.0
#: With a smaller eigenvalue, on a unit diagonal, one-sided differences are too coarse.
_DELICATE = 5e-3
#: The work of a Hessian past which it is taken only at the end, and that of the calls for any evaluation.
_COSTLY, _WORK_OF_CALLS = 1.5e7, 5e6
_MOST_NUMBERS, _WORTH_THREADS = 2**19, 3000
#: On a closed end of its set a parameter may have no slope, as a correlation at 1, so it is taken this far inside.
_INSIDE = 1e-10


class Marginal(Objective):
    """It remembers modes, to start from. So that results repeat, each call of a user takes a `fresh` one."""

    tolerance = 1e-3

    def __init__(self, integral: Laplace, box: Box) -> None:
        """`box` is the set of the parameters."""
        self.integral, self.programs, self.box = integral, integral.programs, box
        self.size, self.method = self.programs.theta.size, integral.name
        self.is_costly = integral.work * self.size > _COSTLY
        self.work = _WORK_OF_CALLS + integral.work * (self.size + 1)
        self.data: Sequence[Array] = ()
        self._summaries: Sequence[Array] = ()
        self._forget()
        # Rounding in a chain's gradient grows with its length, while the marginal gets nearer to a parabola.
        has_chain = self.programs.joint.chain_scales.any()
        self._coarseness = float(np.clip(self.programs.u.size / 500, 1, 25)) if has_chain else 1.0
        margins = (
            np.where(
                is_open | np.isinf(end), 0, _INSIDE * np.minimum(np.maximum(np.abs(end), 1e-3), box.high - box.low)
            )
            for end, is_open in ((box.low, box.open_low), (box.high, box.open_high))
        )
        self._low, self._high = box.low + next(margins), box.high - next(margins)

    def _forget(self) -> None:
        self.anchors = Anchors(self.programs.u.size * (self.size + 1))
        self.floors = Floors(self.programs.joint.centred_scales & (self.box.low == 0) & np.isinf(self.box.high))

    def fresh(self) -> Marginal:
        other = copy.copy(self)
        other._forget()
        return other

    def by(self, integral: Laplace) -> Marginal:
        """With another way to integrate."""
        other = Marginal(integral, self.box)
        other.data, other._summaries = self.data, self._summaries
        return other

    def with_data(self, arrays: Sequence[Array]) -> Objective:
        """The same programs for other data sets. Each array has a leading axis of lanes."""
        other = self.fresh()
        other.data, other._summaries = arrays, self.programs.summarise(*arrays) if len(arrays) else ()
        return other

    @contextmanager
    def running(self) -> Iterator[None]:
        """NaN is an answer like any other. BLAS's threads cost more than they give, except on huge dense blocks."""
        is_limited = self.is_costly and self.programs.structure.fronts.largest < _WORTH_THREADS
        with np.errstate(all="ignore"), single_threaded_blas() if is_limited else nullcontext():
            yield

    def data_sets(self, count: int, lanes: Array | None) -> Array:
        return np.zeros(count, int) if lanes is None or not self.data or len(self.data[0]) == 1 else lanes

    def summaries(self, data_sets: Array) -> list[Array]:
        return [summary[data_sets] for summary in self._summaries]

    def inside(self, x: Array) -> Array:
        return np.where((x < self.box.low) | (x > self.box.high), x, np.minimum(np.maximum(x, self._low), self._high))

    def chunks(self, count: int, lanes_each: int = 1) -> Iterator[slice]:
        """Rows that fit into memory together."""
        step = max(1, _MOST_NUMBERS // (self.integral.entries * lanes_each))
        return (slice(start, start + step) for start in range(0, count, step))

    def predicted(self, x: Array, data_sets: Array) -> Array:
        near = (self.anchors.nearest(point, data_set) for point, data_set in zip(x, data_sets.tolist(), strict=True))
        nothing = np.zeros(self.programs.u.size)
        return np.array([nothing if a is None else a.predicted(point) for a, point in zip(near, x, strict=True)])

    def expansion(self, x: Array, data_set: int = 0) -> Integral:
        """The modes and their curvature at each row of `x`."""
        x, data_sets = self.inside(x), np.full(len(x), data_set)
        with self.running():
            return self.integral.expansion(x, self.predicted(x, data_sets), self.summaries(data_sets), TOLERANCE)

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        x, data_sets, found = self.inside(x), self.data_sets(len(x), lanes), np.empty(len(x))
        with self.running():
            for rows in self.chunks(len(x)):
                start = self.predicted(x[rows], data_sets[rows])
                found[rows] = self.integral.values(x[rows], start, self.summaries(data_sets[rows]))
        # Where a scale is all but zero, these values are the ones that agree with the derivatives.
        if (low := np.flatnonzero(self.floors.is_under(x, data_sets))).size:
            found[low] = self.derivatives(x[low], data_sets[low]).value
        return found

    def steps(self, x: Array, curvature: Array | None, share: float = _STEP) -> Array:
        """For each coordinate, a step of `share` standard errors that stays in the set."""
        sizes, share = np.maximum(np.abs(x), 1.0), share if share > _STEP else share * self._coarseness
        if curvature is None:
            steps = share * 1e-2 * np.where(np.abs(x) < 1e-8, 1.0, np.abs(x))
        else:
            steps = share * np.fmin(
                np.abs(curvature.diagonal(0, -2, -1)) ** -0.5, np.minimum(1e3 * sizes, self._high - self._low)
            )
        steps = np.copysign(np.maximum(np.abs(steps), 1e-13 * np.abs(x)), share)
        steps = np.where((x + steps >= self._high) | (x + steps <= self._low), -steps, steps)
        return np.asarray((x + steps) - x)

    def _differences(self, x: Array, steps: Array, start: Array, data_sets: Array, tolerance: float) -> list[Array]:
        """The value, gradient, curvature, mode and response at each row of `x`. `start` is (row, point, draw)."""
        count, size = x.shape
        points = (x[:, None] + np.eye(size + 1, size, -1) * steps[:, None]).reshape(-1, size)
        found = self.integral(
            points, start.reshape(len(points), -1), self.summaries(np.repeat(data_sets, size + 1)), tolerance
        )
        gradient, mode = (array.reshape(count, size + 1, -1) for array in (found.gradient, found.mode))
        gradient = np.where(np.isnan(found.value).reshape(count, -1, 1), np.nan, gradient)
        rise, response = ((array[:, 1:] - array[:, :1]) / steps[..., None] for array in (gradient, mode))
        return [found.value[:: size + 1], gradient[:, 0], -(rise + rise.mT) / 2, mode[:, 0], response]

    def _all_at_once(self, x: Array, data_sets: Array, tolerance: float) -> list[Array]:
        count, size = x.shape
        near = [self.anchors.nearest(point, data_set) for point, data_set in zip(x, data_sets.tolist(), strict=True)]
        steps, start = np.empty(x.shape), np.zeros((count, size + 1, self.programs.u.size))
        for row, anchor in enumerate(near):
            steps[row] = self.steps(x[row], None if anchor is None else anchor.curvature)
            if anchor is not None:
                start[row] = anchor.predicted(x[row])
                start[row, 1:] += steps[row, :, None] * anchor.response
        distances = [
            np.inf if anchor is None else anchor.distance(point) for anchor, point in zip(near, x, strict=True)
        ]
        if not self.programs.is_gaussian and max(distances) > _FAR:  # most of the way is the same for all lanes
            modes = self.integral.expansion(x, start[:, 0], self.summaries(data_sets), 0.3).mode
            start += np.nan_to_num(modes - start[:, 0])[:, None]
        found = self._differences(x, steps, start, data_sets, tolerance)
        proper, is_delicate = self.steps(x, found[2]), _is_delicate(found[2])
        is_off = (np.abs(np.log10(np.abs(steps / proper)) + 1) > (2 if tolerance <= TOLERANCE else 4)).any(axis=1)
        if (rows := np.flatnonzero((is_off | is_delicate) & np.isfinite(found[2].sum(axis=(1, 2))))).size:
            sides = []
            for share in (_STEP, -_STEP)[: 1 + is_delicate.any()]:
                steps = self.steps(x[rows], found[2][rows], share)
                start = found[3][rows, None] + np.eye(size + 1, size, -1) * steps[:, None] @ found[4][rows]
                sides.append(self._differences(x[rows], steps, start, data_sets[rows], TOLERANCE**2))
            found[2][rows] = np.mean([side[2] for side in sides], axis=0)
        return found

    def response(
        self, x: Array, found: Integral, data: Sequence[Array], curvature: Array | None
    ) -> tuple[Array, Array]:
        """At one point: how the mode moves, and the curvature of the joint density as it does (a Schur complement)."""
        steps = self.steps(x, curvature, _STEP / 10)
        slopes = [
            self.programs.slopes(point[None], found.mode, *data) for point in x + np.eye(x.size + 1, x.size, -1) * steps
        ]
        own, across = ((np.array(part[1:]) - part[0]) / steps[:, None, None] for part in zip(*slopes, strict=True))
        response = np.array([found.factors.solve(column)[0] for column in across])
        bend = -own[:, 0] - across[:, 0] @ response.T
        return response, (bend + bend.T) / 2

    def _one_by_one(self, x: Array, data_set: int) -> list[Array]:
        """As `_all_at_once`, for one row. The other points start from its mode, and may share its factorisation."""
        data, near = self.summaries(np.array([data_set])), self.anchors.nearest(x, data_set)
        found = self.integral(x[None], self.predicted(x[None], np.array([data_set])), data, TOLERANCE / 100)
        gradient = found.gradient[0]
        if np.isnan(found.value[0]):
            return [found.value[0], gradient, np.full((x.size, x.size), np.nan), found.mode[0], np.zeros((x.size, 1))]
        if near is not None and _still_holds(near, x, gradient):
            return [found.value[0], gradient, near.curvature, found.mode[0], near.response]
        response, curvature = self.response(x, found, data, None if near is None else near.curvature)

        def one_sided(steps: Array) -> Array:
            rise = np.empty((x.size, x.size))
            for rows in self.chunks(x.size):
                moves = np.diag(steps)[rows]
                own = self.summaries(np.full(len(moves), data_set))
                other = self.integral(x + moves, found.mode + moves @ response, own, TOLERANCE, found.factors)
                rise[rows] = (other.gradient - gradient + 0 * other.value[:, None]) / steps[rows, None]
            return np.asarray(-(rise + rise.T) / 2)

        guess = curvature if near is None else near.curvature
        curvature = one_sided(self.steps(x, guess))
        if _is_delicate(curvature[None])[0]:
            curvature = (curvature + one_sided(self.steps(x, guess, -_STEP))) / 2
        return [found.value[0], gradient, curvature, found.mode[0], response]

    def _evaluated(self, x: Array, data_sets: Array, tolerance: float) -> Derivatives:
        value, gradient, curvature = np.empty(len(x)), np.empty(x.shape), np.empty((*x.shape, self.size))
        singly = (slice(row, row + 1) for row in range(len(x)))
        for rows in singly if self.is_costly else self.chunks(len(x), self.size + 1):
            if self.is_costly:
                found = [np.asarray(array)[None] for array in self._one_by_one(x[rows][0], int(data_sets[rows][0]))]
            else:
                found = self._all_at_once(x[rows], data_sets[rows], tolerance)
            value[rows], gradient[rows], curvature[rows] = found[:3]
            for data_set, *parts in zip(data_sets[rows].tolist(), x[rows].copy(), *found[1:], strict=True):
                self.anchors.add(Anchor(*parts), data_set)
        return Derivatives(value, gradient, curvature)

    def extended(self, evaluate: Callable[[Array, Array], Derivatives], x: Array, lanes: Array | None) -> Derivatives:
        """`evaluate(x, data_sets)`, continued to the ends of the sets, where it cannot be asked."""
        at = self.inside(x)
        with self.running():
            value, gradient, curvature = self.floors.derivatives(evaluate, at, self.data_sets(len(x), lanes))
            return Derivatives(value + np.vecdot(gradient, x - at), gradient, curvature)

    def derivatives(self, x: Array, lanes: Array | None = None, tolerance: float = TOLERANCE) -> Derivatives:
        """`tolerance` is that of the modes."""
        return self.extended(partial(self._evaluated, tolerance=tolerance), x, lanes)

    def approach(self, box: Box, start: Array, given: Array, groups: list[Array]) -> tuple[Array, Array]:
        return guides.approached(self, box, start, given, groups)

    def hints(self) -> list[Hint]:
        return starts.hints_of(self.programs)

    def members(self, x: Array, u: Array) -> list[Array]:
        """Each draw in model coordinates, for each row."""
        return self.programs.in_model(x, u, *self.summaries(np.zeros(len(x), int)))

    def conditional(self, x: Array, covariance: Array) -> list[tuple[Array, Array]]:
        """For each draw its mode and error, which includes the effect of the parameters' own errors."""
        x, data, near = self.inside(x), self.summaries(np.zeros(1, int)), self.anchors.nearest(x, 0)
        found, curvature = self.expansion(x[None]), None if near is None else near.curvature
        with self.running():
            is_known = near is not None and near.distance(x) < 0.1
            response = near.response if near is not None and is_known else self.response(x, found, data, curvature)[0]
            moves = np.eye(x.size + 1, x.size, -1) * (steps := self.steps(x, curvature))
            variances = self.programs.variances(x[None], found.mode, found.factors, data)
            result = []
            for member, variance in zip(self.members(x + moves, found.mode + moves @ response), variances, strict=True):
                slopes = (member[1:] - member[0]).reshape(x.size, -1) / steps[:, None]
                passed_on = np.sum(slopes * (np.nan_to_num(covariance) @ slopes), axis=0).reshape(member.shape[1:])
                result.append((member[0] + 0 * found.value[0], np.sqrt(variance[0] + passed_on + 0 * found.value[0])))
        return result

    def latents(self, x: Array, covariance: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        names, found = [latent.name for latent in self.programs.joint.latents], self.conditional(x, covariance)
        modes, errors = ({name: pair[side][()] for name, pair in zip(names, found, strict=True)} for side in (0, 1))
        return modes, errors

    def fault(self, x: Array) -> str | None:
        joint = self.programs.joint
        known = {node: P.constant(array[0]) for node, array in zip(joint.data, self.data, strict=True)}
        known[joint.u] = P.constant(np.zeros(joint.u.size))
        terms = [replace(term, latents=()) for term in map_terms(lambda nodes: P.substitute(nodes, known), joint.terms)]
        names = ", ".join(f"`{latent.name}`" for latent in joint.latents)
        return faults.explain(terms, joint.theta, x) or (
            f"the hidden draws ({names}) have no smooth single peak given the data, which Laplace's method needs; "
            "give them priors and use `posterior` with them as parameters"
        )


def _is_delicate(curvature: Array) -> Array:
    """For each lane, whether some direction has next to no curvature although each coordinate has some."""
    diagonal = curvature.diagonal(0, 1, 2)
    scales = unit_scales(diagonal, np.ones(diagonal.shape, bool))
    scaled = (
        np.nan_to_num(curvature * scales[:, None] * scales[..., None])
        + np.eye(diagonal.shape[1]) * (diagonal == 0)[:, None]
    )
    return np.asarray(np.abs(np.linalg.eigvalsh(scaled)).min(axis=1) < _DELICATE)


def _still_holds(near: Anchor, x: Array, gradient: Array) -> bool:
    """Whether a curvature from differences next to `x` is as good as new, which the change of the gradient tests."""
    if near.excess is not None or not (distance := near.distance(x)) < 0.03 or _is_delicate(near.curvature[None])[0]:
        return False
    surprise = (gradient - near.gradient + near.curvature @ (x - near.x)) / np.sqrt(np.abs(near.curvature.diagonal()))
    return bool(np.linalg.norm(surprise) <= 3e-3 * distance + 1e-8)
