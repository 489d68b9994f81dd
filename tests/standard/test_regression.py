"""The module `regression`, and its predecessor, against the formulas in mpmath."""

import mpmath as mp
import numpy as np
import pytest
from standard_modules import Lowered, assert_jets, exact_jets, literal, value

import flatppl

X = np.array([[1.0, -0.5], [0.25, 2.0], [-1.5, 0.75]])
COEFFICIENTS = "t[1], [t[2], t[3]]"


def log_sigmoid(t):
    return -mp.log1p(mp.exp(-t))


def binomial(y, eta, n):
    return mp.log(mp.binomial(n, y)) + y * log_sigmoid(eta) + (n - y) * log_sigmoid(-eta)


def negative_binomial(y, eta, psi):
    t = eta - mp.log(psi)
    return mp.log(mp.binomial(y + psi - 1, y)) + y * log_sigmoid(t) + psi * log_sigmoid(-t)


def student(y, eta, nu):
    return -mp.log(mp.beta(nu / 2, 0.5) * mp.sqrt(nu) * 2) - (nu + 1) / 2 * mp.log1p(((y - eta) / 2) ** 2 / nu)


def beta(y, eta, precision):
    a, b = (precision * mp.exp(log_sigmoid(t)) for t in (eta, -eta))
    return (a - 1) * mp.log(y) + (b - 1) * mp.log1p(-y) - mp.log(mp.beta(a, b))


def ordered(y, eta, gap):
    lower, upper = ([-mp.inf, 0, gap, mp.inf][k] - eta for k in (y - 1, y))
    lower, upper = (-upper, -lower) if eta < 0 else (lower, upper)
    return mp.log(mp.exp(log_sigmoid(upper)) - mp.exp(log_sigmoid(lower)))


def categorical(y, eta, extra):
    logits = [eta, extra / 20, mp.mpf(0)]
    return logits[y - 1] - mp.log(sum(map(mp.exp, logits)))


#: The arguments after `x`, the responses, and the log density of one row.
MODELS = {
    "BernoulliLogitGLM": (COEFFICIENTS, [0, 1, 1], lambda y, eta, _: binomial(y, eta, 1)),
    "BinomialLogitGLM": (f"7, {COEFFICIENTS}", [0, 3, 7], lambda y, eta, _: binomial(y, eta, 7)),
    "CategoricalLogitGLM": ("[t[1], t[4] / 20, 0], rowstack([[t[2], 0, 0], [t[3], 0, 0]])", [3, 1, 2], categorical),
    "NormalGLM": (f"{COEFFICIENTS}, t[4]", [0.5, -1.0, 2.0], lambda y, eta, s: mp.log(mp.npdf(y, eta, s))),
    "PoissonLogGLM": (COEFFICIENTS, [0, 4, 50], lambda y, eta, _: y * eta - mp.exp(eta) - mp.loggamma(y + 1)),
    "NegativeBinomial2LogGLM": (f"{COEFFICIENTS}, t[4]", [0, 4, 50], negative_binomial),
    "StudentTGLM": (f"t[4], {COEFFICIENTS}, 2", [0.5, -1.0, 2.0], student),
    "GammaLogGLM": (
        f"{COEFFICIENTS}, t[4]",
        [0.5, 1.0, 2.0],
        lambda y, eta, a: a * (mp.log(a) - eta) - mp.loggamma(a) + (a - 1) * mp.log(y) - a * y * mp.exp(-eta),
    ),
    "OrderedLogitGLM": ("[t[2], t[3]], [-t[1], t[4] - t[1]]", [1, 2, 3], ordered),
    "BetaLogitGLM": (f"{COEFFICIENTS}, t[4]", [0.1, 0.5, 0.99], beta),
}


@pytest.mark.parametrize("name", MODELS)
def test_log_densities_and_two_derivatives(name):
    arguments, responses, row = MODELS[name]

    def wanted(alpha, first, second, extra):
        return sum(
            row(y, alpha + a * first + b * second, extra) for y, (a, b) in zip(responses, X.tolist(), strict=True)
        )

    # The last point puts the predictor where its exponential overflows or underflows.
    far = -800 if name == "PoissonLogGLM" else 800
    points = [(0.3, -0.7, 0.4, 2.5), (-30, 1, 2, 40), (far, 1, 2, 2.5)]
    function = Lowered("regression", f"logdensityof(m.{name}({literal(X)}, {arguments}), {responses})", 4)
    exact = exact_jets(wanted, points)
    assert_jets(function.numpy_jets(points), exact)
    assert_jets(function.jax(points), exact[:1])


@pytest.mark.parametrize(
    ("law", "mean", "kind"),
    [
        ("BernoulliLogitGLM(x, 0.5, [1])", 1 / (1 + np.exp(-1)), "i"),
        ("BinomialLogitGLM(x, 4, 0.5, [1])", 4 / (1 + np.exp(-1)), "i"),
        ("CategoricalLogitGLM(x, [0, 0.5], rowstack([[0, 1]]))", 1 + 1 / (1 + np.exp(-1)), "i"),
        ("NegativeBinomial2LogGLM(x, 0.5, [1], 3)", np.e, "i"),
        ("StudentTGLM(x, 6, 0.5, [1], 2)", 1, "f"),
        ("GammaLogGLM(x, 0.5, [1], 3)", np.e, "f"),
        ("OrderedLogitGLM(x, [1], [-0.5, 0.5])", 1.5 + 1 / (1 + np.exp(-1)), "i"),
        ("BetaLogitGLM(x, 0.5, [1], 5)", 1 / (1 + np.exp(-1)), "f"),
    ],
)
def test_draws_have_the_mean_and_the_type_of_the_model(law, mean, kind):
    model = flatppl.flatppl(f'm = standard_module("regression", "0.1")\nx = rowstack([[0.5], [0.5]])\ny ~ m.{law}')
    draws = model.sample("y", 1000, seed=0)
    assert (draws.shape, draws.dtype.kind) == ((1000, 2), kind)
    assert abs(draws.mean() - mean) < 4 * draws.std() / np.sqrt(draws.size)


@pytest.mark.parametrize(
    ("name", "spelled_out"),
    [
        ("NormalGLM", "Normal.({}, t[4])"),
        ("PoissonLogGLM", "(eta -> Poisson(exp(eta))).({})"),
        ("BinomialLogitGLM", "(eta -> Binomial(7, invlogit(eta))).({})"),
    ],
)
def test_a_model_is_the_same_program_as_its_broadcast(name, spelled_out):
    arguments, responses, _ = MODELS[name]
    laws = [f"m.{name}({literal(X)}, {arguments})", spelled_out.format(f"t[1] .+ {literal(X)} * [t[2], t[3]]")]
    short, long = Lowered(
        "regression", f"({', '.join(f'logdensityof({law}, {responses})' for law in laws)})", 4
    ).outputs
    assert short is long


def test_the_former_module_scores_one_row():
    got = value("generalized-linear-models", "logdensityof(m.PoissonLogGLM(x=[1, 2], alpha=0.5, beta=[0.25, -1]), 3)")
    np.testing.assert_allclose(got, 3 * -1.25 - np.exp(-1.25) - np.log(6))


def test_invalid_parameters_and_responses():
    ordered = f"logdensityof(m.OrderedLogitGLM({literal(X)}, [1, 1], [0, c]), [1, 1, k])"
    assert np.isnan(value("regression", ordered, c=-1.0, k=1))
    assert value("regression", ordered, c=1.0, k=4) == -np.inf
    with pytest.raises(flatppl.CompilationError, match="2 predictors"):
        value("regression", f"logdensityof(m.NormalGLM({literal(X)}, 0, [1], 1), [0, 0, 0])")
