"""The way to the maximum of a marginal, on stand-ins whose curvature makes them cheaper or safer to climb."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flatfit.latents import starts
from flatfit.latents.anchors import Anchor
from flatfit.objective.base import Array, Box, Derivatives, Objective
from flatfit.objective.structure import DENSE
from flatfit.solver.newton import Solution, Status, climb
from flatfit.solver.search import NoFiniteStart

if TYPE_CHECKING:
    from flatfit.latents.marginal import Marginal

#: How near the modes must be, for a gradient that only guides.
_TOLERANCE = 1e-2
_TOO_DEAR_TO_SEARCH = 1e8
#: One step lowers the curvature along it to no less than this share.
_LEAST_BEND = 0.1
#: In conditional standard errors, how far from zero a scale may have a rival maximum on the other side of a dip.
_WEAK = 5.0


class Steadied(Objective):
    """Above its best value the log density hardly bends in a scale, and Newton's step throws that far too low.

    For the scale `s` of a Gaussian, Fisher's information is the curvature less three times the slope over `s`.
    """

    def __init__(self, marginal: Marginal) -> None:
        self.marginal, self.size, self.work = marginal, marginal.size, marginal.work
        self.tolerance = marginal.tolerance

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self.marginal.values(x, lanes)

    def steadied(self, x: Array, gradient: Array, curvature: Array) -> Array:
        box = self.marginal.box
        room = np.where(np.isinf(box.high) & np.isfinite(box.low), self.marginal.inside(x) - box.low, np.inf)
        # A slope that is worth less than one unit on the way to zero is left alone: the maximum may lie there.
        extra = 3 * np.maximum(-gradient / room - room**-2, 0.0)
        return np.asarray(curvature + extra[..., None] * np.eye(self.size))

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        value, gradient, curvature = self.marginal.derivatives(x, lanes, _TOLERANCE)
        return Derivatives(value, gradient, self.steadied(x, gradient, curvature))


class Secant(Steadied):
    """For large models: a curvature that costs no further factorisation.

    That of the joint density at the modes is cheap, and is nearly all there is for fixed effects. What the log
    determinant adds to it is learnt from the gradients on the way.
    """

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        return self.marginal.extended(self._evaluated, x, lanes)

    def _evaluated(self, x: Array, data_sets: Array) -> Derivatives:
        pairs = zip(x.copy(), data_sets.tolist(), strict=True)
        return Derivatives(*map(np.array, zip(*(self._at(*pair) for pair in pairs), strict=True)))

    def _at(self, x: Array, data_set: int) -> tuple[float, Array, Array]:
        marginal, data_sets = self.marginal, np.array([data_set])
        near, data = marginal.anchors.nearest(x, data_set), marginal.summaries(data_sets)
        found = marginal.integral(x[None], marginal.predicted(x[None], data_sets), data, _TOLERANCE / 10)
        gradient = found.gradient[0]
        if not np.isfinite(found.value[0] + gradient.sum()):
            return np.nan, gradient, np.eye(x.size)
        response, known = marginal.response(x, found, data, None if near is None else near.curvature)
        known = self.steadied(x, gradient, known)
        curvature = _positive(known) if near is None else _learnt(near, x - near.x, near.gradient - gradient, known)
        marginal.anchors.add(Anchor(x, gradient, curvature, found.mode[0], response, curvature - known), data_set)
        return found.value[0], gradient, curvature


def _positive(curvature: Array) -> Array:
    return DENSE.made_positive(curvature[None], np.ones((1, len(curvature)), bool))[0]


def _learnt(near: Anchor, step: Array, fall: Array, known: Array) -> Array:
    """The update of Broyden, Fletcher, Goldfarb and Shanno, with Powell's damping.

    It starts from the last curvature, with or without the change of the known part: whichever foresaw more of the fall.
    """
    guesses = [_positive(near.curvature), *([] if near.excess is None else [_positive(known + near.excess)])]
    weights = 1 / np.abs(near.curvature.diagonal())
    curvature = min(guesses, key=lambda guess: np.square(guess @ step - fall) @ weights)
    expected = curvature @ step
    if not (bend := step @ expected) > 0:
        return curvature
    if step @ fall < _LEAST_BEND * bend:
        fall = expected + (fall - expected) * (1 - _LEAST_BEND) * bend / (bend - step @ fall)
    return np.asarray(curvature + np.outer(fall, fall) / (step @ fall) - np.outer(expected, expected) / bend)


def _guided(marginal: Marginal, box: Box, start: Array, tolerance: float) -> Solution:
    """A large model goes very near to the maximum in any case, since each Hessian after that is dear."""
    options: dict[str, Any] = {"most_steps": 20 + 2 * marginal.size, "is_near": True, "may_stretch": False}
    if marginal.is_costly:
        end = climb(Secant(marginal), start[None], box, tolerance=1e-2, **options)
        marginal.floors.reopen()
        if end.status[0] not in (Status.STALLED, Status.OUT_OF_STEPS):
            return end
        start = end.x[0]
    return climb(Steadied(marginal), start[None], box, tolerance=tolerance, **options)


def nearer(marginal: Marginal, box: Box, start: Array, doubted: Array | bool = False) -> Array:
    """A point near the maximum.

    A chain that hardly moves often has one maximum at a scale of zero and another a few errors away. For the
    `doubted` scales that end so low, the other place is tried as well.
    """
    best = _guided(marginal, box, start, 0.05 if np.any(doubted) else 1.0)
    if best.status[0] == Status.NO_FINITE_START:
        return start
    for index in np.flatnonzero(doubted):
        x, error = best.x[0].copy(), (abs(best.curvature[0, index, index]) + 1e-300) ** -0.5
        if (room := x[index] - box.low[index]) < _WEAK * error < 1e100:
            x[index] = box.low[index] + (room / 50 if room > error / 3 else _WEAK * error)
            other = _guided(marginal, box, box.towards(best.x[0], x), 0.05)
            best = other if other.value[0] > best.value[0] + 1e-3 else best
    return np.asarray(best.x[0])


def approached(marginal: Marginal, box: Box, start: Array, given: Array, groups: list[Array]) -> tuple[Array, Array]:
    """See `Objective.approach`."""
    programs = marginal.programs
    doubted = box.free & ~given & programs.joint.chain_scales & np.isfinite(box.low)
    with marginal.running():
        start, given = starts.suggested(programs, marginal.data, box, start, given, groups)
    if programs.has_kinks and np.isnan(marginal.values(start[None])[0]):
        raise NoFiniteStart(start[None])  # a mode sits on a kink, and a search would only find where none does
    start, unsure = nearer(marginal, box, start, doubted), box.free & ~given
    if unsure.any() and marginal.work > _TOO_DEAR_TO_SEARCH:
        # Of all that a search looks for, only an equal maximum at the opposite signs is cheap to find.
        mirrored = np.where(starts.unseen(programs) & unsure & box.contains(-start), -start, start)
        has_twin = (mirrored != start).any() and np.ptp(marginal.values(np.array([start, mirrored]))) < 1e-2
        given = given | (not has_twin)
    return start, given
