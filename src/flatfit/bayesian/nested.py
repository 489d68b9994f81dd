"""Integrates the latents of a hierarchy out, for many values of the outer parameters at once.

For each draw of those, the latents are drawn from their Laplace approximation. The ratio of the joint density to
that proposal is an unbiased estimate of the marginal one, so the weights correct the approximation as well.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flatfit.bayesian.conditional import Gaussians, climbed, solved, work_of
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
from flatfit.bayesian.weights import log_sum_exp
from flatfit.objective.base import Array
from flatfit.objective.structure import DENSE
from flatfit.solver.starts import Candidates
from flatppl import program as P

_ELEMENTS_AT_ONCE = 2**17
#: How far the marginal density of a scale is followed, in its logarithm. Beyond, the latents lose their digits.
_REACH = 14.0
_FEWEST_SCANNED, _MOST_SCANNED, _TRIAL_STARTS = 16, 400, 6
#: The places that are tried on each axis through the best outer point, in its widths, and how often.
_LINE, _MOST_LINES = np.array([-4, -1.5, -0.7, -0.3, 0, 0.3, 0.7, 1.5, 4]), 8
_POINTS_PER_AXIS = 45
#: What is taken for the standard deviation of the logarithm of a scale, where it is not measured.
WIDTH_OF_SCALE = 0.3
#: Latents that are not Gaussian are drawn in up to this many mirrored pairs for each outer point.
_MOST_PAIRS = 8


class _Conditional(NamedTuple):
    """For each row of outer coordinates."""

    #: All free coordinates, with the latents at their mode.
    u: Array
    #: The log of Laplace's estimate of the marginal density, but for a constant. Minus infinity if there is none.
    log_marginal: Array
    latents: Gaussians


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
        structure, pairs = self.objective.structure, int(np.clip(size // 16, 1, _MOST_PAIRS))
        self.tries = 1 if self.is_gaussian else 2 * pairs
        #: How many numbers one lane holds.
        self.entries = size**2 if structure is DENSE else 4 * size
        algebra = work_of(structure, size)
        self.integrand = Integrand(
            self._weigh, steps * (program.arithmetic + 2000 + algebra) + self.tries * density.work
        )

    def _conditional(self, outer: Array, starts: Array | None = None) -> _Conditional:
        u = np.zeros((len(outer), self.density.size))
        u[:, self.outer] = outer
        objective = self.objective.with_data([self.density.to_box(u)])
        with np.errstate(all="ignore"):
            starts = self.starts[nearest_mode(self.modes, outer)] if starts is None else starts
            latents = (solved if self.is_gaussian else climbed)(objective, starts)
            logs = (
                latents.heights + self.ends.log_slopes(outer).sum(axis=1) - latents.factors.log_pivots.sum(axis=1) / 2
            )
        is_found = np.isfinite(logs) & latents.factors.ok
        u[:, self.inner] = np.where(is_found[:, None], latents.modes, starts)
        return _Conditional(u, np.where(is_found, logs, -np.inf), latents)

    def _chunks(self, outer: Array) -> list[Array]:
        count = math.ceil(len(outer) * self.entries / _ELEMENTS_AT_ONCE)
        return np.array_split(outer, min(math.ceil(len(outer) / 8), count))

    def _weigh(self, outer: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        logs, points = zip(*(self._tried(self._conditional(chunk), rng) for chunk in self._chunks(outer)), strict=True)
        return np.concatenate(logs), np.vstack(points)

    def _tried(self, given: _Conditional, rng: np.random.Generator) -> tuple[Array, Array]:
        """The mean weight of several draws of the latents, and one of those, chosen by its weight."""
        factors, is_found, (count, size) = (
            given.latents.factors,
            given.log_marginal > -np.inf,
            given.latents.modes.shape,
        )
        noise = student_draws(math.ceil(self.tries / 2) * count, size, self.degrees, rng).reshape(-1, count, size)
        with np.errstate(all="ignore"):
            moves = np.where(is_found[:, None], factors.draw(noise), 0.0)
            proposal = log_student(np.vecdot(noise, noise), size, self.degrees) + factors.log_pivots.sum(axis=1) / 2
            u = np.tile(given.u, (self.tries, 1, 1))
            u[..., self.inner] += np.concatenate([moves, -moves])[: self.tries]
            values = self.density.values(u.reshape(-1, self.density.size)).reshape(-1, count)
            logs = np.where(is_found, values - np.tile(proposal, (2, 1))[: self.tries], -np.inf)
        chosen = (logs + rng.gumbel(size=logs.shape)).argmax(axis=0)
        return log_sum_exp(logs, axis=0) - math.log(self.tries), u[chosen, np.arange(count)]

    def log_marginal(self, outer: Array) -> Array:
        return np.concatenate([self._conditional(chunk).log_marginal for chunk in self._chunks(outer)])

    def _summit(self, outer: Array) -> Mode:
        """Near the marginal's peak, by searches along the axes. None is followed where it only rises."""
        axes, rounds = np.arange(outer.size), int(BUDGET / (_POINTS_PER_AXIS * outer.size * self.integrand.work))
        if not rounds and self.ends.bounded.all():  # it is too costly for anything but to start NUTS
            return Mode(outer, WIDTH_OF_SCALE * np.eye(outer.size), 0.0)
        for _ in range(np.clip(rounds, 1, _MOST_LINES)):
            mode = probed(self.log_marginal, outer, self.ends)
            moves = _LINE[:, None, None] * mode.root
            values = self.log_marginal((outer + moves).reshape(-1, outer.size)).reshape(-1, outer.size)
            best = values.argmax(axis=0)
            best[(best == 0) | (best == _LINE.size - 1)] = _LINE.size // 2
            gains, moves = values[best, axes] - values[_LINE.size // 2], moves[best, axes]
            if not gains.sum() > 1:
                break
            tried = outer + np.array([moves.sum(axis=0), moves.sum(axis=0) / 2, moves[gains.argmax()]])
            outer = tried[self.log_marginal(tried).argmax()]
        return mode

    def scanned(self) -> Mode | None:
        """A joint Gaussian near the best outer values, unless the latents have several modes there."""
        setup = self.density.with_jacobian()
        count = int(np.clip(BUDGET / 30 / self.integrand.work, _FEWEST_SCANNED, _MOST_SCANNED))
        candidates = self.density.from_box(
            Candidates(setup.objective, setup.box, setup.start).drawn(count, setup.given)
        )
        outer = np.vstack([self.modes[0].centre, candidates[:, self.outer]])
        with np.errstate(invalid="ignore"):
            summit = self._summit(outer[self.log_marginal(outer).argmax()])
        starts = np.vstack([self.starts[:1], candidates[1 : 2 * _TRIAL_STARTS : 2, self.inner] / 4])
        starts[1::2] = starts[0] + 2 * np.cos(np.arange(starts[1::2].size) ** 2).reshape(-1, starts.shape[1])
        found = self._conditional(np.tile(summit.centre, (len(starts), 1)), starts)
        top = found.log_marginal.argmax()
        gaps, curvature = (found.u - found.u[top])[:, self.inner], found.latents.factors.matrices[[top] * len(starts)]
        apart = np.vecdot(gaps, self.objective.structure.times(curvature, gaps))
        if (
            not np.isfinite(found.log_marginal[0])
            or apart[0] > 1
            or (apart[found.log_marginal > found.log_marginal[0] - 25] > 1).any()
        ):
            return None
        self.starts, root = found.u[:1, self.inner], np.zeros((self.density.size,) * 2)
        factors = self._conditional(summit.centre[None]).latents.factors
        root[np.ix_(self.inner, self.inner)] = factors.draw(np.eye(self.objective.size)[:, None])[:, 0].T
        root[np.ix_(self.outer, self.outer)] = summit.root
        return Mode(found.u[0], root, float(self.density.values(found.u[:1])[0]))

    def endless(self) -> tuple[str, ...]:
        """The outer parameters with infinite mass. A funnel's neck is too thin to show that in the joint density."""
        centre, root = self.modes[0].centre, self.modes[0].root
        # The centre may be far below the peak, beside which a tail would seem to hold all the mass.
        around = centre + np.multiply.outer([-6, -2, 0, 2, 6], np.diag(self.ends.bounded)).reshape(-1, centre.size)
        mode = Mode(centre, root, float(self.log_marginal(np.unique(around, axis=0)).max()))
        reach = centre + np.outer([-1, 1], np.where(self.ends.bounded, _REACH, 1e3 * np.linalg.norm(root, axis=1)))
        endless, beyond = tails(self.log_marginal, mode, reach, self.ends)
        which = np.flatnonzero(self.outer)[endless | (beyond > 100)]
        return self.density.labels(which) if which.size else ()


def nested_of(density: FreeDensity, modes: list[Mode]) -> Nested | None:
    hierarchy = hierarchy_of(density)
    is_staged = hierarchy is not None and not hierarchy.objective.programs.derivatives.left_to_jax
    return Nested(density, hierarchy, modes) if hierarchy and is_staged else None
