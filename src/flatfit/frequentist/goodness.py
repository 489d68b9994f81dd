"""Goodness of fit: the likelihood ratio to the saturated model, in which every expectation equals its observation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.special import chdtrc

from flatfit.arguments import Setup
from flatfit.frequentist import jobs
from flatfit.frequentist.calibration import Toys, failures, maxima, share_above
from flatfit.frequentist.experiment import Experiment
from flatfit.frequentist.recipe import Recipe
from flatfit.frequentist.toys import ToyJob
from flatfit.objective.base import Array
from flatfit.objective.batched import Batched
from flatfit.problems import FitError, InputError, Problem
from flatfit.results import Result, Table
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.wording import problems_of
from flatppl import program as P
from flatppl.measures.base import Term
from flatppl.measures.likelihood import Likelihood
from flatppl.program import Node
from flatppl.values.data import nodes_of, stand_in
lazy from flatfit.display import frequentist_plots

#: With fewer counts expected in a cell, its deviance is no longer close to a chi-square.
_FEW_COUNTS = 3.0


def _poisson(k: Node, rate: Node) -> tuple[Node, Node]:
    return 2 * P.deviance(k, rate), rate


def _binomial(k: Node, n: Node, p: Node) -> tuple[Node, Node]:
    return 2 * (P.deviance(k, n * p) + P.deviance(n - k, n * (1 - p))), n * P.minimum(p, 1 - p)


def _normal(x: Node, mu: Node, sigma: Node) -> tuple[Node, Node]:
    return P.square((x - mu) / sigma), P.constant(math.inf)


#: For each cell, twice its log likelihood ratio to the saturated model, and the count that it expects.
_DEVIANCES: dict[str, Callable[..., tuple[Node, Node]]] = {
    "Poisson": _poisson,
    "ContinuedPoisson": _poisson,
    "Binomial": _binomial,
    "Normal": _normal,
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Goodness(Result):
    method: str
    deviance: float
    degrees_of_freedom: int
    p_value: float
    #: The deviance of each toy.
    toys: Array | None = None

    def table(self) -> Table:
        columns = {
            "deviance": [self.deviance],
            "degrees of freedom": [self.degrees_of_freedom],
            "p-value": [self.p_value],
        }
        return Table(f"Goodness of fit ({self.method})", columns)

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        """The distribution of the deviance, and its observed value."""
        return frequentist_plots.goodness(self, ax, **figure)


def _cells(terms: Sequence[Term], theta: Node) -> list[Node]:
    """The deviance and the expected count of all cells."""
    parts = []
    for term in terms:
        if term.family is None and term.log_density.value is not None:
            continue
        rule, name = _DEVIANCES.get(getattr(term.family, "__name__", "")), term.origin.name if term.origin else "a term"
        if rule is None or term.latents or term.point is None or P.depends(term.point, [theta]):
            raise InputError(
                f"`{name}` has no saturated model: that needs Poisson, Binomial or Normal observations without hidden "
                "draws. Bin the data to test the fit"
            )
        if rule is _normal and P.depends(term.parameters[1], [theta]):
            raise InputError(
                f"the spread of `{name}` is fitted, which makes any model fit; only known errors can be tested"
            )
        parts.append([P.flatten(P.broadcast(x, term.log_density.shape)) for x in rule(term.point, *term.parameters)])
    return [P.concatenate(column) for column in zip(*parts, strict=True)]


@dataclass
class _DevianceJob(ToyJob):
    counted: Array | bool = True

    @cached_property
    def _programs(self) -> list[Batched]:
        return []

    def __call__(self, piece: tuple[int, int]) -> jobs.Outcome:
        (sets,) = self.generator(*piece)
        if not self._programs:
            data: Any = stand_in(sets.like, "data")
            theta = self.setup.coordinates.theta
            cells = _cells(self.generator.experiment.terms(data), theta)[0]
            self._programs.append(
                Batched([theta, *nodes_of(data)], [P.total(P.where(self.counted, cells, 0.0))], "numpy")
            )
        end, heights = maxima(self.lanes(sets), False)
        return {"first": piece[0], "statistics": self._programs[0](end.x, *sets.arrays)[0] + 0 * heights}


def goodness_of(setup: Setup, maximum: Maximum, toys: Toys | None) -> Goodness:
    density, box, x = Experiment.of(setup.density).density, setup.box, maximum.x
    if not isinstance(density.target.subject, Likelihood):
        raise InputError(f"goodness of fit needs the fit of a likelihood, and `{density.name}` is not one")
    problems = [problem for problem in problems_of(maximum, setup.coordinates) if problem.kind != "at_bound"]
    if "unfinished" in maximum.causes or not np.isfinite(maximum.value):
        raise FitError(problems)
    theta = density.coordinates.theta
    beside = box.towards(
        x, x + box.free * 1e-3 * np.maximum(np.abs(x), 1) * np.random.default_rng(0).normal(size=(4, x.size))
    )
    deviances, counts = Batched([theta], _cells(density.terms, theta), "numpy")(np.vstack([x, beside]))
    # An empty bin, or the auxiliary measurement of a fixed parameter, agrees by construction and tests nothing.
    counted = np.asarray(~(np.abs(deviances) < 1e-20).all(axis=0))
    deviance, freedom = float(deviances[0].sum()), int(counted.sum() - box.free.sum())
    if toys is not None:
        recipe = Recipe.of(setup)
        recipe = replace(recipe, choices=replace(recipe.choices, start=np.nan * recipe.choices.start))
        job = _DevianceJob(recipe, setup.coordinates.to_model(x[None])[0], toys.seed, counted=counted)
        found = toys.gathered(job)
        p_value = float(share_above(found, deviance))
        problems += failures(found, p_value, ())
        method = f"{toys.count:,} toys"
        return Goodness(
            method=method,
            deviance=deviance,
            degrees_of_freedom=freedom,
            p_value=p_value,
            toys=found,
            problems=tuple(problems),
        )
    if freedom < 1:
        message = "there are no more observations than parameters, so nothing is left to test the fit with."
        problems.append(Problem("not_identified", (), message))
    elif (few := int((counts[0, counted] < _FEW_COUNTS).sum())) > 0.2 * counted.sum() or few > 0.5 * freedom:
        message = (
            f"{few} of {counted.sum()} cells expect fewer than {_FEW_COUNTS:g} counts, "
            "so the deviance need not follow a chi-square; use `toys`."
        )
        problems.append(Problem("poor_approximation", (), message))
    p_value = float(chdtrc(freedom, deviance)) if freedom > 0 else math.nan
    return Goodness(
        method="asymptotic", deviance=deviance, degrees_of_freedom=freedom, p_value=p_value, problems=tuple(problems)
    )
