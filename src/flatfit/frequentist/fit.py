"""`fit`: the maximum of a likelihood or a posterior, with its errors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatfit.arguments import Model, Setup, Values, prepare
from flatfit.frequentist.profile import Interval, Profile, interval_of, profile_of
from flatfit.objective.base import Array
from flatfit.problems import warn_of
from flatfit.results import Result, Table
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.wording import problems_of
from flatppl.executors.numpy_executor import Backend


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Result):
    """The maximum in model coordinates, without a Jacobian. Errors are from the inverse Hessian there."""

    target: str
    method: str
    values: Mapping[str, Any]
    errors: Mapping[str, Any]
    #: The height of the maximum, all constants included.
    logdensity: float
    #: A label for each row of `covariance` and `correlation`.
    names: tuple[str, ...]
    covariance: Array
    correlation: Array
    #: The conditional modes of the hidden draws, and their errors.
    latents: Mapping[str, Any]
    latent_errors: Mapping[str, Any]
    #: For each data column of text, the labels that 1, 2, ... stand for.
    codings: Mapping[str, tuple[str, ...]]
    _setup: Setup
    _maximum: Maximum

    def interval(self, name: str, level: float = 0.95) -> Interval:
        """The profile-likelihood interval of a parameter, or of one element such as "beta[2]"."""
        result = interval_of(self._setup, self._maximum, name, level, fit_at)
        warn_of(result.problems)
        return result

    def profile(self, name: str, points: Any = 21) -> Profile:
        """The log density, maximised over the others, at `points`: values, or how many to spread over 3 errors."""
        result = profile_of(self._setup, self._maximum, name, points, fit_at)
        warn_of(result.problems)
        return result

    def table(self) -> Table:
        coordinates, maximum = self._setup.coordinates, self._maximum
        marks = dict.fromkeys(coordinates.labels_of(np.flatnonzero(~self._setup.box.free)), "fixed")
        marks |= {label: problem.kind for problem in self.problems for label in problem.parameters}
        columns = {
            "parameter": self.names,
            "value": coordinates.reported(maximum.x, maximum.limit),
            "error": np.sqrt(self.covariance.diagonal()),
            **({"note": [marks.get(label, "") for label in self.names]} if marks else {}),
        }
        verdict = "ok" if self.ok else "NOT OK"
        notes = [
            f"{name}: "
            + ", ".join(f"{code} = {label}" for code, label in enumerate(labels[:30], 1))
            + ", ..." * (len(labels) > 30)
            for name, labels in self.codings.items()
        ]
        title = f"Maximum of {self.target} ({self.method}): {verdict}, log density {self.logdensity:.4f}"
        return Table(title, columns, {"value": "error", "error": "error"}, notes)  # type: ignore[arg-type]


def fit_at(setup: Setup, maximum: Maximum) -> Fit:
    coordinates = setup.coordinates
    covariance = coordinates.model_covariance(maximum.x[None], maximum.covariance[None])[0]
    errors = np.sqrt(covariance.diagonal())
    with np.errstate(all="ignore"):
        correlation = covariance / np.outer(errors, errors)
    latents, latent_errors = setup.objective.latents(maximum.x, maximum.covariance)
    return Fit(
        target=setup.density.name,
        method=setup.objective.method,
        values=coordinates.named(coordinates.reported(maximum.x, maximum.limit)),
        errors=coordinates.named(errors),
        logdensity=maximum.value,
        names=coordinates.labels,
        covariance=covariance,
        correlation=np.where(np.outer(errors, errors) == 0, np.eye(errors.size), correlation),
        latents=latents,
        latent_errors=latent_errors,
        codings=dict(setup.codings),
        problems=tuple(problems_of(maximum, coordinates)),
        _setup=setup,
        _maximum=maximum,
    )


def fit(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    search: bool | None = None,
    integrate: str = "auto",
    reml: bool = False,
    backend: Backend = None,
) -> Fit:
    """The maximum of a model's likelihood or posterior, or of a JAX function.

    Other maxima are searched for unless every parameter has a start or the form of the density rules
    them out; `search` overrides that. `backend` is "numpy" or "jax", and by default follows the work.
    """
    setup = prepare(
        model,
        target,
        data=data,
        start=start,
        fixed=fixed,
        bounds=bounds,
        integrate=integrate,
        reml=reml,
        backend=backend,
    )
    result = fit_at(*setup.solve(search))
    warn_of(result.problems)
    return result
