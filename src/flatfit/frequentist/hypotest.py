"""`hypotest` and `significance`: tests of one value of a parameter of interest."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatfit.arguments import Model, Values, prepare
from flatfit.frequentist import asymptotics
from flatfit.frequentist.asymptotics import BAND
from flatfit.frequentist.ratio import Ratio, statistic_of
from flatfit.objective.base import Array
from flatfit.problems import InputError, Problem, listed, warn_of
from flatfit.provenance import recorded
from flatfit.results import Result, Table
from flatppl.executors.numpy_executor import Backend
lazy from flatfit.display import frequentist_plots
lazy from flatfit.frequentist.calibration import Toys, failures, share_above

STATISTICS = ("qtilde", "q", "q0", "t")
BAND_LABELS = tuple(f"expected {shift:+} sigma" if shift else "expected median" for shift in BAND)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HypoTest(Result):
    """`cls`, `clsb` and `clb` belong to the statistics for upper limits, "qtilde" and "q", and are otherwise NaN."""

    poi: str
    #: The tested value; for "q0", which tests `null`, the signal that `expected` assumes.
    value: float
    null: float
    statistic: str
    #: Whether the estimate was kept from going below `null`.
    is_bounded: bool = True
    method: str
    #: The estimate of the parameter of interest, and the statistic on the observed data.
    best: float
    observed: float
    p_value: float
    cls: float
    clsb: float
    clb: float
    #: CLs, or for "q0" and "t" the p-value, for an estimate from -2 to +2 standard errors off its true value.
    expected: Array
    #: The root of the statistic on the Asimov data. NaN with toys.
    separation: float = math.nan
    #: The statistic of each toy, under `value` and under `null`.
    signal_toys: Array | None = None
    background_toys: Array | None = None

    @property
    def is_for_limits(self) -> bool:
        return self.statistic in ("qtilde", "q")

    def table(self) -> Table:
        name, seen = ("CLs", self.cls) if self.is_for_limits else ("p-value", self.p_value)
        tested = self.null if self.statistic == "q0" else self.value
        note = f"{self.statistic} = {self.observed:.5g}, best {self.poi} = {self.best:.5g}"
        note += f", CLs+b = {self.clsb:.4g}, CLb = {self.clb:.4g}" * self.is_for_limits
        columns = {"data": ["observed", *BAND_LABELS], name: [seen, *self.expected]}
        return Table(f"Test of {self.poi} = {tested:g} ({self.method})", columns, notes=[note])

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        """The distribution of the statistic under both hypotheses, and its observed value."""
        return frequentist_plots.test(self, ax, **figure)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Significance(Result):
    """In standard deviations. `expected` is the median for a signal of the size `test.value`."""

    poi: str
    method: str
    observed: float
    expected: float
    p_value: float
    test: HypoTest

    def table(self) -> Table:
        columns = {
            "data": ["observed", f"expected for {self.poi} = {self.test.value:g}"],
            "significance": [self.observed, self.expected],
            "p-value": [self.p_value, float(self.test.expected[2])],
        }
        return Table(f"Significance of {self.poi} > {self.test.null:g} ({self.method})", columns)

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        return self.test.plot(ax, **figure)


def asymptotic_p_values(statistic: str, q: float, a: float, is_bounded: bool) -> dict[str, Any]:
    tail, found = asymptotics.tail, dict.fromkeys(("cls", "clsb", "clb"), math.nan)
    if statistic == "q0":
        return {
            **found,
            "p_value": tail(math.sqrt(q)),
            "expected": np.array([tail(np.maximum(a + n, 0)) for n in BAND]),
        }
    if statistic == "t":
        expected = [asymptotics.expected_two_sided_p(shift, a, is_bounded) for shift in BAND]
        return {**found, "p_value": asymptotics.two_sided_p(q, a, is_bounded), "expected": np.array(expected)}
    deficit = asymptotics.deficit(q, a, is_bounded)
    found = {"cls": asymptotics.cls(deficit, a), "clsb": tail(deficit + a), "clb": tail(deficit)}
    return {**found, "p_value": found["clsb"], "expected": np.array([asymptotics.cls(-shift, a) for shift in BAND])}


def _observed(ratio: Ratio, statistic: str, value: float) -> float:
    tested, best = ratio.null if statistic == "q0" else value, ratio.observed.best
    if not statistic_of(statistic, 1.0, best, tested):
        return 0.0
    return float(
        ratio.observed.ratio(ratio.background if tested == ratio.null else ratio.on_observed(np.array([tested])))[0]
    )


def _asymptotic(ratio: Ratio, statistic: str, value: float) -> dict[str, Any]:
    q, a = _observed(ratio, statistic, value), math.nan
    ratio.require_regular_background()
    if statistic == "t" and value == ratio.null:
        a = 0.0
    elif ratio.has_asimov or statistic in ("qtilde", "q") or (statistic == "t" and ratio.is_bounded):
        is_discovery = statistic == "q0"
        curve = ratio.asimov_about(ratio.drawable(ratio.conditional(value))) if is_discovery else ratio.asimov
        if not is_discovery:  # the same fit to the observed data is the best start
            curve.suggest(ratio.observed.known[ratio.observed.known[:, ratio.index] == value])
        a = math.sqrt(curve.ratio(ratio.on_asimov(np.array([ratio.null if is_discovery else value]), curve))[0])
        ratio.check_precision(curve)
    found = asymptotic_p_values(statistic, q, a, ratio.is_bounded)
    return {**found, "observed": q, "separation": a, "method": ratio.method}


def by_toys(ratio: Ratio, statistic: str, value: float, toys: Toys, is_scan: bool = False) -> dict[str, Any]:
    ratio.prepare_for_toys()
    q, tested = _observed(ratio, statistic, value), ratio.null if statistic == "q0" else value
    points = {"signal": ratio.drawable(ratio.conditional(value)), "background": ratio.drawable(ratio.background)}
    signal, background = (toys.statistics(ratio, statistic, tested, x, stream) for stream, x in points.items())
    reference, other = (background, signal) if statistic == "q0" else (signal, background)
    shares = [asymptotics.tail(-shift if statistic == "q0" else shift) for shift in BAND]
    fitted = other[~np.isnan(other)]
    seen = np.array(
        [q, *(np.quantile(fitted, shares, method="inverted_cdf") if fitted.size else np.nan * np.array(BAND))]
    )
    p, clb = share_above(reference, seen), share_above(background, seen)
    found = {**dict.fromkeys(("cls", "clsb", "clb"), math.nan), "expected": p[1:]}
    if statistic in ("qtilde", "q"):
        cls = np.minimum(p / np.where(clb > 0, clb, np.nan), 1.0)
        found = {"cls": float(cls[0]), "clsb": float(p[0]), "clb": float(clb[0]), "expected": cls[1:]}
    for problem in failures(np.concatenate([signal, background]), p[0], (ratio.name,)):
        ratio.report(problem)
    if not is_scan and (p[0] == 0 or (clb[0] == 0 and statistic in ("qtilde", "q"))):
        message = (
            f"none of {toys.count:,} toys is as extreme as the data, "
            f"so the p-value is only known to be below about {3 / toys.count:.1g}. Draw more."
        )
        ratio.report(Problem("poor_approximation", (ratio.name,), message))
    method = f"{toys.count:,} toys"
    return {
        **found,
        "observed": q,
        "p_value": float(p[0]),
        "method": method,
        "signal_toys": signal,
        "background_toys": background,
    }


def toys_for(count: int | None, seed: int, executor: Any) -> Toys | None:
    if count is None:
        return None
    return Toys(count, seed, executor)


def test_of(ratio: Ratio, statistic: str, value: float, toys: Toys | None) -> HypoTest:
    ratio.require_inside(value)
    if statistic != "t" and not value > ratio.null:
        raise InputError(f"`value` must be above that of the background hypothesis, {ratio.null:g}; it is {value:g}")
    found = ratio.settled(
        lambda: by_toys(ratio, statistic, value, toys) if toys else _asymptotic(ratio, statistic, value)
    )
    if math.isnan(found["cls" if statistic in ("qtilde", "q") else "p_value"]) and not ratio.problems:
        message = f"the model gives the data, or the Asimov data, no finite density at `{ratio.name}` = {value:g}."
        ratio.report(Problem("no_finite_start", (ratio.name,), f"{message} Test a value at which it is valid."))
    return HypoTest(
        poi=ratio.name,
        value=float(value),
        null=ratio.named_null,
        statistic="qtilde" if statistic == "q" and ratio.is_bounded else statistic,
        is_bounded=ratio.is_bounded,
        best=ratio.observed.best,
        problems=tuple(ratio.problems),
        **found,
    )


def require_statistic(statistic: str, choices: tuple[str, ...] = STATISTICS) -> None:
    if statistic not in choices:
        raise InputError(f"`statistic` must be one of {listed(choices)}, not {statistic!r}")


@recorded
def hypotest(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    poi: str | None = None,
    value: float = 1.0,
    null: float = 0.0,
    statistic: str = "qtilde",
    toys: int | None = None,
    seed: int = 0,
    search: bool | None = None,
    integrate: str = "auto",
    executor: Any = None,
    backend: Backend = None,
) -> HypoTest:
    """Tests `poi` = `value` against the background hypothesis `poi` = `null`.

    `statistic` is "qtilde" or "q" for CLs, "q0" for a discovery, or the two-sided "t". Its distribution is the
    asymptotic one, or that of `toys` toys under each hypothesis, drawn at the conditional fits to the observed data.
    """
    require_statistic(statistic)
    setup = prepare(
        model, target, data=data, start=start, fixed=fixed, bounds=bounds, integrate=integrate, backend=backend
    )
    ratio = Ratio(setup, poi, null, statistic == "qtilde", bounds, search)
    result = test_of(ratio, statistic, value, toys_for(toys, seed, executor))
    warn_of(result.problems)
    return result


@recorded
def significance(model: Model, target: str | None = None, **options: Any) -> Significance:
    """How strongly the data reject `poi` = `null` in favour of a larger value. The options are those of `hypotest`."""
    test = hypotest(model, target, statistic="q0", **options)
    is_asymptotic = test.signal_toys is None
    return Significance(
        poi=test.poi,
        method=test.method,
        observed=math.sqrt(test.observed) if is_asymptotic else float(np.maximum(asymptotics.sigmas(test.p_value), 0)),
        expected=test.separation if is_asymptotic else float(np.maximum(asymptotics.sigmas(test.expected[2]), 0)),
        p_value=test.p_value,
        test=test,
        problems=test.problems,
    )
