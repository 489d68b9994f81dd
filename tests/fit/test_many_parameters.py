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
