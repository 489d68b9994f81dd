"""The ways to draw from a posterior, each with its check, and the order in which they are tried."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flatfit.bayesian.draws import STANDARD_ERRORS, Draws, bridge, gaussian_of
from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.hierarchy import hierarchy_of
from flatfit.bayesian.importance import BUDGET, Integrand, Weighted, importance_sample
from flatfit.bayesian.lattice import MOST_AXES, resolved
from flatfit.bayesian.mixture import Mixture
from flatfit.bayesian.modes import Landscape, Mode, nearest_mode, separate
from flatfit.bayesian.nested import Nested, nested_of
from flatfit.bayesian.weights import WORST_K, log_sum_exp, resampled, shares
from flatfit.objective.base import Array
from flatfit.objective.staged import StagedObjective
from flatfit.problems import FitError, InputError, Problem, listed
lazy from flatfit.bayesian.nuts import CHAINS, WORST_R_HAT, run_chains

#: How many draws there are for each effective one that is asked for, and the weights' effective size likewise.
_DRAWS, _WEIGHTED = 2.0, 1.7
#: A grid with a larger relative error is no basis for draws.
_WORST_GRID = 5e-3
_MOST_PLAIN_SIZE, _MOST_CHAINED_MODES = 300, 8


@dataclass
class Routes:
    """`wanted` is the effective sample size. A route that cannot be taken gives None."""

    density: FreeDensity
    landscape: Landscape
    wanted: float
    rng: np.random.Generator
    #: For an evidence, importance sampling goes on to this effective size while that is cheap.
    hoped: float = 0.0

    def _problem(self, message: str, which: Array | slice = slice(None)) -> tuple[Problem, ...]:
        return (Problem("not_converged", self.density.labels(which), message),)

    def grid(self) -> Draws | None:
        if self.density.size > MOST_AXES:
            return None
        lattice, _, error = resolved(self.density, self.landscape.modes)
        points = self.density.ends.free(lattice.draws(self.density, math.ceil(_DRAWS * self.wanted), self.rng))
        message = f'the grid does not resolve the posterior (relative error {error:.2g}). Use `method="auto"`.'
        problems = self._problem(message) if not error <= _WORST_GRID else ()
        return Draws(points, "grid", problems, evidence=(lattice.log_total, error))

    def _weighted(self, integrand: Integrand, proposal: Mixture) -> Weighted:
        wanted = max(_WEIGHTED * self.wanted, min(self.hoped, BUDGET / 8 / integrand.work))
        return importance_sample(integrand, proposal, wanted, self.rng)

    def _resampled(self, sample: Weighted, method: str) -> Draws | None:
        weights = sample.weights
        if not weights.effective_size:
            return None
        origins = resampled(weights.smoothed, math.ceil(_DRAWS * self.wanted), self.rng)
        evidence = weights.log_mean, STANDARD_ERRORS * weights.log_mean_error
        draws = Draws(sample.points[origins], method, origins=origins, evidence=evidence, pareto_k=weights.pareto_k)
        size = min(weights.effective_size, draws.bulk_size())
        if sample.is_reliable and size >= self.wanted:
            return draws
        message = (
            f"importance sampling does not cover the posterior: Pareto k is {weights.pareto_k:.2f} (at most {WORST_K} "
            f"is reliable), and {len(sample.points):,} points give an effective sample size of {size:,.0f}. "
            'Use `method="nuts"`, or reparameterise the model.'
        )
        return replace(draws, problems=self._problem(message))

    def importance(self) -> Draws | None:
        sample = self._weighted(Integrand.of(self.density), Mixture.at(self.landscape.modes))
        return self._resampled(sample, "importance")

    @cached_property
    def _nested(self) -> Nested | None:
        return nested_of(self.density, self.landscape.modes)

    def nested(self) -> Draws | None:
        if (nested := self._nested) is None:
            return None
        proposal = replace(Mixture.at(nested.modes), weights=Mixture.at(self.landscape.modes).weights)
        return self._resampled(self._weighted(nested.integrand, proposal), "nested")

    def nuts(self, near: Draws | None = None) -> Draws | None:
        """`near` are rough draws, which give a better metric than a mode does."""
        objective = self.density.setup.objective
        if not isinstance(objective, StagedObjective) and not hasattr(objective, "function"):
            return None
        modes = sorted(self.landscape.modes, key=lambda mode: -mode.log_mass)
        modes = [mode for mode in modes if mode.log_mass > modes[0].log_mass - 12]
        if len(modes := separate(self.density, modes)) > 1:
            return self._nuts_by_mode(modes)
        is_guide = near is not None and len(np.unique(near.points[:, 0])) > 20 * self.density.size
        return self._chains(gaussian_of(near.points) if near and is_guide else modes[0], self.wanted)

    def _chains(self, start: Mode, wanted: float) -> Draws:
        found, problems = run_chains(self.density, start, wanted, self.rng), tuple[Problem, ...]()
        if found.is_divergent.any():
            problems += self._problem(
                f"{found.is_divergent.sum()} of {found.is_divergent.size:,} NUTS transitions diverged even with small "
                "steps, so a part of the posterior may be missed. Write a hierarchy in its non-centred form, and "
                "give a hard edge of the density as a set or as `bounds`."
            )
        if (poor := ~((found.r_hat <= WORST_R_HAT) & (found.sizes >= wanted))).any():
            problems += self._problem(
                f"the NUTS chains have not mixed in {listed(self.density.labels(poor))}: R-hat is up to "
                f"{found.r_hat.max():.3f} (at most {WORST_R_HAT} is sound), and the effective sample size down to "
                f"{found.sizes.min():,.0f} of {wanted:,.0f}. Reparameterise the model, or give it tighter priors.",
                poor,
            )
        points, is_divergent = found.points.reshape(-1, self.density.size), found.is_divergent.ravel()
        return Draws(points, "nuts", problems, CHAINS, r_hat=float(found.r_hat.max()), is_divergent=is_divergent)

    def _nuts_by_mode(self, modes: list[Mode]) -> Draws:
        """Chains do not move between modes in proportion, so each has its own, and a bridge finds its mass."""
        problems, modes, left_out = list[Problem](), modes[:_MOST_CHAINED_MODES], modes[_MOST_CHAINED_MODES:]
        if left_out:
            message = f"NUTS covers only {len(modes)} of {len(modes) + len(left_out)} modes. Order or bound the model."
            problems.append(Problem("multimodal", self.density.labels(), message))
        runs, parts, masses = [self._chains(mode, self.wanted) for mode in modes], [], []
        for index, run in enumerate(runs):
            cells = nearest_mode(modes, run.points)
            is_own = cells == index
            whole, error = self._mass_visited(run, modes, np.unique(cells))
            parts.append(run.points[is_own])
            masses.append((whole + math.log(max(is_own.mean(), 1e-300)), error))
            problems += run.problems
        logs, errors = np.transpose(masses)
        weights = np.concatenate(
            [np.full(len(p), s / max(1, len(p))) for p, s in zip(parts, shares(logs), strict=True)]
        )
        origins = resampled(weights, math.ceil(_DRAWS * self.wanted), self.rng)
        evidence = float(log_sum_exp(logs)), float(np.linalg.norm(shares(logs) * errors))
        r_hat = max(run.r_hat for run in runs)
        points = np.vstack(parts)[origins]
        return Draws(points, "nuts", tuple(dict.fromkeys(problems)), origins=origins, evidence=evidence, r_hat=r_hat)

    def _mass_visited(self, run: Draws, modes: list[Mode], visited: Array) -> tuple[float, float]:
        def values(u: Array) -> Array:
            return np.where(np.isin(nearest_mode(modes, u), visited), self.density.values(u), -np.inf)

        return bridge(values, run, [modes[at] for at in visited], self.rng)

    def _cheap_routes(self) -> list[Callable[[], Draws | None]]:
        """In the order of their likely cost, except that a funnel goes to the route that can see its neck."""
        density, size = self.density, self.density.size
        hierarchy = hierarchy_of(density) if size > 2 else None
        routes: list[Callable[[], Draws | None]] = [self._nested_if_affordable]
        is_funnel = (hierarchy is not None and hierarchy.is_centred) or not self.landscape.has_mode
        if size <= _MOST_PLAIN_SIZE and (self.landscape.has_mode or (hierarchy and not hierarchy.is_centred)):
            routes.insert(len(routes) if is_funnel else 0, self.importance)
        if size <= 3 and not self.hoped:
            is_cheapest = size == 1 or (size == 2 and density.work < 2e4)
            routes.insert(0 if is_cheapest else len(routes), self.grid)
        return routes

    def _nested_if_affordable(self) -> Draws | None:
        nested = self._nested
        return self.nested() if nested and 3 * self.wanted * nested.integrand.work < 4 * BUDGET else None

    def best(self) -> Draws:
        """From the first route that passes its check, or else from the last that gave any."""
        found = None
        for route in self._cheap_routes():
            found = route() or found
            if found is not None and not found.problems:
                return found
        found = self.nuts(found) or found or self.importance()
        if found is None:
            raise FitError(self._problem("no method has found the posterior's mass. Give a better `start`."))
        return found

    def by(self, method: str) -> Draws:
        if self.landscape.improper is not None:
            raise FitError([self.landscape.improper])
        found: Draws | None = self.best() if method == "auto" else getattr(self, method)()
        if found is None:
            raise InputError(f'`method="{method}"` does not apply here: it needs {_NEEDS[method]}')
        problems = (*found.problems, *self.landscape.problems)
        return replace(found, problems=problems)


_NEEDS = {
    "grid": f"at most {MOST_AXES} parameters",
    "importance": "a proposal that meets the posterior's support",
    "nested": "a FlatPPL model with a vector of latents and a few parameters that scale them",
    "nuts": "a density that JAX can differentiate, and here hidden draws are integrated out",
}
