"""`fit`: the maximum of a likelihood or a posterior, with its errors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from flatfit.arguments import Model, Setup, Values, prepare
from flatfit.frequentist.profile import Interval, Profile, interval_of, profile_of
from flatfit.objective.base import Array
from flatfit.problems import InputError, listed, warn_of
from flatfit.provenance import recorded
from flatfit.results import Deferred, Result, Table
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.wording import problems_of
from flatppl.executors.numpy_executor import Backend
lazy from flatfit.display import frequentist_plots as plots
lazy from flatfit.display.latent_plots import caterpillar
lazy from flatfit.frequentist.comparison import panels
lazy from flatfit.frequentist.constraints import pulls_of
lazy from flatfit.frequentist.contour import Contour, contour_of
lazy from flatfit.frequentist.derived import Derived, derived_of
lazy from flatfit.frequentist.goodness import Goodness, goodness_of
lazy from flatfit.frequentist.hypotest import toys_for
lazy from flatfit.frequentist.impacts import Impacts, impacts_of
lazy from flatfit.frequentist.jobs import Resume

PLOTS = ("data", "pulls", "correlations", "trace", "latents")
R = TypeVar("R", bound=Result)


def _warned[R: Result](result: R) -> R:
    warn_of(result.problems)
    return result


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
    covariance: Deferred = Deferred()  # noqa: RUF009
    correlation: Deferred = Deferred()  # noqa: RUF009
    #: The conditional modes of the hidden draws, and their errors.
    latents: Mapping[str, Any]
    latent_errors: Mapping[str, Any]
    #: For each data column of text, the labels that 1, 2, ... stand for.
    codings: Mapping[str, tuple[str, ...]]
    _setup: Setup
    _maximum: Maximum
    _flat_errors: Array

    @recorded
    def interval(self, name: str, level: float = 0.95) -> Interval:
        """The profile-likelihood interval of a parameter, or of one element such as "beta[2]"."""
        result = interval_of(self._setup, self._maximum, name, level, fit_at)
        return _warned(replace(result, _fit=result.better_fit or self))

    @recorded
    def profile(self, name: str, points: Any = 21) -> Profile:
        """The log density, maximised over the others, at `points`: values, or how many to spread over 3 errors."""
        return _warned(profile_of(self._setup, self._maximum, name, points, fit_at))

    @recorded
    def contour(self, a: str, b: str, level: float = 0.95, points: int = 60) -> Contour:
        """The joint profile-likelihood region of two parameters, along `points` rays from the maximum."""
        return _warned(contour_of(self._setup, self._maximum, a, b, level, points, fit_at))

    @recorded
    def derived(self, name: str, data: Any = None) -> Derived:
        """The value and the error of a computed binding. With `data`, that is a prediction for those data."""
        return _warned(derived_of(self._setup, self._maximum, name, data))

    @recorded
    def impacts(self, poi: str | None = None, *, executor: Any = None, resume: Resume = None) -> Impacts:
        """The shifts of `poi` when each other parameter is held one pre-fit width, or one error, up and down."""
        return _warned(impacts_of(self._setup, self._maximum, poi, executor, resume))

    def pulls(self) -> dict[str, tuple[float, float]]:
        """For each constrained parameter, its distance from its constraint's centre and its error, in its widths."""
        return pulls_of(self._setup, self._maximum)

    @recorded
    def goodness_of_fit(self, toys: int | None = None, *, seed: int = 0, executor: Any = None) -> Goodness:
        """The deviance from the saturated model, with a p-value from the chi-square law or from `toys` toys."""
        return _warned(goodness_of(self._setup, self._maximum, toys_for(toys, seed, executor)))

    def plot(self, ax: Any = None, *, kind: str | None = None, **figure: Any) -> Any:
        """`kind` is "data", "pulls", "correlations", "trace" or "latents".

        By default the hidden draws if there are any, else the data, or if they cannot be drawn the correlations.
        """
        if kind not in (None, *PLOTS):
            raise InputError(f"`kind` must be one of {listed(PLOTS)}, not {kind!r}")
        if kind == "latents" or (kind is None and self.latents):
            return caterpillar(self.latents, self.latent_errors, ax, **figure)
        if kind == "pulls":
            return plots.pulls(self.pulls(), ax, **figure)
        if kind == "trace":
            heights = [height for _, height in self._maximum.path] or [self.logdensity]
            return plots.trace(np.array(heights), self.logdensity, ax, **figure)
        if kind != "correlations":
            try:
                found = panels(self._setup, self._maximum)
            except InputError:
                if kind == "data":
                    raise
            else:
                return plots.data(found, ax, **figure)
        free = np.flatnonzero(self._flat_errors != 0)
        return plots.correlations([self.names[at] for at in free], self.correlation[np.ix_(free, free)], ax, **figure)

    def table(self) -> Table:
        coordinates, maximum = self._setup.coordinates, self._maximum
        marks = dict.fromkeys(coordinates.labels_of(np.flatnonzero(~self._setup.box.free)), "fixed")
        marks |= {label: problem.kind for problem in self.problems for label in problem.parameters}
        columns = {
            "parameter": self.names,
            "value": coordinates.reported(maximum.x, maximum.limit),
            "error": self._flat_errors,
            **({"note": [marks.get(label, "") for label in self.names]} if marks else {}),
        }
        verdict = "ok" if self.ok else "NOT OK"
        title = f"Maximum of {self.target} ({self.method}): {verdict}, log density {self.logdensity:.4f}"
        return Table(title, columns, {"value": "error", "error": "error"})

    def plots(self) -> dict[str, Callable[..., Any]]:
        shown = {
            "data": ("The data and the fit", self._setup.module is not None and not self.latents),
            "latents": ("The hidden draws", bool(self.latents)),
            "pulls": ("Pulls of the constrained parameters", self._has_pulls()),
            "correlations": ("Correlations", 1 < np.count_nonzero(self._flat_errors) <= 400),
            "trace": ("The climb of the log density", not self.ok),
        }
        return {caption: partial(self.plot, kind=kind) for kind, (caption, suits) in shown.items() if suits}

    def _has_pulls(self) -> bool:
        try:
            return bool(self.pulls())
        except InputError:
            return False


def _correlation(covariance: Array, errors: Array) -> Array:
    scales = np.outer(errors, errors)
    with np.errstate(all="ignore"):
        return np.divide(covariance, scales, out=np.eye(errors.size), where=scales != 0)


def fit_at(setup: Setup, maximum: Maximum) -> Fit:
    coordinates = setup.coordinates
    covariance = maximum.covariance
    if not coordinates.is_identity:
        covariance = coordinates.model_covariance(maximum.x[None], covariance[None])[0]
    errors = np.sqrt(covariance.diagonal())
    latents, latent_errors = setup.objective.latents(maximum.x, maximum.covariance)
    return Fit(
        target=setup.density.name,
        method=setup.objective.method,
        values=coordinates.named(coordinates.reported(maximum.x, maximum.limit)),
        errors=coordinates.named(errors),
        logdensity=maximum.value,
        names=coordinates.labels,
        covariance=partial(np.asarray, covariance),
        correlation=partial(_correlation, covariance, errors),
        latents=latents,
        latent_errors=latent_errors,
        codings=dict(setup.codings),
        problems=tuple(problems_of(maximum, coordinates)),
        _setup=setup,
        _maximum=maximum,
        _flat_errors=errors,
    )


@recorded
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
    return _warned(fit_at(*setup.solve(search)))
