"""Integrates the latents of a hierarchy out, for many values of the outer parameters at once.

For each draw of those, the latents are drawn from their Laplace approximation. The ratio of the joint density to
that proposal is an unbiased estimate of the marginal one, so the weights correct the approximation as well.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flatfit.bayesian.free import Ends, FreeDensity
from flatfit.bayesian.hierarchy import Hierarchy, hierarchy_of
from flatfit.bayesian.importance import BUDGET, Integrand
from flatfit.bayesian.mixture import log_student, student_draws
from flatfit.bayesian.modes import (
    Mode,
    nearest_mode,
    probed,
    root_of,
    tails,
)
from flatfit.objective.base import Array, Box, Objective
from flatfit.objective.structure import DENSE, cholesky
from flatfit.solver.newton import Status, climb
from flatfit.solver.starts import Candidates
from flatppl import program as P

_ELEMENTS_AT_ONCE = 2**17
#: How far the marginal density of a scale is followed, in its logarithm. Beyond, the latents lose their digits.
_REACH = 14.0
_FEWEST_SCANNED, _MOST_SCANNED, _TRIAL_STARTS = 16, 400, 6


class _Conditional(NamedTuple):
    """For each row of outer coordinates."""

    #: All free coordinates, with the latents at their mode.
    u: Array
    #: The log of Laplace's estimate of the marginal density, but for a constant. Minus infinity if there is none.
    log_marginal: Array
    #: The lower factor of the latents' precision, and the log of its determinant.
    factors: Array
    log_determinants: Array


def _substituted(factors: Array, b: Array, is_transposed: bool = False) -> Array:
    """For each lane, solves with a lower factor or its transpose. NumPy has no triangular solve for a stack."""
    x, size = np.zeros(b.shape), b.shape[1]
    with np.errstate(all="ignore"):
        for at in reversed(range(size)) if is_transposed else range(size):
            row, known = (factors[:, :, at], slice(at + 1, None)) if is_transposed else (factors[:, at], slice(at))
            x[:, at] = (b[:, at] - np.vecdot(row[:, known], x[:, known])) / row[:, at]
    return x


def _solved(objective: Objective, starts: Array) -> tuple[Array, Array, Array]:
    """The modes, their heights and the factors of their curvature, where one Newton step is exact."""
    value, gradient, curvature = objective.derivatives(starts, np.arange(len(starts)))
    factors = cholesky(curvature)
    half = _substituted(factors, gradient)
    return starts + _substituted(factors, half, is_transposed=True), value + np.vecdot(half, half) / 2, factors


def _climbed(objective: Objective, starts: Array) -> tuple[Array, Array, Array]:
    size = objective.size
    end = climb(objective, starts, Box.unbounded(size), tolerance=0.1, most_steps=40, is_near=True)
    has_start = end.status != Status.NO_FINITE_START
    factors = cholesky(np.where(has_start[:, None, None], end.curvature, np.eye(size)))
    # Any Gaussian is a valid proposal, so one that is not at a maximum only costs efficiency.
    if (rows := np.flatnonzero(np.isnan(factors[:, 0, 0]))).size:
        positive = DENSE.made_positive(end.curvature[rows], np.ones((rows.size, size), bool))
        factors[rows] = cholesky(positive * (1 + 1e-8 * np.eye(size)))
    return end.x, np.where(has_start, end.value, -np.inf), factors


class Nested:
    def __init__(self, density: FreeDensity, hierarchy: Hierarchy, modes: list[Mode]) -> None:
        """The latents' climbs start from those of the nearest of the joint `modes`."""
        self.density, self.objective, size = density, hierarchy.objective, hierarchy.objective.size
        self.inner = hierarchy.is_latent[density.varied]
        self.outer = outer = ~self.inner
        self.ends = Ends(density.ends.low[outer], density.ends.high[outer])
        self.modes = [Mode(m.centre[outer], root_of(m.root[outer] @ m.root[outer].T), m.height) for m in modes]
        self.starts = np.array([mode.centre[self.inner] for mode in modes])
        self.degrees = 10.0 + 4 * size
        program = self.objective.programs.derivatives.batched
        self.is_gaussian = not P.depends(program.outputs[2], program.inputs[:1])
        steps = 2 if self.is_gaussian else 6
        self.integrand = Integrand(self._weigh, steps * (program.arithmetic + 2000 + 40 * size**2 + size**3 / 3))

    def _conditional(self, outer: Array, starts: Array | None = None) -> _Conditional:
        u, size = np.zeros((len(outer), self.density.size)), self.objective.size
        u[:, self.outer] = outer
        objective = self.objective.with_data([self.density.to_box(u)])
        with np.errstate(all="ignore"):
            starts = self.starts[nearest_mode(self.modes, outer)] if starts is None else starts
            modes, heights, factors = (_solved if self.is_gaussian else _climbed)(objective, starts)
            is_found = np.isfinite(heights + factors.sum(axis=(1, 2)))
            factors[~is_found], u[:, self.inner] = np.eye(size), np.where(is_found[:, None], modes, starts)
            determinants = np.log(factors.diagonal(0, 1, 2)).sum(axis=1)
            logs = heights + self.ends.log_slopes(outer).sum(axis=1) - determinants
        return _Conditional(u, np.where(is_found & np.isfinite(logs), logs, -np.inf), factors, determinants)

    def _chunks(self, outer: Array) -> list[Array]:
        count = math.ceil(len(outer) * self.objective.size**2 / _ELEMENTS_AT_ONCE)
        return np.array_split(outer, min(math.ceil(len(outer) / 8), count))

    def _weigh(self, outer: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        size, logs, points = self.objective.size, [], []
        for chunk in self._chunks(outer):
            u, log_marginal, factors, log_determinants = self._conditional(chunk)
            noise = student_draws(len(u), size, self.degrees, rng)
            log_proposal = log_student(np.vecdot(noise, noise), size, self.degrees) + log_determinants
            points.append(u)
            u[:, self.inner] += _substituted(factors, noise, is_transposed=True)
            logs.append(np.where(log_marginal > -np.inf, self.density.values(u) - log_proposal, -np.inf))
        return np.concatenate(logs), np.vstack(points)

    def log_marginal(self, outer: Array) -> Array:
        return np.concatenate([self._conditional(chunk).log_marginal for chunk in self._chunks(outer)])

    def scanned(self) -> Mode | None:
        """A joint Gaussian at the best of many outer values, unless the latents have several modes there."""
        setup = self.density.with_jacobian()
        count = int(np.clip(BUDGET / 30 / self.integrand.work, _FEWEST_SCANNED, _MOST_SCANNED))
        candidates = self.density.from_box(
            Candidates(setup.objective, setup.box, setup.start).drawn(count, setup.given)
        )
        outer = np.vstack([self.modes[0].centre, candidates[:, self.outer]])
        best = outer[self.log_marginal(outer).argmax()]
        starts = np.vstack([self.starts[:1], candidates[1 : 2 * _TRIAL_STARTS : 2, self.inner] / 4])
        starts[1::2] = starts[0] + 2 * np.cos(np.arange(starts[1::2].size) ** 2).reshape(-1, starts.shape[1])
        found = self._conditional(np.tile(best, (len(starts), 1)), starts)
        top = found.log_marginal.argmax()
        apart = np.square((found.u - found.u[top])[:, self.inner] @ found.factors[top]).sum(axis=1)
        if (
            not np.isfinite(found.log_marginal[0])
            or apart[0] > 1
            or (apart[found.log_marginal > found.log_marginal[0] - 25] > 1).any()
        ):
            return None
        self.starts, root = found.u[:1, self.inner], np.zeros((self.density.size,) * 2)
        root[np.ix_(self.inner, self.inner)] = np.linalg.inv(found.factors[0]).T
        root[np.ix_(self.outer, self.outer)] = probed(self.log_marginal, best, self.ends).root
        return Mode(found.u[0], root, float(self.density.values(found.u[:1])[0]))

    def endless(self) -> tuple[str, ...]:
        """The outer parameters with infinite mass. A funnel's neck is too thin to show that in the joint density."""
        centre, root = self.modes[0].centre, self.modes[0].root
        mode = Mode(centre, root, float(self.log_marginal(centre[None])[0]))
        reach = centre + np.outer([-1, 1], np.where(self.ends.bounded, _REACH, 1e3 * np.linalg.norm(root, axis=1)))
        endless, beyond = tails(self.log_marginal, mode, reach, self.ends)
        which = np.flatnonzero(self.outer)[endless | (beyond > 100)]
        return self.density.labels(which) if which.size else ()


def nested_of(density: FreeDensity, modes: list[Mode]) -> Nested | None:
    hierarchy = hierarchy_of(density)
    is_staged = hierarchy is not None and not hierarchy.objective.programs.derivatives.left_to_jax
    return Nested(density, hierarchy, modes) if hierarchy and is_staged else None
