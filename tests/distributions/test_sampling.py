"""Draws from combined measures, and `Module.sample`."""

import math

import numpy as np
import pytest
from scipy import stats

import flatppl
from flatppl import program as P
from flatppl.api.module import evaluator_of, graph_of
from flatppl.api.sampling import Sampler
from flatppl.measures.expectations import expected_value
from flatppl.measures.sampling import TOYS, Sampling, sample
from flatppl.program.random import Key
from flatppl.values.data import nodes_of

N = 20_000
PHYSICS = 'hep = standard_module("particle-physics", "0.1")\n'


def draws(source, n=N, seed=3, **parameters):
    return flatppl.flatppl(source if "\n" in source else f"m = {source}").sample("m", n, seed=seed, **parameters)


def measure_of(source):
    module = flatppl.flatppl(source if "\n" in source else f"m = {source}")
    return evaluator_of(module)(graph_of(module).bindings["m"])


def assert_follows(x, cdf):
    assert stats.kstest(x, cdf).pvalue > 1e-4


def mixture(*parts):
    return lambda x: sum(weight * law.cdf(x) for weight, law in parts) / sum(weight for weight, _ in parts)


def within(cdf, low, high):
    return lambda x: (cdf(x) - cdf(low)) / (cdf(high) - cdf(low))


def beyond(law, low):
    return lambda x: -np.expm1(law.logsf(x) - law.logsf(low))


TWO = "superpose(weighted(3, Normal(0, 1)), weighted(7, Exponential(0.5)))"
TWO_CDF = mixture((3, stats.norm()), (7, stats.expon(scale=2)))


@pytest.mark.parametrize(
    ("measure", "cdf"),
    [
        ("Uniform(interval(-1, 2.5))", stats.uniform(-1, 3.5).cdf),
        ("normalize(truncate(Lebesgue(reals), interval(1, 3)))", stats.uniform(1, 2).cdf),
        ("normalize(truncate(Normal(1, 2), interval(0, 4)))", stats.truncnorm(-0.5, 1.5, 1, 2).cdf),
        ("normalize(truncate(Normal(0, 1), interval(200, 201)))", stats.truncnorm(200, 201).cdf),
        ("normalize(truncate(Normal(0, 1), interval(-inf, -60)))", stats.truncnorm(-np.inf, -60).cdf),
        ("normalize(truncate(Exponential(2), interval(1000, inf)))", stats.expon(1000, 0.5).cdf),
        ("normalize(truncate(Exponential(1e-20), interval(0, 1)))", stats.uniform().cdf),
        ("normalize(truncate(Cauchy(0, 5), posreals))", stats.halfcauchy(0, 5).cdf),
        ("normalize(truncate(Gamma(2.5, 1), interval(300, inf)))", beyond(stats.gamma(2.5), 300)),
        ("normalize(truncate(locscale(StudentT(3), 1, 2), posreals))", within(stats.t(3, 1, 2).cdf, 0, np.inf)),
        (f"normalize({TWO})", TWO_CDF),
        (f"normalize(truncate({TWO}, interval(-3, -1)))", stats.truncnorm(-3, -1).cdf),
        (f"normalize(truncate({TWO}, interval(-1, 3)))", within(TWO_CDF, -1, 3)),
        (
            "normalize(superpose(logweighted(-900, Normal(0, 1)), logweighted(-901, Normal(3, 1))))",
            mixture((1, stats.norm()), (math.exp(-1), stats.norm(3))),
        ),
        ("normalize(ksuperpose(Gamma, [1, 0, 3], [2, 50, 9], 1))", mixture((1, stats.gamma(2)), (3, stats.gamma(9)))),
        (
            "normalize(truncate(ksuperpose(Normal, [1, 3], [0, 2], [1, 0.5]), interval(0, 2)))",
            within(mixture((1, stats.norm()), (3, stats.norm(2, 0.5))), 0, 2),
        ),
        ("c ~ Bernoulli(0.3)\nm ~ ifelse(c, Normal(0, 1), Exponential(0.5))", TWO_CDF),
        ("pushfwd(x -> x^2, Normal(0, 1))", stats.chi2(1).cdf),
        ("kchain(Normal(1, 3), mu -> Normal(mu, 4))", stats.norm(1, 5).cdf),
        ("x ~ iid(Normal(0, 1), [2, 2])\nm = sum(x)", stats.norm(0, 2).cdf),
        ("tilt(Normal(0, 1), Normal(2, 1))", stats.norm(1, math.sqrt(0.5)).cdf),
        ("tilt(Normal(0, 1), Lebesgue(posreals))", stats.halfnorm.cdf),
        ("normalize(weighted(x -> x^2, Lebesgue(interval(0, 1))))", stats.beta(3, 1).cdf),
        ("normalize(weighted(x -> x^(-0.7), Lebesgue(interval(0, 1))))", stats.beta(0.3, 1).cdf),
        ("normalize(logweighted(x -> -0.5 * ((x - 91) / 2)^2, Lebesgue(reals)))", stats.norm(91, 2).cdf),
        (
            "normalize(superpose(weighted(x -> 3 * x^2, Lebesgue(unitinterval)), Normal(0, 1)))",
            mixture((1, stats.beta(3, 1)), (1, stats.norm())),
        ),
        (
            f"{PHYSICS}m = normalize(truncate(hep.CrystalBall(1, 2, 1.5, 3), interval(-9, 4)))",
            within(stats.crystalball(1.5, 3, 1, 2).cdf, -9, 4),
        ),
        (f"{PHYSICS}m = hep.CrystalBall(1, 2, 1.5, 3)", stats.crystalball(1.5, 3, 1, 2).cdf),
    ],
)
def test_continuous_measures(measure, cdf):
    assert_follows(draws(measure, 5000), cdf)


def test_the_grid_inverts_a_density_closely():
    on_grid = draws("normalize(weighted(x -> x^2, Lebesgue(interval(0, 1))))")
    np.testing.assert_allclose(on_grid**3, draws("Uniform(unitinterval)"), atol=1e-7)


@pytest.mark.parametrize(
    ("law", "cdf"),
    [
        ("Gamma(2.5, 1)", stats.gamma(2.5).cdf),
        ("StudentT(2)", stats.t(2).cdf),
        ("Beta(300, 900)", stats.beta(300, 900).cdf),
    ],
)
def test_the_grid_agrees_with_the_root_finder(law, cdf):
    source = f"normalize(truncate({law}, interval(0.1, 7)))"
    (on_grid,), (exact,) = toys(source, 0, 500), toys(source, 0, 500, Sampling())
    assert (on_grid != exact).any()
    np.testing.assert_allclose(cdf(on_grid), cdf(exact), atol=1e-6)


@pytest.mark.parametrize(
    ("measure", "first", "weights"),
    [
        ("normalize(Counting(interval(-1.5, 2)))", -1, np.ones(4)),
        ("normalize(truncate(Poisson(0.7), interval(1, 4)))", 1, stats.poisson.pmf(range(1, 5), 0.7)),
        ("normalize(truncate(Poisson(0.7), posreals))", 1, stats.poisson.pmf(range(1, 30), 0.7)),
        ("normalize(truncate(Poisson(20), interval(100, inf)))", 100, stats.poisson.pmf(range(100, 140), 20)),
        ("normalize(truncate(Binomial(9, 0.6), interval(-5, 3)))", 0, stats.binom.pmf(range(4), 9, 0.6)),
        ("normalize(truncate(Categorical([0.2, 0.5, 0.3]), interval(2, 9)))", 2, np.array([0.5, 0.3])),
        ("normalize(weighted(k -> k^2, Counting(interval(1, 3))))", 1, np.array([1, 4, 9])),
        ("normalize(superpose(Dirac(0), Binomial(2, 0.5)))", 0, np.array([1.25, 0.5, 0.25])),
    ],
)
def test_discrete_measures(measure, first, weights):
    x = draws(measure, 5000)
    assert x.dtype == np.int64 and x.min() >= first and x.max() < first + len(weights)
    expected, counts = weights / weights.sum() * x.size, np.bincount(x - first, minlength=len(weights))
    kept = expected > 5
    assert stats.chi2.sf(((counts - expected) ** 2 / expected)[kept].sum(), kept.sum()) > 1e-4


@pytest.mark.parametrize(
    ("measure", "mean", "cov"),
    [
        ("joint(Normal(1, 1), Normal(2, 2), Normal(1, 1))", [1, 2, 1], np.diag([1, 4, 1])),
        ("Poisson.([2, 30, 30])", [2, 30, 30], np.diag([2, 30, 30])),
        ("iid(iid(Gamma(2, 1), 2), 2)", [2] * 4, 2 * np.eye(4)),
        ("jointchain(Normal(1, 1), a -> Normal(2 * a, 1))", [1, 2], [[1, 2], [2, 5]]),
        ("markovchain(x -> Normal(x, 1), 2, 3)", [2] * 3, [[1, 1, 1], [1, 2, 2], [1, 2, 3]]),
        ("kscan((x, s) -> Normal(x, s), 0, [1, 2])", [0, 0], [[1, 1], [1, 5]]),
        ("iid(markovchain(k -> Poisson(k + 1), 0, 2), 2)", [1, 2] * 2, np.kron(np.eye(2), [[1, 1], [1, 3]])),
        ("mu ~ Normal(0, 2)\nm ~ iid(Normal(mu, 1), 2)", [0, 0], [[5, 4], [4, 5]]),
        ("mu ~ Normal(0, 2)\ny ~ Normal(mu, 1)\nm = iid(lawof(y), 2)", [0, 0], 5 * np.eye(2)),
        ("Uniform(stdsimplex(2))", [0.5, 0.5], np.array([[1, -1], [-1, 1]]) / 12),
        ("tilt(iid(Uniform(unitinterval), 2), Lebesgue(ordered(2)))", [1 / 3, 2 / 3], np.array([[2, 1], [1, 2]]) / 36),
        ("tilt(iid(Normal(5, 1), 3), Lebesgue(zerosum(3)))", [0] * 3, np.eye(3) - 1 / 3),
        (
            "normalize(truncate(Exponential.([1, 2]), cartprod(interval(1, inf), posreals)))",
            [2, 0.5],
            np.diag([1, 0.25]),
        ),
        ("BinnedPoissonProcess([0, 1, 4], weighted(3, Lebesgue(interval(0, 9))))", [3, 9], np.diag([3, 9])),
    ],
)
def test_means_and_covariances(measure, mean, cov):
    x = draws(measure).reshape(N, -1)
    spread = np.sqrt(np.diag(cov))
    assert (abs(x.mean(0) - mean) < 4.5 * spread / math.sqrt(N)).all()
    assert (abs(np.cov(x.T) - cov) < 0.07 * np.outer(spread, spread)).all()


def test_records_and_tables():
    x = draws('iid(joint(a = Bernoulli(0.3), b = relabel(Normal.([1, 5], 1), ["u", "v"])), 4)', 100)
    assert (x["a"].shape, x["b"]["v"].shape) == ((100, 4), (100, 4))
    assert x["b"]["v"].mean() == pytest.approx(5, abs=0.2)
    assert draws("iid(Bernoulli(0.3), 4)", 10).dtype == np.int64
    x = draws(
        "a ~ Normal(0, 1)\nb ~ Normal(a, 1)\nm = normalize(restrict(lawof(record(a = a, b = b)), record(a = 3.0)))"
    )
    assert_follows(x["b"], stats.norm(3).cdf)


def test_a_truncated_record_of_independent_parts():
    x = draws(
        "normalize(truncate(joint(a = Normal(0, 1), b = Exponential(1)), cartprod(b = interval(2, inf), a = posreals)))"
    )
    assert_follows(x["a"], stats.halfnorm.cdf)
    assert_follows(x["b"], stats.expon(2).cdf)


def test_a_poisson_process_and_what_is_computed_from_it():
    module = flatppl.flatppl(f"events ~ PoissonProcess({TWO})\ntotal = sum(events)")
    events = module.sample("events", 3000, seed=1)
    counts = np.array([len(one) for one in events])
    assert (counts.mean(), counts.var()) == (pytest.approx(10, abs=0.25), pytest.approx(10, abs=1.2))
    assert_follows(np.concatenate(events), TWO_CDF)
    np.testing.assert_allclose(module.sample("total", 5, seed=1), [one.sum() for one in events[:5]])
    assert [
        len(one) for one in draws("PoissonProcess(superpose(weighted(0, Normal(0, 1)), weighted(0, Normal(1, 1))))", 2)
    ] == [0, 0]
    tables = draws("PoissonProcess(weighted(3, joint(x = Normal(0, 1), k = Poisson(2))))", 4)
    assert all(len(table["x"]) == len(table["k"]) for table in tables) and len(tables) == 4


def test_a_poisson_process_with_a_random_rate():
    events = draws("n ~ Gamma(2, 0.1)\nm ~ PoissonProcess(weighted(n, Normal(0, 1)))", 2000)
    counts = np.array([len(one) for one in events])
    assert (counts.mean(), counts.var()) == (pytest.approx(20, abs=1.5), pytest.approx(220, rel=0.2))


MODEL = "s = elementof(posreals)\nmu ~ Normal(0, s)\ny ~ Normal(mu, 0.001)\nK = kernelof(y, mu = mu)\nL = lawof(y)\n"


def test_parameters_conditions_and_predictive_draws():
    module = flatppl.flatppl(MODEL)
    mu = module.sample("mu", 2000, seed=4, s=3.0)
    assert_follows(mu, stats.norm(0, 3).cdf)
    np.testing.assert_allclose(module.sample("y", 2000, seed=4, s=3.0), mu, atol=0.01)
    for name in ("y", "K", "L"):
        np.testing.assert_allclose(module.sample(name, 3, mu=7.0), 7, atol=0.01)
        np.testing.assert_allclose(module.sample(name, 2000, mu=mu), mu, atol=0.01)


@pytest.mark.parametrize(
    ("source", "name", "n", "arguments", "error", "message"),
    [
        (MODEL, "muu", 1, {}, ValueError, "did you mean `mu`"),
        (MODEL, "y", 1, {}, flatppl.CompilationError, "parameter `s`"),
        (MODEL, "y", 1, {"s": -1.0}, flatppl.CompilationError, "posreals"),
        (MODEL, "y", 1, {"s": 1.0, "muu": 1.0}, ValueError, "`muu` is no"),
        (MODEL, "K", 1, {}, ValueError, "give a value for `mu`"),
        (MODEL, "y", -1, {}, ValueError, "number of draws"),
        (MODEL, "y", 1, {"seed": 1.5}, ValueError, "seed"),
        ("m = iid(Normal(0, 1), 1000000)", "m", 10**6, {}, ValueError, "past the limit"),
        ("s ~ Normal(0, 1)\nm ~ Normal(0, s)", "m", 50, {}, ValueError, "no value"),
        ("r ~ Normal(0, 1)\nm ~ Poisson(r)", "m", 50, {}, ValueError, "no value"),
        ("r ~ Normal(0, 1)\nm ~ Bernoulli(r)", "m", 50, {}, ValueError, "no value"),
        ("r ~ Normal(0, 1)\nk ~ iid(Poisson(r), 2)\nm = sum(k) > 1", "m", 50, {}, ValueError, "no value"),
        ("m = weighted(2, Normal(0, 1))", "m", 1, {}, flatppl.CompilationError, "normalize"),
        ("m = normalize(weighted(x -> x[1], Uniform(stdsimplex(3))))", "m", 1, {}, flatppl.CompilationError, "no rule"),
    ],
)
def test_bad_requests(source, name, n, arguments, error, message):
    with pytest.raises(error, match=message):
        flatppl.flatppl(source).sample(name, n, **arguments)


def toys(source, start, stop, rules=TOYS, seed=9):
    index = P.variable("toy", (), P.Kind.INT)
    return Sampler(nodes_of(sample(measure_of(source), Key.from_seed(seed).at(index), rules)), index)(start, stop)


def test_a_toy_depends_only_on_the_seed_and_its_number():
    source = "Poisson.(linspace(1, 40, 5000))"
    (every,) = toys(source, 0, 30)
    np.testing.assert_array_equal(toys(source, 17, 20)[0], every[17:20])
    assert (toys(source, 0, 30, seed=10)[0] != every).mean() > 0.8


def test_padding_does_not_change_the_events():
    source = "PoissonProcess(weighted(20, Exponential(1)))"
    (counts, roomy), (same, tight) = toys(source, 0, 50), toys(source, 0, 50, Sampling(padded=True, capacity=10))
    np.testing.assert_array_equal(counts, same)
    np.testing.assert_array_equal(roomy[:, :10], tight)
    assert counts.max() <= roomy.shape[1] and (roomy > 0).all()


def test_continued_poisson_is_drawn_only_in_toys():
    source = f"{PHYSICS}m = hep.ContinuedPoisson.([3.5, 40])"
    np.testing.assert_array_equal(toys(source, 0, 20), toys("Poisson.([3.5, 40])", 0, 20))
    with pytest.raises(flatppl.CompilationError, match="not a probability measure"):
        toys(source, 0, 1, Sampling())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Poisson.([2.5, 3])", [[2.5, 3]]),
        ("joint(a = iid(Gamma(3, 2), 2), b = Categorical([0.2, 0.5, 0.3]), c = Dirac(4))", [[1.5, 1.5], 2.1, 4]),
        ("a ~ Normal(2, 1)\nb ~ Binomial(5, a / 8)\nm = lawof(record(a = a, b = b))", [2, 1.25]),
        (f"normalize({TWO})", [1.4]),
        ("ksuperpose(Normal, [0.25, 0.75], [0, 8], 1)", [6]),
        ("locscale(Uniform(interval(0, 4)), 1, 3)", [7]),
        ("Wishart(3, 2 * eye(2))", [6 * np.eye(2)]),
        ("InverseWishart(7, 2 * eye(2))", [np.eye(2) / 2]),
        ("joint(a = Dirichlet([1, 3]), b = Multinomial(4, [0.25, 0.75]))", [[0.25, 0.75], [1, 3]]),
        ("BinnedPoissonProcess([0, 1, 4], weighted(3, Lebesgue(interval(0, 9))))", [[3, 9]]),
    ],
)
def test_expected_values(source, expected):
    for node, value in zip(nodes_of(expected_value(measure_of(source))), expected, strict=True):
        np.testing.assert_allclose(node.value, value)


@pytest.mark.parametrize("source", ["Cauchy(0, 1)", "pushfwd(exp, Normal(0, 1))", "PoissonProcess(Normal(0, 1))"])
def test_a_mean_without_a_closed_form_is_refused(source):
    with pytest.raises(flatppl.CompilationError, match="mean"):
        expected_value(measure_of(source))
