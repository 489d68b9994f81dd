"""Fits whose curvature is stored as a sparse matrix, against the dense one and a closed form."""

import tracemalloc

import numpy as np
import pytest

import flatfit
import flatppl
from flatfit.objective import staged
from flatfit.objective.structure import DENSE


def groups(count, levels="reals"):
    rng, n = np.random.default_rng(3), 4 * count
    group, x = np.arange(n) % count, rng.normal(size=n)
    y = rng.normal(1, 1, count)[group] + 0.5 * x + rng.normal(size=n)
    model = flatppl.flatppl(f"""
    group = external(cartpow(posintegers, {n})); x = external(cartpow(reals, {n})); y = external(cartpow(reals, {n}))
    level = elementof(cartpow({levels}, {count})); b = elementof(reals)
    L = likelihoodof(functionof(Normal.(level[group] .+ b .* x, 1.0)), y)""")
    return model.set(group=group + 1, x=x, y=y), x.reshape(4, -1), y.reshape(4, -1)


@pytest.mark.parametrize(("levels", "fixed"), [("reals", {}), ("nonnegreals", {"level[3]": 0.5})])
def test_sparse_equals_dense(levels, fixed, monkeypatch):
    sparse = flatfit.fit(groups(450, levels)[0], fixed=fixed)
    monkeypatch.setattr(staged, "_LARGEST_SPARSE_SHARE", 0)
    dense = flatfit.fit(groups(450, levels)[0], fixed=fixed)
    assert sparse._setup.objective.structure is not DENSE and dense._setup.objective.structure is DENSE
    assert sparse.problems == dense.problems
    for name in ("level", "b"):
        np.testing.assert_allclose(sparse.values[name], dense.values[name], atol=1e-8)
        np.testing.assert_allclose(sparse.errors[name], dense.errors[name])
    np.testing.assert_allclose(sparse.covariance, dense.covariance, atol=1e-12)
    np.testing.assert_allclose(flatfit.load_result(sparse.to_json()).correlation, dense.correlation, atol=1e-12)
    assert sparse.interval("b").high == pytest.approx(dense.interval("b").high, rel=1e-5)


def test_ten_thousand_parameters_need_no_square_matrix():
    model, x, y = groups(10_000)
    tracemalloc.start()
    fit = flatfit.fit(model)
    interval, peak = fit.interval("b", 0.682689492), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    spread = np.sum((x - x.mean(0)) ** 2)
    assert fit.ok and peak < 100e6
    assert fit.values["b"] == pytest.approx(np.sum((x - x.mean(0)) * y) / spread)
    assert interval.high - fit.values["b"] == pytest.approx(spread**-0.5, rel=1e-4)
    np.testing.assert_allclose(fit.errors["level"], np.sqrt(1 / 4 + x.mean(0) ** 2 / spread))


@pytest.mark.filterwarnings("ignore::flatfit.FitWarning")
@pytest.mark.parametrize("intercept", ["0.0", "elementof(reals)"])
def test_groups_without_counts_and_a_redundant_intercept(intercept, monkeypatch):
    count, rng = 2000, np.random.default_rng(4)
    group, x = np.arange(2 * count) % count, np.repeat([0.0, 1.0], count)
    y = rng.poisson(4 * np.exp(0.3 * x)) * ~np.isin(group, [3, 77])
    model = flatppl.flatppl(f"""
    group = {(group + 1).tolist()}; x = {x.tolist()}; y = {y.tolist()}
    level = elementof(cartpow(reals, {count})); b = elementof(reals); a = {intercept}
    L = likelihoodof(functionof(Poisson.(exp.(a .+ level[group] .+ b .* x))), y)""")
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: pytest.fail("a dense decomposition"))
    fit = flatfit.fit(model)
    found = {problem.kind: set(problem.parameters) for problem in fit.problems}
    empty = {f"level[{k + 1}]" for k in np.flatnonzero(np.bincount(group, y) == 0)}
    ridge = {} if intercept == "0.0" else {"not_identified": set(fit.names) - empty - {"b"}}
    assert found == {"unbounded": empty, **ridge} and fit.values["level"][3] == -np.inf
    before, after = y.reshape(2, -1).sum(axis=1)
    assert fit.values["b"] == pytest.approx(np.log(after / before))
    assert fit.errors["b"] == pytest.approx(np.sqrt(1 / before + 1 / after), rel=1e-5)


@pytest.mark.filterwarnings("ignore::flatfit.FitWarning")
def test_the_search_of_a_funnel_is_bounded(monkeypatch):
    model = flatppl.flatppl(f"""
    mu ~ Normal(0, 5); tau ~ Exponential(0.5); theta ~ iid(Normal(mu, tau), 200); y ~ Normal.(theta, 2.0)
    L = likelihoodof(kernelof(y, mu, tau, theta), {np.random.default_rng(5).normal(0, 2.2, 200).tolist()})
    posterior = bayesupdate(L, lawof(record(mu = mu, tau = tau, theta = theta)))""")
    points, derivatives = [], staged.StagedObjective.derivatives
    monkeypatch.setattr(
        staged.StagedObjective, "derivatives", lambda *args: points.append(len(args[1])) or derivatives(*args)
    )
    fit = flatfit.fit(model, search=True)
    assert [(problem.kind, problem.parameters) for problem in fit.problems] == [("unbounded", ("tau",))]
    assert sum(points) < 600
