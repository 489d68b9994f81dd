"""`posterior`: draws by the cheapest method that passes its own check."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatfit.arguments import Model, Values, prepare
from flatfit.bayesian import computed
from flatfit.bayesian.draws import Draws
from flatfit.bayesian.evidence import Evidence, evidence_from
from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.hidden import free_density, marginal_problems
from flatfit.bayesian.modes import Landscape, nearest_mode
from flatfit.bayesian.routes import Routes
from flatfit.bayesian.survey import survey
from flatfit.bayesian.weights import generator
from flatfit.objective.base import Array
from flatfit.problems import InputError, require_choice, require_extra, warn_of, whole_number
from flatfit.provenance import recorded
from flatfit.results import Result, Table
from flatppl.errors import suggestion
from flatppl.executors.numpy_executor import Backend
from flatppl.target import flat_labels
lazy from flatfit.display.bayesian_plots import corner, predictive_check
lazy from flatfit.display.figures import Destination

METHODS = ("auto", "grid", "importance", "nested", "nuts")
_USUAL_SIZE, _LEAST_SIZE, _MOST_SIZE = 2000, 100, 10**6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Summary(Result):
    """Each array has an entry for each of `names`."""

    target: str
    method: str
    names: tuple[str, ...]
    mean: Array
    sd: Array
    #: The Monte Carlo standard error of `mean`, and the effective sample size that it follows from.
    mc_error: Array
    ess: Array
    q05: Array
    q50: Array
    q95: Array
    _posterior: Posterior

    def table(self) -> Table:
        posterior = self._posterior
        numbers = {"mean": self.mean, "sd": self.sd, "5%": self.q05, "50%": self.q50, "95%": self.q95}
        columns = {"parameter": self.names, **numbers, "mc_error": self.mc_error, "ess": np.round(self.ess)}
        checks = {"Pareto k": posterior.pareto_k, "R-hat": posterior.r_hat}
        notes = [f"{len(posterior._draws.points):,} draws"]
        notes += [f"{name} {value:.3f}" for name, value in checks.items() if math.isfinite(value)]
        if len(posterior.mode_masses) > 1:
            notes.append("modes with masses " + ", ".join(f"{mass:.2g}" for mass in posterior.mode_masses[:12]))
        title = f"Posterior of {self.target} ({self.method}): {'ok' if self.ok else 'NOT OK'}"
        return Table(title, columns, dict.fromkeys(numbers, "sd") | {"mc_error": "mc_error"}, ["; ".join(notes)])

    def plot(self, ax: Any = None, *, width: float | None = None, path: Destination = None) -> Any:
        """The corner plot of the draws."""
        return self._posterior.plot(ax, width=width, path=path)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Posterior(Result):
    target: str
    #: "grid", "importance", "nested" or "nuts".
    method: str
    #: Equally weighted, along the first axis: the parameters, and then the computed bindings.
    draws: Mapping[str, Array]
    #: The least effective sample size of the bulk of any parameter.
    ess: float
    #: NaN where the method has no such check.
    pareto_k: float
    r_hat: float
    divergences: int
    #: The share of the draws that belongs to each mode.
    mode_masses: Array
    _density: FreeDensity
    _landscape: Landscape
    _draws: Draws

    def derived(self, name: str) -> Array:
        """The draws of a computed binding, also of one that is too large to be among `draws`."""
        return computed.Computed(self._density.setup).one(name, self._density.to_box(self._draws.points))

    def columns(self, names: Sequence[str] | str | None = None) -> dict[str, Array]:
        """The draws of single numbers, by flat label. By default those of the parameters."""
        if names is None:
            names = [parameter.name for parameter in self._density.coordinates.parameters]
        found: dict[str, Array] = {}
        for name in [names] if isinstance(names, str) else names:
            whole = name if name in self.draws else name.split("[")[0]
            array = np.asarray(self.draws[whole] if whole in self.draws else self.derived(whole))
            array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array.astype(float)
            own = dict(zip(flat_labels(whole, array.shape[1:]), array.reshape(len(array), -1).T, strict=True))
            if name != whole and (name := name.replace(" ", "")) not in own:
                raise InputError(f"`{whole}` has no element `{name}`{suggestion(name, own)}; they count from 1")
            found |= own if name == whole else {name: own[name]}
        return found

    @recorded
    def summary(self, names: Sequence[str] | str | None = None) -> Summary:
        """Of the parameters, or of any parameters, computed bindings and elements that `names` lists."""
        columns = self.columns(names)
        if not columns:
            raise InputError("`names` must list at least one parameter or computed binding")
        values = np.array(list(columns.values())).T
        with np.errstate(invalid="ignore"):
            is_fixed = np.ptp(values, axis=0) == 0
            sd = np.where(is_fixed, 0.0, values.std(axis=0, ddof=1))
            sizes = np.where(is_fixed, len(values), self._draws.effective_sizes(values))
            mean, quantiles = values.mean(axis=0), np.quantile(values, [0.05, 0.5, 0.95], axis=0)
        return Summary(
            target=self.target,
            method=self.method,
            names=tuple(columns),
            mean=mean,
            sd=sd,
            mc_error=sd / np.sqrt(sizes),
            ess=sizes,
            q05=quantiles[0],
            q50=quantiles[1],
            q95=quantiles[2],
            problems=self.problems,
            _posterior=self,
        )

    def table(self) -> Table:
        return self.summary().table()

    def predictive(self, n: int | None = None, seed: int = 0) -> dict[str, Any]:
        """New observations, by name: one set for each draw, or for `n` draws spread evenly among them."""
        points = self._draws.points
        if n is not None:
            points = points[np.linspace(0, len(points) - 1, whole_number(n, "n", 1, len(points))).astype(int)]
        return computed.predictive(self._density.setup, self._density.to_box(points), seed)

    @recorded
    def evidence(self, seed: int = 0) -> Evidence:
        """By bridge sampling from these draws."""
        result = evidence_from(self._density, self._landscape, self._draws, generator(seed), must_bridge=True)
        warn_of(result.problems)
        return result

    def to_arviz(self, predictive: bool = False) -> Any:
        """With the observed data and, if asked, predictive draws. Independent draws are dealt into four chains."""
        arviz = require_extra("arviz", "arviz", "`to_arviz`")
        draws, chains = self._draws, self._draws.chains or 4
        # Copies of one point stay together, so that ArviZ sees that they are not independent.
        order = np.arange(len(draws.points)) if draws.origins is None else _grouped(draws.origins)
        order = order[: len(order) // chains * chains].reshape(chains, -1)

        def dealt(arrays: Mapping[str, Any]) -> dict[str, Array]:
            return {name: array[order] for name, array in arrays.items() if isinstance(array, np.ndarray)}

        groups = {"posterior": dealt(self.draws)}
        if draws.is_divergent is not None:
            groups["sample_stats"] = dealt({"diverging": draws.is_divergent})
        if predictive:
            groups["posterior_predictive"] = dealt(self.predictive())
        if computed.has_observations(self._density.setup):
            groups["observed_data"] = computed.observed(self._density.setup)
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def plot(
        self,
        ax: Any = None,
        *,
        names: Sequence[str] | str | None = None,
        width: float | None = None,
        path: Destination = None,
    ) -> Any:
        """A corner plot, by default of the first parameters that vary."""
        columns = self.columns(self._density.labels() if names is None else names)
        return corner(columns, names is not None, ax, width, path)

    def plot_predictive(
        self, ax: Any = None, *, name: str | None = None, width: float | None = None, path: Destination = None
    ) -> Any:
        """The observed values among the predictive ones, by default for the first observation."""
        seen = computed.observed(self._density.setup)
        name = next(iter(seen)) if name is None else name
        require_choice("name", name, tuple(seen))
        count = int(np.clip(2**22 // max(1, seen[name].size), 20, min(1000, len(self._draws.points))))
        return predictive_check(name, seen[name], self.predictive(count)[name], ax, width, path)


def _grouped(origins: Array) -> Array:
    """An order that is as random as that of `origins`, but for equal ones being neighbours."""
    _, inverse = np.unique(origins, return_inverse=True)
    return np.argsort(generator(0).permutation(inverse.max() + 1)[inverse], kind="stable")


def posterior_of(
    density: FreeDensity, landscape: Landscape, method: str = "auto", ess: int = _USUAL_SIZE, seed: int = 0
) -> Posterior:
    draws = Routes(density, landscape, ess, generator(seed)).by(method)
    x, modes = density.to_box(draws.points), landscape.modes
    owners = nearest_mode(modes, draws.points) if len(modes) > 1 else np.zeros(len(x), int)
    return Posterior(
        target=density.setup.density.name,
        method=draws.method,
        draws=density.coordinates.named(density.coordinates.to_model(x)) | computed.Computed(density.setup).kept(x),
        ess=draws.bulk_size(),
        pareto_k=draws.pareto_k,
        r_hat=draws.r_hat,
        divergences=0 if draws.is_divergent is None else int(draws.is_divergent.sum()),
        mode_masses=np.bincount(owners, minlength=len(modes)) / len(x),
        problems=(*draws.problems, *marginal_problems(density, draws.points, ess)),
        _density=density,
        _landscape=landscape,
        _draws=draws,
    )


@recorded
def posterior(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    method: str = "auto",
    ess: int = _USUAL_SIZE,
    seed: int = 0,
    search: bool | None = None,
    integrate: str = "auto",
    backend: Backend = None,
) -> Posterior:
    """Draws from the target's density, given the `fixed` values and within `bounds`, with the effective size `ess`.

    A likelihood or a function has a flat prior. `method` is "grid", "importance", "nested", "nuts", or by default the
    cheapest of these that passes its check. An improper posterior raises `FitError`.
    """
    require_choice("method", method, METHODS)
    whole_number(ess, "ess", _LEAST_SIZE, _MOST_SIZE)
    setup = prepare(
        model, target, data=data, start=start, fixed=fixed, bounds=bounds, integrate=integrate, backend=backend
    )
    density = free_density(setup, search, may_join=True)
    result = posterior_of(density, survey(density, search), method, ess, seed)
    warn_of(result.problems)
    return result
