"""Toys and batched fits against single fits and closed forms."""

import json

import numpy as np
import pytest
from physics_models import LINE, PEAK, SAMPLE, counting, gaussian, imported, line_data
from scipy import stats

import flatfit
import flatppl

TRUTH = {"mu": 1.0, "b": 50.0}


def same_as_fit(fits, row, fit):
    assert fits.logdensity[row] == pytest.approx(fit.logdensity, abs=1e-5)
    for name, error in fit.errors.items():
        np.testing.assert_allclose(
            fits.values[name][row], fit.values[name], atol=1e-3 * np.nan_to_num(error).max() + 1e-9
        )
        np.testing.assert_allclose(fits.errors[name][row], error, rtol=0.01)


def test_auxiliary_measurements_fluctuate():
    found = flatfit.toys(gaussian(), truth={"mu": 1.0, "b": 2.0}, n=4000)
    assert found.ok.all() and not found.problems
    for name, law in (("mu", stats.norm(1, 0.5)), ("b", stats.norm(2, 0.3))):
        assert stats.kstest(found.values[name], law.cdf).pvalue > 0.01
        np.testing.assert_allclose(found.errors[name], law.std())


def test_a_toy_is_fitted_as_its_data_would_be():
    module, found = counting(), flatfit.toys(counting(), truth=TRUTH, n=40, seed=3)
    on_bound = np.flatnonzero(found.flags["at_bound"])
    assert (found.values["mu"][on_bound] == 0).all() and f"in {on_bound.size} of 40" in found.problems[0].message
    for number in (0, 39, int(on_bound[0])):
        (data,) = flatfit.toy_data(module, truth=TRUTH, number=number, seed=3)
        same_as_fit(found, number, flatfit.fit(module, data={"n_seen": data["n"], "b_seen": data["aux"]}))


def test_runs_split_and_merge():
    module = counting()
    whole = flatfit.toys(module, truth=TRUTH, n=2100, seed=5)
    late, early = (flatfit.toys(module, truth=TRUTH, first=a, n=b - a, seed=5) for a, b in ((700, 2100), (0, 700)))
    merged = late.merge(early)
    np.testing.assert_allclose(merged.values["mu"], whole.values["mu"], atol=1e-12)
    assert merged.problems == whole.problems and (merged.index == np.arange(2100)).all()
    with pytest.raises(flatfit.InputError, match="share some toys"):
        whole.merge(early)
    with pytest.raises(flatfit.InputError, match="same model, truth, seed"):
        early.merge(flatfit.toys(module, truth=TRUTH, first=700, n=5, seed=6))


def test_unbinned_toys_differ_in_length():
    module, truth = flatppl.flatppl(PEAK), {"s": 40.0, "b": 60.0}
    found = flatfit.toys(module, truth=truth, n=3000)
    counts = found.values["s"] + found.values["b"]  # an extended fit returns the number of events
    np.testing.assert_allclose(counts, counts.round(), atol=0.01)
    assert found.ok.all() and (counts.mean(), counts.std()) == pytest.approx((100, 10), abs=0.6)
    for number in (int(counts.argmin()), int(counts.argmax())):
        (events,) = flatfit.toy_data(module, truth=truth, number=number)
        same_as_fit(found, number, flatfit.fit(module, data={"events": events}, start=truth))


PROCESSES = {
    "one component": ("reals", "functionof(PoissonProcess(weighted(s, Normal(m, 1.0))))", "events"),
    "a table": (
        "cartprod(x = reals, y = reals)",
        "functionof(PoissonProcess(weighted(s, joint(x = Normal(m, 1.0), y = Normal(0.0, 2.0)))))",
        "events",
    ),
    "two processes and a measurement": (
        "reals",
        "kernelof(record(e = e, a = a, f = f), s = s, m = m)",
        "record(f = others, e = events, a = 0.0)",
    ),
}


@pytest.mark.parametrize("name", PROCESSES)
def test_padding_has_no_weight(name):
    event, kernel, observed = PROCESSES[name]
    module = flatppl.flatppl(f"""
n = external(posintegers)
k = external(posintegers)
events = external(cartpow({event}, n))
others = external(cartpow(reals, k))
s = elementof(posreals)
m = elementof(reals)
e ~ PoissonProcess(weighted(s, Normal(m, 1.0)))
f ~ PoissonProcess(weighted(0.2 * s, Normal(0.0, 1.0)))
a ~ Normal(1.0, 1.0)
L = likelihoodof({kernel}, {observed})
""")
    truth, sets = {"s": 90.0, "m": 1.0}, []
    found = flatfit.toys(module, truth=truth, n=3)
    for number in range(3):
        (data,) = flatfit.toy_data(module, truth=truth, number=number)
        sets.append({"events": data["e"], "others": data["f"]} if "two" in name else {"events": data})
    many = flatfit.fit_many(module, datasets=sets, start=truth)
    for row, data in enumerate(sets):
        fit = flatfit.fit(module, data=data, start=truth)
        same_as_fit(many, row, fit)
        assert found.values["s"][row] == pytest.approx(fit.values["s"], abs=0.01)


def test_a_toy_longer_than_the_padding(monkeypatch):
    from flatfit.frequentist.generation import Generator

    options = {"truth": {"s": 40.0, "b": 60.0}, "n": 12}
    usual, start = flatfit.toys(flatppl.flatppl(PEAK), **options), Generator.__init__

    def cramped(self, *args):
        start(self, *args)
        self.capacity = 96

    monkeypatch.setattr(Generator, "__init__", cramped)
    np.testing.assert_allclose(flatfit.toys(flatppl.flatppl(PEAK), **options).values["s"], usual.values["s"], atol=1e-8)


def test_toys_without_events():
    found = flatfit.toys(flatppl.flatppl(PEAK), truth={"s": 1.0}, fixed={"b": 0.5}, n=60)
    empty = np.isclose(found.logdensity, -0.5)
    assert found.ok.all() and 5 < empty.sum() < 25 and (found.values["s"][empty] == 0).all()


def test_intervals_cover():
    module, count = counting(40.0), 150
    covered = 0
    for number in range(count):
        (data,) = flatfit.toy_data(module, truth=TRUTH, number=number)
        fit = flatfit.fit(module, data={"n_seen": data["n"], "b_seen": data["aux"]}, start=TRUTH)
        interval = fit.interval("mu", level=0.68)
        covered += interval.low < 1 < interval.high
    assert covered / count == pytest.approx(0.68, abs=3 * np.sqrt(0.68 * 0.32 / count))


def test_the_toys_of_a_file_start_from_its_values():
    found = flatfit.toys(imported(4.0), n=2000)
    assert found.ok.all() and found.truth["mu"] == 1
    for name in ("mu", "theory", "few"):
        pulls = (found.values[name] - found.truth[name]) / found.errors[name]
        np.testing.assert_allclose(pulls.std(axis=0), 1, atol=0.15)


def test_a_fixed_value_may_differ_from_the_truth():
    found = flatfit.toys(gaussian(), truth={"mu": 1.0, "b": 2.0}, fixed={"b": 1.0}, n=500)
    assert found.values["mu"].mean() == pytest.approx(2.0, abs=0.06) and (found.errors["b"] == 0).all()


def test_toys_with_hidden_draws():
    module = flatppl.flatppl("""
seen = external(cartpow(nonnegintegers, 30))
m = elementof(reals)
u ~ iid(Normal(0.0, 0.4), 30)
y ~ Poisson.(exp.(m .+ u))
L = likelihoodof(kernelof(y, m = m), seen)
""")
    found = flatfit.toys(module, truth={"m": 2.0}, n=4)
    (seen,) = flatfit.toy_data(module, truth={"m": 2.0}, number=3)
    fit = flatfit.fit(module, data={"seen": seen})
    assert found.ok.all() and found.values["m"][3] == pytest.approx(fit.values["m"], abs=1e-3)


def test_many_regressions_of_several_lengths():
    sets = [line_data(n, seed) for seed, n in enumerate([12, 12, 5, 12, 12, 30, 30, 30])]
    sets[1]["x"] = sets[1]["x"] ** 2
    found = flatfit.fit_many(flatppl.flatppl(LINE), datasets=sets)
    for row, data in enumerate(sets):
        (b, a), covariance = np.polyfit(data["x"], data["seen"], 1, cov="unscaled")
        got = [found.values["a"][row], found.values["b"][row], found.errors["b"][row]]
        np.testing.assert_allclose(got, [a, b, 0.5 * np.sqrt(covariance[0, 0])], rtol=1e-8)


def test_many_unbinned_sets_of_any_length():
    module, rng, start = flatppl.flatppl(PEAK), np.random.default_rng(0), {"s": 20.0, "b": 20.0}
    sets = [{"events": np.append(rng.normal(5, 0.7, n), rng.uniform(0, 10, n))} for n in (8, 40, 45, 150, 700)]
    found = flatfit.fit_many(module, datasets=sets, start=start)
    for row, data in enumerate(sets):
        same_as_fit(found, row, flatfit.fit(module, data=data, start=start))


def test_a_failed_fit_is_counted_and_kept():
    sets = [{"seen": seen} for seen in ([1.0, 2, 4], [3.0, 3, 3], [0.0, 1, 2], [5.0, 5, 5])]
    with pytest.warns(flatfit.FitWarning, match="in 2 of 4 fits. In number 1"):
        found = flatfit.fit_many(flatppl.flatppl(SAMPLE.format(n=3)), datasets=sets, start={"mu": 1.0, "sigma": 1.0})
    assert found.ok.tolist() == [True, False, True, False] and found.flags["unbounded"].sum() == 2
    assert np.isnan(found.errors["mu"][1]) and found.values["mu"][2] == pytest.approx(1.0, abs=1e-3)
    assert json.loads(found.to_json())["ok"] == found.ok.tolist() and found.to_frame().shape == (4, 7)


def test_an_impossible_data_set_does_not_end_the_batch():
    module = flatppl.flatppl("""
seen = external(reals)
rate = elementof(posreals)
L = likelihoodof(functionof(Exponential(rate)), seen)
""")
    with pytest.warns(flatfit.FitWarning, match="no_finite_start"):
        found = flatfit.fit_many(module, datasets=[{"seen": x} for x in (2.0, -1.0, 4.0)])
    np.testing.assert_allclose(found.values["rate"], [0.5, np.nan, 0.25], rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": {"mu": 1.0}}, "no value for `b`"),
        ({"truth": {"mu": -1.0, "b": 5.0}}, "true value of `mu` is outside"),
        ({"n": 0}, "`n` must be an integer"),
        ({"seed": -1}, "`seed` must be an integer"),
        ({"executor": 4}, "`executor` must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(flatfit.InputError, match=message):
        flatfit.toys(counting(), **{"truth": TRUTH, "n": 3, **options})


def test_toys_need_the_covariates():
    module = flatppl.flatppl(LINE)
    with pytest.raises((flatfit.InputError, flatppl.CompilationError), match="`n`"):
        flatfit.toys(module, truth={"a": 1.0, "b": 2.0})
    found = flatfit.toys(module, data={"x": np.arange(9.0)}, truth={"a": 1.0, "b": 2.0}, n=500)
    assert found.values["b"].std() == pytest.approx(0.5 / np.sqrt(60), rel=0.1)


def test_a_bad_data_set_is_named():
    with pytest.raises(flatfit.InputError, match="data set 1: "):
        flatfit.fit_many(flatppl.flatppl(LINE), datasets=[line_data(), {"x": [1.0, 2.0]}])
