"""`evidence`: the integral of prior times likelihood, with a bound on its error."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatfit.arguments import Model, Values, prepare
from flatfit.bayesian.cubature import MOST_DIMENSIONS, affordable_boxes, cubature
from flatfit.bayesian.draws import Draws, bridge
from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.hidden import free_density
from flatfit.bayesian.modes import Landscape
from flatfit.bayesian.routes import Routes
from flatfit.bayesian.survey import survey
from flatfit.bayesian.weights import generator
from flatfit.problems import FitError, InputError, Problem, require_choice, warn_of
from flatfit.provenance import recorded
from flatfit.results import Result, Table
from flatppl.executors.numpy_executor import Backend
lazy from flatfit.bayesian.posterior import posterior_of
lazy from flatfit.display.figures import Destination

METHODS = ("auto", "quadrature", "importance", "nested", "bridge")
#: Quadrature that gets within this of the log evidence is as good as sampling would be. Past the second, neither is.
_GOOD_ERROR, _WORST_ERROR = 1e-2, 0.5
_WANTED, _HOPED = 2000, 20_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evidence(Result):
    target: str
    method: str
    #: NaN if the posterior is improper.
    log_evidence: float
    #: A bound on the error of `log_evidence`: quadrature's own, or three standard errors of a random estimate.
    error: float
    _density: FreeDensity
    _landscape: Landscape

    def table(self) -> Table:
        title = f"Evidence of {self.target} ({self.method}): {'ok' if self.ok else 'NOT OK'}"
        columns = {"log evidence": [self.log_evidence], "error": [self.error]}
        return Table(title, columns, {"log evidence": "error", "error": "error"})

    def plot(self, ax: Any = None, *, width: float | None = None, path: Destination = None) -> Any:
        """The corner plot of the posterior that was integrated."""
        return posterior_of(self._density, self._landscape).plot(ax, width=width, path=path)


def _result(
    density: FreeDensity, landscape: Landscape, method: str, estimate: tuple[float, float], *problems: Problem
) -> Evidence:
    value, error = estimate[0], estimate[1] + landscape.error
    if not problems and not error <= _WORST_ERROR:
        message = f"the log evidence is only known to within {error:.2g}. Try another `method`, or reparameterise."
        problems = (Problem("not_converged", density.labels(), message),)
    elif problems:  # an estimate that has failed its check does not know its error
        error = math.inf
    return Evidence(
        target=density.setup.density.name,
        method=method,
        log_evidence=float(value),
        error=float(error),
        problems=problems,
        _density=density,
        _landscape=landscape,
    )


def evidence_from(
    density: FreeDensity, landscape: Landscape, draws: Draws, rng: np.random.Generator, must_bridge: bool
) -> Evidence:
    if draws.evidence is not None and not must_bridge:
        return _result(density, landscape, draws.method.replace("nuts", "bridge"), draws.evidence, *draws.problems)
    return _result(density, landscape, "bridge", bridge(density.values, draws, landscape.modes, rng), *draws.problems)


def _evidence(density: FreeDensity, landscape: Landscape, method: str, rng: np.random.Generator) -> Evidence:
    size = density.size
    if method == "quadrature" and size > MOST_DIMENSIONS:
        raise InputError(f"quadrature takes at most {MOST_DIMENSIONS} parameters, and there are {size}")
    is_few = size <= MOST_DIMENSIONS and affordable_boxes(density) >= 2 * 4**size and (landscape.has_mode or size < 3)
    if landscape.improper is None and (method == "quadrature" or (method == "auto" and is_few)):
        estimate = cubature(density, landscape.modes)
        if method == "quadrature" or estimate[1] <= _GOOD_ERROR:
            return _result(density, landscape, "quadrature", estimate, *landscape.problems)
    must_bridge = method == "bridge"
    try:
        draws = Routes(density, landscape, _WANTED, rng, 0 if must_bridge else _HOPED).by(
            "auto" if must_bridge else method
        )
    except FitError as failure:
        return _result(density, landscape, "none", (math.nan, math.inf), *failure.problems)
    return evidence_from(density, landscape, draws, rng, must_bridge)


@recorded
def evidence(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    method: str = "auto",
    seed: int = 0,
    search: bool | None = None,
    integrate: str = "auto",
    backend: Backend = None,
) -> Evidence:
    """The log of the integral of the target's density over all parameters that are not fixed, within `bounds`.

    A likelihood or a function is integrated as it stands, which is a flat prior of density 1. Nothing is normalised
    again for `fixed` or `bounds`. `method` is "quadrature", "importance", "nested", "bridge", or by default the first
    of these that passes its check.
    """
    require_choice("method", method, METHODS)
    rng = generator(seed)
    setup = prepare(
        model, target, data=data, start=start, fixed=fixed, bounds=bounds, integrate=integrate, backend=backend
    )
    density = free_density(setup, search, may_join=True)
    result = _evidence(density, survey(density, search), method, rng)
    warn_of(result.problems)
    return result
