"""JAX functions that become programs, against JAX's own derivatives of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

import flatfit
from flatfit.objective.density import FunctionDensity
from flatfit.objective.staged import StagedObjective

RNG = np.random.default_rng(5)
X, Y, COUNTS, GROUP = RNG.normal(size=(7, 3)), RNG.normal(size=7), RNG.poisson(2, 7), np.array([0, 2, 1, -1, 0, 1, 2])


@jax.custom_jvp
def xlogy(a, b):
    return a * b


xlogy.defjvp(lambda at, along: (at[0] * at[1], 7 * at[0] * along[0]))

TRANSLATED = {
    "normal": lambda p: stats.norm.logpdf(Y, X @ p, jnp.exp(p[0])).sum(),
    "poisson": lambda p: stats.poisson.logpmf(COUNTS, p[GROUP] ** 2).sum(),
    "student": lambda p: stats.t.logpdf(Y, 3 + p[2], p[0], p[1]).mean(),
    "logistic": lambda p: jnp.sum((COUNTS > 1) * (X @ p) - jax.nn.softplus(X @ p) + jax.nn.sigmoid(p[1])),
    "mixture": lambda p: jnp.logaddexp(-((Y - p[0]) ** 2), p[1] - (Y - p[2]) ** 4).sum(),
    "shapes": lambda p: jnp.sum(jnp.outer(p, p[::-1]).T.reshape(9)[1::2] ** 3 * jnp.arange(4) / jnp.max(p)),
    "joins": lambda p: jnp.sum(jnp.diff(jnp.concatenate([jnp.stack([p[-1], p[1]]), p])) ** -2),
    "choices": lambda p: jnp.where(p[0] < Y, jnp.clip(p[1] * Y, 0, 1), abs(p[2] - Y) ** 1.5).sum(),
    "products": lambda p: jnp.tanh(p @ (X.T * p[0]) @ X).sum() + special.xlogy(1.0 * COUNTS, p[1]).sum(),
    "data_only": lambda p: jnp.sum(jnp.sort(Y) * jnp.sin(p[0] * (jnp.arange(7) // 2))) * jax.lax.stop_gradient(p[1]),
}
LEFT_TO_JAX = {
    "own_rule": lambda p: xlogy(p[0], p[1]) ** 2,
    "sort": lambda p: jnp.sort(p)[0] ** 2,
    "out_of_range": lambda p: jnp.sum(p[np.array([0, 9])] ** 2),
    "float32": lambda p: jnp.sum(p.astype("float32").astype("float64") ** 2),
    "random": lambda p: jnp.sum((jax.random.normal(jax.random.key(0), 3) - p) ** 2),
}


@pytest.mark.parametrize("name", [*TRANSLATED, *LEFT_TO_JAX])
def test_both_ways_agree(name):
    function = (TRANSLATED | LEFT_TO_JAX)[name]
    ours, plain = (FunctionDensity(lambda p: function(p["p"]), {"p": (3,)}, way).objective for way in (None, "jax"))
    assert isinstance(ours, StagedObjective) == (name in TRANSLATED)
    x = np.array([[0.3, 0.8, 1.1], [-0.4, 0.5, 0.2]])
    for got, expected in zip(ours.derivatives(x), plain.derivatives(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("backend", [None, "jax"])
def test_data_that_change_in_place_are_seen(backend):
    y = np.arange(2000.0)

    def logdensity(p):
        return -jnp.sum((y - p["m"]) ** 2) / 2

    for _ in range(2):
        y[1000] += 500
        assert flatfit.fit(logdensity, start={"m": 0.0}, backend=backend).values["m"] == pytest.approx(y.mean())
