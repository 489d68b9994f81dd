"""The `builtin_` primitives."""

import math

import jax
import mpmath as mp
import numpy as np
import pytest
from helpers import evaluate
from scipy import stats

import flatppl
from flatppl.api.module import evaluator_of, graph_of
from flatppl.program.gradient import gradient
from flatppl.program.interpreter import Interpreter

LAWS = {
    "Normal(0.4, 1.7)": stats.norm(0.4, 1.7),
    "GeneralizedNormal(0.4, 1.7, 3.2)": stats.gennorm(3.2, 0.4, 1.7),
    "Cauchy(0.4, 1.7)": stats.cauchy(0.4, 1.7),
    "StudentT(4.5)": stats.t(4.5),
    "StudentT(inf)": stats.norm(),
    "Logistic(0.4, 1.7)": stats.logistic(0.4, 1.7),
    "LogNormal(0.4, 0.7)": stats.lognorm(0.7, scale=math.exp(0.4)),
    "Exponential(1.7)": stats.expon(scale=1 / 1.7),
    "Gamma(2.5, 1.7)": stats.gamma(2.5, scale=1 / 1.7),
    "Gamma(0.1, 1e9)": stats.gamma(0.1, scale=1e-9),
    "Gamma(40000, 1)": stats.gamma(4e4),
    "Weibull(2.5, 1.7)": stats.weibull_min(2.5, scale=1.7),
    "Pareto(2.5, 0.7)": stats.pareto(2.5, scale=0.7),
    "InverseGamma(3.5, 1.7)": stats.invgamma(3.5, scale=1.7),
    "Beta(2.5, 1.7)": stats.beta(2.5, 1.7),
    "ChiSquared(4.5)": stats.chi2(4.5),
    "VonMises(0.4, 1.7)": stats.vonmises_line(1.7, 0.4),
    "Laplace(0.4, 1.7)": stats.laplace(0.4, 1.7),
    "Uniform(interval(-1, 2.5))": stats.uniform(-1, 3.5),
    "locscale(StudentT(3), 1000, 0.01)": stats.t(3, 1000, 0.01),
    "normalize(truncate(Normal(0, 1), interval(1, 3)))": stats.truncnorm(1, 3),
}


def transport(name, measure, values):
    source = f"v = elementof(cartpow(reals, {len(values)}))\nout = broadcast(x -> builtin_{name}({measure}, x), v)"
    return evaluate(source, v=values)


@pytest.mark.parametrize("measure", LAWS)
def test_scalar_transports(measure):
    law, u = LAWS[measure], np.array([1e-3, 0.2, 0.4999, 0.5, 0.77, 0.999])
    x, z = law.ppf(u), stats.norm.ppf(u)
    np.testing.assert_allclose(transport("fromuniform", measure, [0, *u, 1]), law.ppf([0, *u, 1]), 1e-10, 1e-15)
    np.testing.assert_allclose(transport("fromnormal", measure, z), x, 1e-10, 1e-15)
    np.testing.assert_allclose(transport("touniform", measure, [-np.inf, *x, np.inf]), [0, *u, 1], 1e-9)
    np.testing.assert_allclose(transport("tonormal", measure, x), z, 1e-9, 1e-10)
    assert np.isnan(transport("fromuniform", measure, [-0.1, 1.1, 0.5])[:2]).all()


@pytest.mark.parametrize(
    "measure",
    [
        "Normal(0.4, 1.7)",
        "GeneralizedNormal(0, 1, 0.7)",
        "Cauchy(0, 1)",
        "StudentT(4.5)",
        "Logistic(0, 1)",
        "Laplace(0, 1)",
        "Gamma(2.5, 1.7)",
        "InverseGamma(3.5, 1.7)",
        "Weibull(2.5, 1.7)",
        "LogNormal(0, 1)",
        "VonMises(0, 500)",
    ],
)
def test_far_tails_return(measure):
    z = np.array([-30.0, -9.0, 9.0, 30.0])
    np.testing.assert_allclose(transport("tonormal", measure, transport("fromnormal", measure, z)), z, 1e-11)


def test_vector_transports():
    cov, x = np.array([[2, 0.6], [0.6, 1]]), [1.3, 0.2]
    normal = f"MvNormal, record(mu = [0.4, -1], cov = rowstack({cov.tolist()}))"
    z = np.linalg.solve(np.linalg.cholesky(cov), np.subtract(x, [0.4, -1]))
    np.testing.assert_allclose(evaluate(f"out = builtin_tonormal({normal}, {x})"), z, 1e-13)
    np.testing.assert_allclose(evaluate(f"out = builtin_fromuniform({normal}, {stats.norm.cdf(z).tolist()})"), x, 1e-13)
    dirichlet, x = "Dirichlet, record(alpha = [2.5, 1.7, 0.8])", [0.2, 0.5, 0.3]
    u = [float(stats.beta(2.5, 2.5).cdf(0.2)), float(stats.beta(1.7, 0.8).cdf(0.5 / 0.8))]
    np.testing.assert_allclose(evaluate(f"out = builtin_touniform({dirichlet}, {x})"), u, 1e-12)
    np.testing.assert_allclose(evaluate(f"out = builtin_fromuniform({dirichlet}, {u})"), x, 1e-12)
    cells = "Exponential.([1, 2])"
    np.testing.assert_allclose(evaluate(f"out = builtin_fromuniform({cells}, [0.5, 0.75])"), [math.log(2)] * 2)
    np.testing.assert_allclose(evaluate(f"out = builtin_touniform({cells}, [1, 1])"), -np.expm1([-1, -2]))


@pytest.mark.parametrize(
    "arguments",
    [
        "Gamma, record(shape = 2.0, rate = 1.5), 0.7",
        "Gamma(2, 1.5), 0.7",
        "a -> Gamma(a, 1.5), 2, 0.7",
        "a -> Gamma(a, 1.5), record(a = 2), 0.7",
        "kernel = Gamma, kernel_input = record(rate = 1.5, shape = 2), x = 0.7",
    ],
)
def test_spellings_of_a_kernel_and_its_input(arguments):
    assert evaluate(f"out = builtin_logdensityof({arguments})") == pytest.approx(stats.gamma.logpdf(0.7, 2, 0, 1 / 1.5))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("builtin_touniform(Poisson, record(rate = 2), 1)", "no transport"),
        ("builtin_fromnormal(LKJ(2, 1), [0.5])", "no transport"),
        ("builtin_fromuniform(Dirichlet([1, 2, 3]), [0.5, 0.5, 0.5])", r"shape \[2\]"),
        ("builtin_fromuniform(Normal(0, 1), 1.5)", "outside"),
        ("builtin_touniform(weighted(2, Normal(0, 1)), 1)", "normalize"),
        ("builtin_logdensityof(Normal, record(mu = 0, sigma = 1))", "takes a kernel, its input"),
        ("builtin_sample(rnginit(1), Normal(0, 1), -2)", "cannot be"),
    ],
)
def test_misuse(expression, message):
    with pytest.raises(flatppl.CompilationError, match=message):
        flatppl.flatppl(f"out = {expression}")


def test_quantiles_have_exact_derivatives():
    """Against mpmath's derivatives of the root. The last two pass through the centre of a symmetric law."""

    def gamma(t):
        return mp.findroot(lambda x: mp.gammainc(t, 0, x, regularized=True) - t / 4, 1)

    def derivatives(arguments):
        module = flatppl.flatppl(f"t = elementof(reals)\nx = builtin_fromuniform({arguments})")
        evaluator = evaluator_of(module)
        t, *nodes = (evaluator(graph_of(module).bindings[name]).node for name in "tx")
        for _ in range(2):
            nodes += gradient(nodes[-1], [t])
        with np.errstate(all="ignore"):
            return Interpreter([t], nodes).run(np.float64(2))

    np.testing.assert_allclose(derivatives("Gamma(t, 1), t / 4"), [float(mp.diff(gamma, 2, k)) for k in range(3)], 1e-9)
    np.testing.assert_allclose(derivatives("StudentT(3), t / 4"), [0, 0.25 / stats.t.pdf(0, 3), 0], 1e-12, 1e-14)
    np.testing.assert_allclose(derivatives("GeneralizedNormal(0, 1, 2), t / 4"), [0, math.pi**0.5 / 4, 0], 1e-12, 1e-14)


def test_a_quantile_and_its_gradient_in_single_precision():
    f = flatppl.flatppl("u = elementof(reals)\ninputs = u\noutputs = builtin_fromuniform(Gamma(2.5, 1), u)").compile()
    u = np.array([1e-20, 0.3, 0.99], np.float32)
    x, slope = jax.vmap(jax.value_and_grad(f))(u)
    np.testing.assert_allclose(x, stats.gamma.ppf(u.astype(float), 2.5), 2e-5)
    np.testing.assert_allclose(slope, 1 / stats.gamma.pdf(np.array(x, float), 2.5), 1e-4)
