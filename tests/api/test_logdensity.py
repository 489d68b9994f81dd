"""`LogDensity`: its fields, settings and refusals, new data, and the packages that it is handed to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import evaluate
from scipy import stats

from flatppl import CompilationError, flatppl

COUNTING = """
    bkg ~ Exponential(rate = 0.5)
    eff ~ Beta(alpha = 2.0, beta = 2.0)
    n ~ iid(Poisson(rate = bkg + 10.0 * eff), 3)
    counts = external(cartpow(nonnegintegers, 3))
    L = likelihoodof(kernelof(record(n = n), eff = eff, bkg = bkg), record(n = counts))
    posterior = bayesupdate(L, lawof(record(eff = eff, bkg = bkg)))
"""


def test_fields():
    model = flatppl(COUNTING).set(counts=[4, 7, 5])
    d, box = model.logdensity("posterior"), model.logdensity("L", unconstrained=False)
    likelihood = stats.poisson.logpmf([4, 7, 5], 6).sum()
    plain = likelihood + stats.expon.logpdf(1, scale=2) + stats.beta.logpdf(0.5, 2, 2)
    assert (d.names, d.flat.names, d.init) == (("eff", "bkg"), ("bkg", "eff"), {"eff": 0, "bkg": 0})
    assert list(d.constrain(d.init).items()) == list(box.init.items()) == [("eff", 0.5), ("bkg", 1)]
    assert d(d.init) == pytest.approx(plain + np.log(0.25)) == -d.flat.potential(d.flat.init)
    assert model.logdensity("posterior", jacobian=False)(d.init) == pytest.approx(plain)
    assert box(box.init) == pytest.approx(likelihood) and not box.jacobian
    assert box.grad(box.init) == pytest.approx({"eff": -10 / 3, "bkg": -1 / 3})
    assert box.bounds == ({"eff": 0, "bkg": 0}, {"eff": 1, "bkg": np.inf})
    assert (d.fixed, box.fixed, d.dtype) == ({}, {"eff": False, "bkg": False}, "float32")


def test_nested_and_complex_positions():
    d = flatppl("""
        p = elementof(cartprod(z = cartpow(complexes, 1), sub = sub))
        sub = cartprod(w = stdsimplex(3), m = cartpow(reals, [1, 2]))
        inputs = p; outputs = -abs2(p.z[1] - im)
    """).logdensity(unconstrained=False)
    assert d.shapes == {"z": (1,), "sub.w": (3,), "sub.m": (1, 2)}
    assert d.flat.names == ("sub.m[1,1]", "sub.m[1,2]", "sub.w[1]", "sub.w[2]", "sub.w[3]", "z[1,1]", "z[1,2]")
    np.testing.assert_allclose(d.flat.init, [0, 0, 1 / 3, 1 / 3, 1 / 3, 0, 0], rtol=1e-6)
    assert d.flat.unravel(np.arange(7.0))["z"] == 5 + 6j and d.bounds[0]["z"].shape == (1, 2)
    assert d.flat.grad(d.flat.init).tolist() == [0, 0, 0, 0, 0, 0, 2]
    assert flatppl("m = iid(Exponential(1), 2)").logdensity("m").flat.names == ("point[1]", "point[2]")


def with_settings(parameters):
    return flatppl(f"""
        mu = elementof(reals); g = elementof(cartpow(posreals, 3)); s = elementof(posreals)
        L = likelihoodof(functionof(Normal.(mu .* g, s)), [1.0, 2.0, 3.0])
        pyhf_measurement = (selected = true, poi = "mu", parameters = ({parameters}))
    """)


def test_converter_settings():
    model = with_settings("""
        mu = (pyhf = "μ", init = 1.0, lo = 0.0, hi = 4.0), s = (init = 2.0, fixed = true),
        g = (init = [0.5, 1.5, 2.5], lo = [-1.0, 0.0, 2.0], fixed = [false, true, false])
    """)
    d = model.logdensity("L", jacobian=False)
    assert (d.names, d.flat.names) == (("mu", "g"), ("g[1]", "g[2]", "mu"))
    np.testing.assert_equal(dict(d.fixed), {"mu": False, "g": [False, True, False], "s": True})
    np.testing.assert_equal(d.bounds, ({"mu": 0, "g": [0, 2]}, {"mu": 4, "g": [np.inf, np.inf]}))
    np.testing.assert_allclose(d.flat.init, np.log([0.5, 0.5, 1 / 3]), rtol=1e-6)
    assert d(d.init) == pytest.approx(stats.norm.logpdf([1, 2, 3], [0.5, 1.5, 2.5], 2).sum())
    assert model.logdensity("L", bounds=False).init["mu"] == 1
    mu, g = model.parameters["mu"], model.parameters["g"]
    assert (mu.init, mu.hi, mu.role, mu.original_name, g.fixed.tolist()) == (1, 4, "poi", "μ", [False, True, False])


@pytest.mark.parametrize("unconstrained", [True, False])
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("mu = (init = 0.0, lo = 0.0)", "domain boundary"),
        ("s = (init = -1.0)", "domain boundary"),
        ("mu = (fixed = true)", "no `init`"),
        ("g = (init = [1.0, 2.0])", "do not have its shape"),
        (", ".join(f"{name} = (init = 1.0, fixed = true)" for name in ("mu", "g", "s")), "every input of `L` is fixed"),
    ],
)
def test_bad_settings(parameters, message, unconstrained):
    with pytest.raises(ValueError, match=message):
        with_settings(parameters).logdensity("L", unconstrained=unconstrained)


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("nothing", ValueError, "no public binding named `nothing`"),
        ("x", ValueError, "`x` is real, not a measure or a likelihood"),
        ("K", ValueError, "`K` is kernel, not a measure or a likelihood"),
        ("L", ValueError, "external `n`, `y`; bind it with Module.set"),
        ("closed", ValueError, "no inputs"),
        ("untyped", ValueError, "not known"),
        (None, ValueError, "no `inputs`"),
        ("discrete", CompilationError, "no continuous coordinates"),
    ],
)
def test_refusals(name, error, message):
    model = flatppl("""
        x = elementof(reals); n = external(posintegers); y = external(cartpow(reals, n)); K = functionof(Normal(x, 1))
        L = likelihoodof(functionof(iid(Normal(x, 1), n)), y); closed = likelihoodof(Normal(0, 1), 1.0)
        untyped = likelihoodof(m -> Normal(m, 1), 1.0); discrete = Poisson(1)
    """)
    with pytest.raises(error, match=message):
        model.logdensity(name)


GROUPS = """
    n = external(posintegers); top = external(posreals); weight = external(reals)
    y = external(cartpow(nonnegintegers, n)); group = external(cartpow(posintegers, n))
    rates = elementof(cartpow(interval(0, top), 2))
    L = likelihoodof(functionof(Poisson.(weight * rates[group])), y)
    inputs = rates; outputs = logdensityof(L, (rates = rates))
"""


@pytest.mark.parametrize("name", ["L", None])
def test_new_data_are_not_compiled_again(x64, compilations, name):
    # These values are the kind that a compiler would specialise on: zeros, a unit factor, consecutive indices.
    model = flatppl(GROUPS).set(n=2, top=8.0, weight=1.0, y=[0, 0], group=[1, 2])
    first = model.logdensity(name, unconstrained=False, dtype="float64")
    vector = np.array([1.5, 4.0])
    point = {"rates": vector} if name else vector

    def results(d):
        return d(point), d.potential(point), d.flat.fn(vector), d.grad(point), d.flat.grad(vector), d.constrain(point)

    before, count = results(first), len(compilations)
    value, potential, flat, _, gradient, _ = results(first.with_data(y=[3, 1], group=[2, 2], weight=0.5))
    assert len(compilations) == count
    assert float(value) == float(flat) == -float(potential) == pytest.approx(stats.poisson.logpmf([3, 1], 2).sum())
    np.testing.assert_allclose(gradient, [0, 4 / 4 - 1], atol=1e-12)
    assert first(point) == before[0] == pytest.approx(-5.5)
    resized = first.with_data(n=1, y=[2], group=[1], top=5.0)
    assert resized(point) == pytest.approx(stats.poisson.logpmf(2, 1.5)) and resized.flat.init.tolist() == [2.5, 2.5]
    for data, message in (({"group": [1, 3]}, "out of range"), ({"n": 3}, "has 2 rows"), ({"z": 1}, "not a bound")):
        with pytest.raises(CompilationError, match=message):
            first.with_data(**data)


def test_new_data_that_move_a_support():
    model = flatppl(
        "top = external(posreals); a ~ Uniform(interval(0, top))\n"
        "L = likelihoodof(kernelof(draw(Normal(a, 1)), a), 0.0)"
    )
    assert model.set(top=2.0).logdensity("L").with_data(top=3.0).bounds[1] == {"a": 3}


DATA = np.array([1.2, 0.4, 2.1, 1.7, 0.9, 1.5, 0.3, 1.1])
BEST = {"mu": DATA.mean(), "sigma": DATA.std()}
GAUSSIAN = flatppl("""
    mu = elementof(reals); sigma = elementof(posreals); y = external(cartpow(reals, 8))
    L = likelihoodof(functionof(iid(Normal(mu, sigma), 8)), y)
""").set(y=DATA)


@pytest.fixture
def d(x64):
    return GAUSSIAN.logdensity("L", jacobian=False, dtype="float64")


def test_optax(d):
    import optax

    solver = optax.adam(0.03)

    def step(carry, _):
        updates, state = solver.update(jax.grad(d.potential)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (position, _), _ = jax.lax.scan(step, (d.init, solver.init(d.init)), length=600)
    assert d.constrain(position) == pytest.approx(BEST, rel=1e-6)


def test_optimistix(d):
    import optimistix

    solution = optimistix.minimise(lambda y, args: d.potential(y), optimistix.BFGS(1e-9, 1e-9), d.init)
    assert d.constrain(solution.value) == pytest.approx(BEST, rel=1e-6)


def test_iminuit(d):
    from iminuit import Minuit

    flat = d.flat
    minuit = Minuit(
        lambda x: float(flat.potential(x)), np.asarray(flat.init), grad=lambda x: -flat.grad(x), name=flat.names
    )
    minuit.errordef, minuit.tol = 0.5, 1e-6
    minuit.migrad().hesse()
    assert d.constrain(flat.unravel(np.array(minuit.values))) == pytest.approx(BEST, rel=1e-4)
    assert list(minuit.errors) == pytest.approx([DATA.std() / 8**0.5, 1 / 4], rel=1e-2)


def assert_posterior_draws(draws):
    """With flat priors on `mu` and `log(sigma)`, `mu` has a t distribution with 7 degrees of freedom."""
    exact = stats.t(7, DATA.mean(), DATA.std(ddof=1) / 8**0.5)
    assert stats.kstest(np.ravel(draws["mu"]), exact.cdf).statistic < 0.06


def test_blackjax(d):
    import blackjax

    kernel = blackjax.hmc(d.fn, 0.1, jnp.ones(2), 4)

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, state.position

    _, draws = jax.lax.scan(step, kernel.init(d.init), jax.random.split(jax.random.key(0), 3000))
    assert_posterior_draws(jax.vmap(d.constrain)(draws))


def test_numpyro(d):
    from numpyro.infer import MCMC, NUTS

    mcmc = MCMC(NUTS(potential_fn=d.potential), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=d.init)
    assert_posterior_draws(mcmc.get_samples())


def test_hessian_and_export(d):
    best = np.array([BEST["mu"], np.log(BEST["sigma"])])
    np.testing.assert_allclose(jax.hessian(d.flat.potential)(best), np.diag([8 / DATA.var(), 16]), atol=1e-10)
    expected = stats.norm.logpdf(DATA, *BEST.values()).sum()
    assert jax.export.export(d.flat.fn)(best).call(best) == pytest.approx(expected)
    value, gradient = jax.export.export(jax.jit(jax.value_and_grad(d.flat.fn)))(best).call(best)
    assert (value, *gradient) == pytest.approx((expected, 0, 0), abs=1e-10)


@pytest.mark.parametrize(
    "measure",
    [
        "iid(Gamma(a, 2.0), 3)",
        "iid(normalize(truncate(Normal(a, 1), interval(0, maximum(y)))), 3)",
        "iid(superpose(weighted(w, Normal(a, 1)), weighted(1 - w, Exponential(a))), 3)",
        "PoissonProcess(weighted(a, LogNormal(w, 1)))",
        "markovchain((x, r) -> Normal(r * x, w), 0.0, 3, a)",
        "MvNormal(fill(a, 3), diagmat(y))",
        "pushfwd(x -> exp.(x), iid(Normal(a, w), 3))",
        "lawof(draw(Normal.(fill(draw(Normal(a, w)), 3), 1.0)))",
        "iid(Normal(a * lengthof(filter(x -> x > 1, y)), 1), 3)",
    ],
)
def test_data_as_arguments_give_what_data_as_constants_give(x64, measure):
    model = flatppl(f"""
        a = elementof(posreals); y = external(cartpow(posreals, 3)); w = external(unitinterval)
        L = likelihoodof(functionof({measure}), y)
    """)
    data = {"y": [0.4, 2.5, 1.5], "w": 0.3}
    d = model.set(y=[1.0, 1.0, 1.0], w=0.5).logdensity("L", unconstrained=False, dtype="float64").with_data(**data)
    constants = "; ".join(f"{name} = {value}" for name, value in data.items())
    expected = evaluate(f"a = elementof(posreals); {constants}; out = logdensityof({measure}, y)", a=1.3)
    assert d({"a": 1.3}) == pytest.approx(expected, rel=1e-12)
