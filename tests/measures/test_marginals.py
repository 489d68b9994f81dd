"""Hidden draws, against closed forms and explicit sums."""

# ruff: noqa: E501 (one case to a line)

import math

import numpy as np
import pytest
from helpers import evaluate
from scipy import special, stats

import flatppl
from flatppl import program as P
from flatppl.api.module import evaluator_of, graph_of
from flatppl.measures.base import Integration, Lowering

N, MVN = stats.norm.logpdf, stats.multivariate_normal.logpdf
Y, Y_TEXT = np.array([0.3, -1.2, 2.0]), "[0.3, -1.2, 2.0]"
SAME_GROUP = np.equal.outer([1, 2, 1], [1, 2, 1])
STEPS = np.array([[0.9, 0.1], [0.3, 0.7]])
HIDDEN_PATH = "T = [[0.9, 0.1], [0.3, 0.7]]; z ~ markovchain(s -> Categorical(T[s]), 1, {n}); y ~ Normal.(z, 1)"


def mixture(weights, logs):
    return special.logsumexp(logs, b=weights, axis=-1)


def forward(ys):
    state, total = np.array([1.0, 0.0]), 0.0
    for y in ys:
        state = state @ STEPS * stats.norm.pdf(y, [1, 2])
        total, state = total + math.log(state.sum()), state / state.sum()
    return total


MARGINALS = [
    ("k ~ Binomial(2, 0.5); y ~ Normal(k, 1)", "0.3", mixture([0.25, 0.5, 0.25], N(0.3, [0, 1, 2]))),
    ("j ~ Bernoulli(0.5); k ~ Binomial(1 + j, 0.5); y ~ Normal(k, 1)", "0.3", mixture([3 / 8, 0.5, 1 / 8], N(0.3, [0, 1, 2]))),
    ("j ~ Bernoulli(0.5); k ~ Bernoulli(0.2); y = j + k", "1", math.log(0.5)),
    ("k ~ Bernoulli(0.3); e ~ Normal(0, 1); y = e + 2 * k", "0.3", mixture([0.7, 0.3], N(0.3, [0, 2]))),
    ("k ~ Bernoulli(0.3); y ~ ifelse(k, Exponential(1), Normal(0, 1))", "-0.3", math.log(0.7) + N(0.3)),
    ("k ~ Categorical([0.3, 0.7]); y ~ iid(Normal(k, 1), 3)", Y_TEXT, mixture([0.3, 0.7], N(Y[:, None], [1, 2]).sum(0))),
    ("m = [-1, 2]; z ~ iid(Categorical([0.3, 0.7]), 3); y ~ Normal.(m[z], 1)", Y_TEXT, mixture([0.3, 0.7], N(Y[:, None], [-1, 2])).sum()),
    (
        "z ~ iid(Bernoulli(0.3), 2); y ~ Normal.(z[[1, 2, 1]], 1)",
        Y_TEXT,
        mixture([0.7, 0.3], N(0.3, [0, 1]) + N(2, [0, 1])) + mixture([0.7, 0.3], N(-1.2, [0, 1])),
    ),
    ("z ~ iid(Bernoulli(0.3), 3); y ~ Normal(sum(z), 1)", "0.3", mixture(stats.binom.pmf(range(4), 3, 0.3), N(0.3, range(4)))),
    (HIDDEN_PATH.format(n=3), Y_TEXT, forward(Y)),
    (HIDDEN_PATH.format(n=45), "linspace(0, 3, 45)", forward(np.linspace(0, 3, 45))),
    ("d ~ Dirac(2.0); e ~ Normal(0, 1); y = e + d", "0.3", N(1.7)),
    ("e ~ Normal(0, 1); d ~ normalize(ksuperpose(Dirac, [1, 3], value = [0.5, 2.5])); y = e + d", "0.3", mixture([0.25, 0.75], N(0.3, [0.5, 2.5]))),
    (
        "b ~ superpose(weighted(0.4, Dirac(0.0)), weighted(0.6, Normal(0, 2))); y ~ Normal(b, 1)",
        "0.3",
        mixture([0.4, 0.6], N(0.3, 0, [1, 5**0.5])),
    ),
    (
        "e ~ Normal(0, 1); b ~ normalize(superpose(Dirac(0.0), Normal(0, 2))); y = e + b",
        "0.3",
        mixture([0.5, 0.5], N(0.3, 0, [1, 5**0.5])),
    ),
    # Conjugate pairs
    ("r ~ Gamma(2.5, 3); y ~ Poisson(r)", "4", stats.nbinom.logpmf(4, 2.5, 0.75)),
    ("r ~ Gamma(2.5, 3); y ~ Poisson(r)", "-4", -math.inf),
    ("r ~ Exponential(3); y ~ Poisson.([1, 2] .* r)", "[4, 1]", stats.nbinom.logpmf(5, 1, 0.5) + stats.binom.logpmf(4, 5, 1 / 3)),
    ("r ~ iid(Gamma(2.5, 3), 2); y ~ Poisson.(r)", "[4, 0]", stats.nbinom.logpmf([4, 0], 2.5, 0.75).sum()),
    ("r ~ Gamma(2.5, 3); y ~ Exponential(r)", "0.4", stats.lomax.logpdf(0.4, 2.5, scale=3)),
    ("p ~ Beta(2, 3); y ~ Binomial(7, p)", "4", stats.betabinom.logpmf(4, 7, 2, 3)),
    ("p ~ Beta(2, 3); y ~ iid(Bernoulli(p), 3)", "[true, false, true]", special.betaln(4, 4) - special.betaln(2, 3)),
    ("p ~ Uniform(interval(0, 1)); y ~ Binomial(7, p)", "4", -math.log(8)),
    ("p ~ Dirichlet([1, 2, 3]); y ~ iid(Categorical(p), 2)", "[3, 3]", math.log(3 / 6 * 4 / 7)),
    ("p ~ Dirichlet([1, 2, 3]); y ~ Multinomial(4, p)", "[1, 0, 3]", stats.dirichlet_multinomial.logpmf([1, 0, 3], [1, 2, 3], 4)),
    ("v ~ Exponential(2); y ~ Normal(1, sqrt(v))", "0.3", stats.laplace.logpdf(0.3, 1, 0.5)),
    ("v ~ Exponential(2); y ~ Normal(1, sqrt(v))", "1.0", 0.0),
    ("v ~ InverseGamma(3, 2); y ~ Normal(1, sqrt(v))", "0.3", stats.t.logpdf(0.3, 6, 1, (2 / 3) ** 0.5)),
    ("t ~ Gamma(3, 2); y ~ iid(Normal(0, 1 / sqrt(t)), 3)", Y_TEXT, stats.multivariate_t.logpdf(Y, None, np.eye(3) * 2 / 3, 6)),
    # A bounded mean
    ("v ~ Exponential(2); y ~ Normal(v, 3)", "0.3", stats.exponnorm.logpdf(0.3, 1 / 6, 0, 3)),
    ("v ~ iid(Exponential(2), 3); y ~ Normal.(v, 3)", Y_TEXT, stats.exponnorm.logpdf(Y, 1 / 6, 0, 3).sum()),
    ("v ~ Uniform(interval(0, 2)); y ~ Normal(v, 1)", "-60.0", stats.norm.logsf(60) - math.log(2)),
    ("v ~ normalize(truncate(Normal(0, 2), posreals)); y ~ Normal(v, 1)", "0.3", stats.skewnorm.logpdf(0.3, 2, 0, 5**0.5)),
    # Linear Gaussian graphs
    ("z ~ Normal(1e6, 2); y ~ Normal(3 * z - 3e6, 0.5)", "0.3", N(0.3, 0, 36.25**0.5)),
    ("z ~ Normal(1, 2); y ~ Normal.(z, [1, 2, 3])", Y_TEXT, MVN(Y, np.ones(3), 4 + np.diag([1, 4, 9]))),
    ("m ~ Normal(0, 2); u ~ iid(Normal(m, 3), 2); y ~ Normal.(u[[1, 2, 1]], 1)", Y_TEXT, MVN(Y, None, 4 + 9 * SAME_GROUP + np.eye(3))),
    (
        "u ~ iid(Normal(0, 3), 2); v ~ iid(Normal(0, 2), 2); y ~ Normal.(u[[1, 2, 1]] .+ v[[1, 1, 2]], 1)",
        Y_TEXT,
        MVN(Y, None, 9 * SAME_GROUP + 4 * np.equal.outer([1, 1, 2], [1, 1, 2]) + np.eye(3)),
    ),
    ("z ~ markovchain(s -> Normal(s, 2), 0.0, 3); y ~ Normal.(z, 1)", Y_TEXT, MVN(Y, None, 4 * np.minimum.outer([1, 2, 3], [1, 2, 3]) + np.eye(3))),
    (
        "b ~ MvNormal([1, 0], rowstack([[2, 1], [1, 3]])); y ~ Normal.(rowstack([[1, 0], [0, 1], [1, 1]]) * b, 1)",
        Y_TEXT,
        MVN(Y, [1, 0, 1], np.array([[2, 1, 3], [1, 3, 4], [3, 4, 7]]) + np.eye(3)),
    ),
    ("k ~ Bernoulli(0.3); z ~ Normal(k, 1 + k); y ~ Normal(z, 1)", "0.3", mixture([0.7, 0.3], N(0.3, [0, 1], [2**0.5, 5**0.5]))),
    ("e ~ iid(Normal(0, 1), 3); m ~ Normal(0, 2); y = m .+ e", Y_TEXT, MVN(Y, None, 4 + np.eye(3))),
    ("k ~ Bernoulli(0.3); e ~ Normal(0, 1); y = (1 + k) * e", "0.3", mixture([0.7, 0.3], N(0.3, 0, [1, 2]))),
    ("z ~ locscale(Normal(0, 1), 1, 2); y ~ Normal(z, 1)", "0.3", N(0.3, 1, 5**0.5)),
    ("z ~ LogNormal(0, 1); w ~ Cauchy(z, 1); x ~ Normal(0, 1); y = (a = x, b = 0 < 1)", "(a = 0.3, b = true)", N(0.3)),
    ("v ~ Cauchy.([1, 2, 3], 1); y = (a = v[3], b = exp(v[1]))", "(a = 0.0, b = 1.0)", stats.cauchy.logpdf([3, 1]).sum()),
    ("v ~ joint(Normal(0, 1), Normal(1, 1)); y = exp.(v)", "[1.0, 1.0]", N(0) + N(1)),
    ("r ~ joint(a = Normal(0, 1), b = Cauchy(0, 1)); y = r.a", "0.3", N(0.3)),
    (
        "n ~ Exponential(1); e ~ PoissonProcess(weighted(n, Normal(0, 1))); y = (l = log(n), e = e)",
        "(l = 0.0, e = [0.5, 1.0])",
        -2 + N(0.5) + N(1),
    ),
]  # fmt: skip


@pytest.mark.parametrize(("model", "point", "expected"), MARGINALS, ids=[row[0] for row in MARGINALS])
def test_exact_marginal(model, point, expected):
    source = f"{model.replace('; ', chr(10))}\nout = logdensityof(lawof(y), {point})"
    np.testing.assert_allclose(evaluate(source), expected, rtol=1e-9, atol=1e-13)


def terms_of(model, lowering):
    module = flatppl.flatppl(f"{model.replace('; ', chr(10))}\nlaw = lawof(y)")
    with lowering.applied():
        law = evaluator_of(module)(graph_of(module).bindings["law"])
        return law.terms(law.support().template("y"))


@pytest.mark.parametrize(
    "model",
    [
        "m = [-1, 2]; z ~ iid(Categorical([0.3, 0.7]), {n}); y ~ Normal.(m[z], 1)",
        "m ~ Normal(0, 2); u ~ iid(Normal(m, 3), {n}); y ~ Normal.(u, 1)",
        "r ~ Gamma(2, 3); y ~ iid(Poisson(r), {n})",
    ],
)
def test_program_does_not_grow_with_the_data(model):
    programs = [
        P.ancestors(term.log_density for term in terms_of(model.format(n=n), Lowering())) for n in (100, 100_000)
    ]
    assert len(programs[1]) <= len(programs[0]) + 5
    assert max(node.size for node in programs[1]) <= 200_000


@pytest.mark.parametrize(
    ("model", "latents", "families"),
    [
        ("m ~ Normal(0, 2); u ~ iid(Normal(m, 3), 4); y ~ Normal.(u, 1)", ["m", "u"], ["Normal"] * 3),
        ("u ~ locscale(StudentT(3), 1, 2); y ~ Poisson(exp(u))", ["u"], ["StudentT", "Poisson"]),
        ("r ~ Gamma(2, 3); y ~ Poisson(r)", [], []),
        ("u ~ Normal(0, 1); k ~ Bernoulli(0.5); y ~ Normal(u + k, 1)", ["u"], ["Normal"]),
    ],
)
def test_continuous_latents_are_left_to_a_caller_that_keeps_them(model, latents, families):
    terms = terms_of(model, Lowering(Integration(), keep_latents=True))
    assert [latent.name for term in terms for latent in term.latents] == latents
    assert [term.family.__name__ for term in terms if term.family] == families


@pytest.mark.parametrize(
    "law",
    [
        "lawof((t = t, u = draw(Uniform(interval(0, t)))))",
        "lawof((t = t, u = t * draw(Beta(2, 2))))",
        "lawof((t = t, u = t - draw(Exponential(1))))",
        "lawof((t = t, u = draw(locscale(Exponential(1), t, -2))))",
        "jointchain(t = Exponential(1), u = t -> Uniform(interval(0, t)))",
    ],
)
def test_bounds_read_other_fields_of_the_point(law):
    module = flatppl.flatppl(f"t ~ Exponential(1)\nlaw = {law}")
    measure = evaluator_of(module)(graph_of(module).bindings["law"])
    point = measure.support().template("")
    assert measure.support().fields["u"].high.value == math.inf
    assert measure.support(point).fields["u"].high is point["t"].node
