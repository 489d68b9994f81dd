"""How far Laplace's error moves the estimates, and the fit by quadrature that removes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from flatfit.latents.guides import nearer
from flatfit.latents.laplace import TOLERANCE
from flatfit.latents.marginal import Marginal
from flatfit.latents.quadrature import ORDERS, Quadrature, blocks_of
from flatfit.objective.base import Array, Box
from flatfit.objective.sparse.levels import picked
from flatfit.problems import InputError, Problem, listed
from flatfit.solver.diagnosis import MOST_STEPS, Maximum, diagnose
from flatfit.solver.newton import Status, climb

Labels = Callable[[Array], Sequence[str]]
#: Shifts in standard errors: one that matters, and one below which a rule has converged.
_LARGE, _SETTLED = 0.5, 3e-3
#: The step of the differences of the next term of the series, in conditional standard errors.
_STEP = 0.03


def _shifts(maximum: Maximum, gradient: Array) -> Array:
    """How many standard errors each coordinate moves if the log density has this slope at the maximum."""
    variances = maximum.covariance.diagonal()
    among = maximum.end.moving[0] & (variances > 0)
    shifts = np.zeros(among.size)
    shifts[among] = np.abs(maximum.covariance[np.ix_(among, among)] @ gradient[among]) / np.sqrt(variances[among])
    return np.nan_to_num(shifts, nan=np.inf)


def next_term(marginal: Marginal, x: Array, probes: int) -> Array:
    """At each row of `x`, the term after Laplace's in the series of the log integral.

    With the joint density `f` and the conditional covariance `W`, it is
    `f4[W, W] / 8 + |f3[W, .]|^2 / 8 + |f3|^2 / 12`,
    in the norm of `W`. The first and last parts are means over random vectors of covariance `W`, the same for all rows.
    """
    programs, found = marginal.programs, marginal.expansion(x)
    factors, (size, rows, columns) = found.factors, programs.structure.pattern
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (probes, 1, size))
    vectors = factors.draw(np.broadcast_to(signs, (probes, len(x), size)))

    def third(u: Array, inverse: Array) -> Array:
        """For each probe and row, the gradient of `f + f2[inverse] / 2`."""
        count = max(len(u), len(inverse))
        u, inverse = (np.broadcast_to(a, (count, *a.shape[1:])).reshape(count * len(x), -1) for a in (u, inverse))
        data = marginal.summaries(np.zeros(len(u), int))
        return programs.with_trace(np.tile(x, (count, 1)), u, inverse, *data)[1].reshape(count, len(x), -1)

    def squared(slopes: Array) -> Array:
        return np.asarray(np.vecdot(slopes, factors.solve(slopes)).mean(axis=0))

    nudge, others = 1e-4, np.roll(vectors, 1, axis=0)
    skew = third(found.mode[None], factors.inverse[None])
    moved = third(found.mode + nudge * vectors, factors.inverse[None])
    fourth = (np.vecdot(moved - skew, vectors) / nudge + size).mean(axis=0)
    across = (picked(vectors, rows) * picked(others, columns) + picked(vectors, columns) * picked(others, rows)) / 2
    crossed = third(found.mode[None], np.concatenate([vectors * others, across], -1))
    return np.asarray(fourth / 4 + squared(skew) / 2 + squared(crossed) / 3 + 0 * found.value)


def _slope_of_next_term(marginal: Marginal, maximum: Maximum) -> Array:
    x, moving = marginal.inside(maximum.x), np.flatnonzero(maximum.end.moving[0])
    steps = marginal.steps(x, maximum.end.curvature[0], _STEP)
    points, probes = np.vstack([x, x + np.diag(steps)[moving]]), 3 if marginal.is_costly else 4
    terms = np.concatenate([next_term(marginal, points[rows], probes) for rows in marginal.chunks(len(points), probes)])
    slope = np.zeros(x.size)
    slope[moving] = (terms[1:] - terms[0]) / steps[moving]
    return slope


def _slope_by(rule: Quadrature, marginal: Marginal, x: Array) -> Array:
    x, first = marginal.inside(x)[None], np.zeros(1, int)
    return np.asarray(rule(x, marginal.predicted(x, first), marginal.summaries(first), TOLERANCE).gradient[0])


def _poor(maximum: Maximum, labels: Sequence[str], message: str) -> Maximum:
    return replace(maximum, problems=(*maximum.problems, Problem("poor_approximation", tuple(labels), message)))


def rules_for(marginal: Marginal) -> list[Callable[[], Quadrature]]:
    """Ever finer rules; none if the draws do not split into small blocks."""
    blocks = blocks_of(marginal.programs)
    if blocks is None:
        return []
    return [lambda order=order: Quadrature(marginal.programs, blocks, order) for order in ORDERS[blocks.width]]  # type: ignore[misc]


def by_quadrature(marginal: Marginal) -> Marginal:
    """With a rule of middling order."""
    if not (rules := rules_for(marginal)):
        raise InputError(
            f'`integrate="quadrature"` needs hidden draws that split into independent blocks of at most {max(ORDERS)} '
            'numbers, and those of this model do not; use `integrate="laplace"`'
        )
    return marginal.by(rules[len(rules) // 2 - 1]())


def refined(marginal: Marginal, box: Box, maximum: Maximum, labels: Labels) -> tuple[Marginal, Maximum]:
    """Climbs on from `maximum` by quadrature, of an order that the next higher one agrees with."""
    rules, level, has_climbed = rules_for(marginal), 0, False
    with np.errstate(all="ignore"):
        while True:
            coarse, fine = rules[level](), rules[level + 1]()
            shifts = _shifts(maximum, _slope_by(fine, marginal, maximum.x) - _slope_by(coarse, marginal, maximum.x))
            if shifts.max() > _SETTLED and level + 2 < len(rules):
                level, has_climbed = level + 1, False
            elif has_climbed:
                break
            else:
                marginal, has_climbed = marginal.by(fine), True
                end = climb(marginal, nearer(marginal, box, maximum.x)[None], box, most_steps=MOST_STEPS // 10)
                if end.status[0] == Status.NO_FINITE_START:
                    shifts = np.where(box.free, np.inf, 0.0)
                    break
                maximum = diagnose(marginal, box, end)
    if (loose := shifts > _LARGE / 5).any():
        names = labels(np.flatnonzero(loose))
        message = (
            f"the two finest quadrature rules still differ by {shifts.max():.2g} standard errors in {listed(names)}, "
            "so the hidden draws are far from Gaussian given the data. Use `posterior`, with them as parameters."
        )
        maximum = _poor(maximum, names, message)
    return marginal, maximum


def checked(
    marginal: Marginal, box: Box, maximum: Maximum, labels: Labels, may_refine: bool
) -> tuple[Marginal, Maximum]:
    """The fit by Laplace's method if that is good enough; otherwise a better one, or the problem."""
    programs = marginal.programs
    if programs.is_gaussian or maximum.value == np.inf:
        return marginal, maximum
    blocks, has_kinks = blocks_of(programs), programs.has_kinks
    if "unfinished" in maximum.causes:  # a marginal that is too rough to climb may be Laplace's doing
        return refined(marginal, box, maximum, labels) if blocks is not None and may_refine else (marginal, maximum)
    with np.errstate(all="ignore"):
        if blocks is not None and (blocks.width <= 2 or has_kinks):
            shifts = _shifts(maximum, _slope_by(rules_for(marginal)[0](), marginal, maximum.x))
        else:  # the series knows nothing of kinks
            shifts = _shifts(maximum, _slope_of_next_term(marginal, maximum) + (np.nan if has_kinks else 0.0))
    if blocks is not None and may_refine and shifts.max() >= _LARGE / 2:
        # One step of a short rule can fall well short of the true shift, so a close case is settled by the fit.
        finer, better = refined(marginal, box, maximum, labels)
        with np.errstate(invalid="ignore"):
            has_moved = (np.abs(better.x - maximum.x) > _LARGE * np.sqrt(maximum.covariance.diagonal())).any()
        is_needed = has_moved or shifts.max() >= _LARGE or better.problems or not better.is_regular
        return (finer, better) if is_needed else (marginal, maximum)
    if not (shifted := shifts >= _LARGE).any():
        return marginal, maximum
    names = labels(np.flatnonzero(shifted))
    amount = f"about {shifts.max():.2g} standard errors" if np.isfinite(shifts.max()) else "an unknown amount"
    message = (
        f"the hidden draws are far from Gaussian given the data, so Laplace's method moves {listed(names)} by up to "
        f"{amount}, and quadrature cannot be used here. Use `posterior`, with the draws as parameters, or pass "
        '`integrate="laplace"` to accept that.'
    )
    return marginal, _poor(maximum, names, message)
