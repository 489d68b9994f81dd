"""HS3 files against closed forms, SciPy and quadrature."""

import json
import math

import numpy as np
import pytest
from importing import log_likelihood, value_of
from scipy import integrate, special, stats

import flatppl
from flatppl.api.module import settings_of
from flatppl.importers.formats import from_json
from flatppl.importers.imported import lean

VALUES = {"mean": 4.0, "s": 1.5, "c": 0.3, "f": 0.25, "n": 7.0, "down": -1.2}
EVENTS = np.array([1.2, 3.3, 4.1, 8.5])
X, Y = {"name": "x", "min": 1.0, "max": 9.0}, {"name": "y", "min": -1.0, "max": 2.0}
GAUSS = {"name": "g", "type": "gaussian_dist", "x": "x", "mean": "mean", "sigma": "s"}
FALLING = {"name": "e", "type": "exponential_dist", "x": "x", "c": "c"}
IN_Y = {"name": "gy", "type": "gaussian_dist", "x": "y", "mean": 0, "sigma": "s"}
UNBINNED = {"name": "d", "type": "unbinned", "axes": [X], "entries": EVENTS[:, None].tolist()}


def document(*distributions, data=UNBINNED, functions=(), values=VALUES, **more):
    """Its likelihood is that of the last distribution."""
    point = [{"name": name, "value": value} for name, value in values.items()]
    point.append({"name": "nominal", "value": 1.4, "const": True})
    axes = [X, Y, {"name": "c", "min": 0.0, "max": 2.0}]
    return {
        "metadata": {"hs3_version": "0.2"},
        "distributions": list(distributions),
        "functions": list(functions),
        "data": [data],
        "likelihoods": [{"name": "L", "distributions": [distributions[-1]["name"]], "data": ["d"]}],
        "domains": [{"name": "default_domain", "type": "product_domain", "axes": axes}],
        "parameter_points": [{"name": "default_values", "parameters": point}],
        **more,
    }


def of(kind, **fields):
    return {"name": "model", "type": kind, **fields}


def score(spec, values=VALUES):
    module = flatppl.from_hs3(json.dumps(spec))
    found = log_likelihood(lean(module), {**values, "nominal": 1.4})
    assert log_likelihood(flatppl.flatppl(module.source), {**values, "nominal": 1.4}, "L") == found
    return found


def normalised(shape, low=1, high=9):
    mass = integrate.quad(shape, low, high, epsabs=0, epsrel=1e-12, limit=200)[0]
    return lambda x: shape(x) / mass


gauss, falling = normalised(stats.norm(4, 1.5).pdf), normalised(lambda x: np.exp(-0.3 * x))
in_y = normalised(stats.norm(0, 1.5).pdf, -1, 2)
ball = stats.crystalball(1.2, 7, 0, 1.5).pdf
EFFICIENCY = {"name": "eff", "type": "generic_function", "expression": "f + x/10"}


@pytest.mark.parametrize(
    ("distribution", "shape"),
    [
        (of("normal_dist", x="x", mean="-2.5", sigma="s"), stats.norm(-2.5, 1.5).pdf),
        (of("exponential_dist", x="x", c="c"), falling),
        (of("exponential_dist", x="x", c="down"), lambda x: np.exp(1.2 * x)),
        (of("lognormal_dist", x="x", mu="f", sigma="s"), stats.lognorm(1.5, scale=math.exp(0.25)).pdf),
        (of("generalized_normal_dist", x="x", mean="mean", alpha="s", beta=3), stats.gennorm(3, 4, 1.5).pdf),
        (of("gamma_dist", x="x", gamma="n", beta="c", mu=0.0), stats.gamma(7, scale=0.3).pdf),
        (of("crystalball_dist", m="x", m0="mean", sigma="s", alpha=1.2, n="n"), lambda x: ball(x - 4)),
        (of("crystalball_dist", m="x", m0="mean", sigma="s", alpha="down", n="n"), lambda x: ball(4 - x)),
        (of("crystalball_dist", m="x", m0="mean", sigma="s", alpha=1.2, n_L="n", n_R=7), lambda x: ball(-abs(x - 4))),
        (of("argus_dist", mass="x", resonance=10, slope="down", power=0.5), stats.argus(math.sqrt(2.4), scale=10).pdf),
        (of("polynomial_dist", x="x", coefficients=["1.0", "c", "f"]), lambda x: 1 + 0.3 * x + 0.25 * x**2),
        (of("chebychev_dist", x="x", coefficients=["c", "f"]), np.polynomial.Chebyshev([1, 0.3, 0.25], [1, 9])),
        (of("bernstein_poly_dist", x="x", coefficients=["c", "n"]), lambda x: 0.3 * (9 - x) + 7 * (x - 1)),
        (of("generic_dist", expression="TMath::Sqrt(x) + s"), lambda x: np.sqrt(x) + 1.5),
        (of("density_function_dist", function="eff"), lambda x: 0.25 + x / 10),
        (of("log_density_function_dist", function="eff"), lambda x: np.exp(x / 10)),
        (of("efficiency_product_pdf_dist", pdf="g", eff="eff"), lambda x: (0.25 + x / 10) * gauss(x)),
        (of("product_dist", factors=["g", "e"]), lambda x: gauss(x) * falling(x)),
        (of("mixture_dist", summands=["g", "e"], coefficients=["f"]), lambda x: 0.25 * gauss(x) + 0.75 * falling(x)),
        (
            of("mixture_dist", summands=["g", "u"], coefficients=["n", 1], extended=False),
            lambda x: 7 * gauss(x) + 1 / 8,
        ),
        (of("mixture_dist", summands=["g", "h"], coefficients=[0.5]), lambda x: gauss(x) + np.where(x < 5, 1, 3) / 16),
    ],
)
def test_densities_are_normalised_on_the_range(distribution, shape):
    flat = {"name": "u", "type": "uniform_dist", "x": ["x"]}
    steps = {"name": "h", "type": "histogram_dist", "data": {"axes": [{**X, "nbins": 2}], "contents": [1, 3]}}
    spec = document(GAUSS, FALLING, flat, steps, distribution, functions=[EFFICIENCY])
    assert score(spec) == pytest.approx(np.log(normalised(shape)(EVENTS)).sum(), rel=1e-9)


@pytest.mark.parametrize(
    ("distribution", "intensity", "rate"),
    [
        (of("mixture_dist", summands=["g", "e"], coefficients=["n", 2]), lambda x: 7 * gauss(x) + 2 * falling(x), 9),
        (of("rate_extended_dist", rate="n", dist="g"), lambda x: 7 * gauss(x), 7),
        (of("rate_density_dist", x="x", density="eff"), lambda x: 0.25 + x / 10, 6),
    ],
)
def test_extended_likelihoods(distribution, intensity, rate):
    spec = document(GAUSS, FALLING, distribution, functions=[EFFICIENCY])
    assert score(spec) == pytest.approx(np.log(intensity(EVENTS)).sum() - rate, rel=1e-10)


def test_binned_data():
    axis = {"name": "x", "edges": [1, 4, 9]}
    data = {"name": "d", "type": "binned", "axes": [axis], "contents": [2, 3]}
    assert score(document(GAUSS, data=data)) == pytest.approx(2 * np.log(gauss(2.5)) + 3 * np.log(gauss(6.5)))
    rates = [7 * integrate.quad(gauss, *ends)[0] for ends in ((1, 4), (4, 9))]
    counts = of("bincounts_extended_dist", rate="n", dist="g", axes=[axis])
    assert score(document(GAUSS, counts, data=data)) == pytest.approx(stats.poisson.logpmf([2, 3], rates).sum())


def test_two_observables():
    y = np.array([0.5, -0.2, 1.0, 1.9])
    data = {**UNBINNED, "axes": [Y, X], "entries": np.stack([y, EVENTS], 1).tolist()}
    peak = {"name": "peak", "type": "product_dist", "factors": ["g", "gy"]}
    assert score(document(GAUSS, IN_Y, peak, data=data)) == pytest.approx(np.log(gauss(EVENTS) * in_y(y)).sum())
    flat = {"name": "flat", "type": "uniform_dist", "x": ["y", "x"]}
    mixed = of("mixture_dist", summands=["peak", "flat"], coefficients=["f"])
    wanted = np.log(0.25 * gauss(EVENTS) * in_y(y) + 0.75 / 24).sum()
    assert score(document(GAUSS, IN_Y, peak, flat, mixed, data=data)) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("constraint", "wanted"),
    [
        ({"type": "gaussian_dist", "x": "nominal", "mean": "s", "sigma": 0.2}, stats.norm.logpdf(1.4, 1.5, 0.2)),
        ({"type": "gaussian_dist", "x": "s", "mean": "nominal", "sigma": "f"}, stats.norm.logpdf(1.4, 1.5, 0.25)),
        ({"type": "poisson_dist", "x": "nominal", "mean": "s"}, 1.4 * math.log(1.5) - 1.5 - math.lgamma(2.4)),
        ({"type": "lognormal_dist", "x": "s", "mu": 0, "sigma": 0.5}, stats.lognorm.logpdf(1.5, 0.5)),
        (
            {"type": "multivariate_normal_dist", "x": ["s", "mean"], "mean": [1, 2], "covariances": [[2, 1], [1, 3]]},
            stats.multivariate_normal.logpdf([1.5, 4], [1, 2], [[2, 1], [1, 3]]),
        ),
    ],
)
def test_a_constraint_counts_once(constraint, wanted):
    spec = document(GAUSS, {"name": "k", **constraint}, of("product_dist", factors=["g", "k"]))
    spec["likelihoods"] = [{"name": "L", "distributions": ["model"] * 2, "data": ["d"] * 2, "aux_distributions": ["k"]}]
    assert score(spec) == pytest.approx(2 * np.log(gauss(EVENTS)).sum() + wanted, rel=1e-10)


def test_a_constraint_is_normalised_on_the_range_of_its_global_observable():
    constraint = {"name": "k", "type": "gaussian_dist", "x": "nominal", "mean": "s", "sigma": 0.8}
    spec = document(GAUSS, constraint, of("product_dist", factors=["g", "k"]))
    spec["domains"][0]["axes"].append({"name": "nominal", "min": 0, "max": 10})
    wanted = np.log(gauss(EVENTS)).sum() + np.log(normalised(stats.norm(1.5, 0.8).pdf, 0, 10)(1.4))
    assert score(spec) == pytest.approx(wanted, rel=1e-10)


def test_a_counting_experiment():
    total = {"name": "total", "type": "sum", "summands": ["n", "scaled"]}
    functions = [total, {"name": "scaled", "type": "product", "factors": ["s", 2]}]
    spec = document(
        of("poisson_dist", x="k", mean="total"), data={"name": "d", "type": "point", "value": 12}, functions=functions
    )
    assert score(spec) == pytest.approx(stats.poisson.logpmf(12, 10))


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("1/2 - s - -3e-1", -0.7),
        ("-s^2 + 2**-1^2 + (-s)^2", 0.5),
        ("s > 1 && !(s >= 2) || FALSE ? PI : 0", math.pi),
        ("s < 1 ? 1 : s < 2 ? 2 : 3", 2),
        ("(s > 1) * 4 + !s + (s && 0)", 4),
        ("pow(s, 2) + max(s, .5) * TMath::Power(2, 3) + log(EULER) + TMath::Pi()", 15.25 + math.pi),
        ("erfc(s) + abs(atan2(-1, s))", special.erfc(1.5) + math.atan2(1, 1.5)),
    ],
)
def test_expressions(expression, wanted):
    spec = document(GAUSS, functions=[{"name": "exp", "type": "generic_function", "expression": expression}])
    assert value_of(flatppl.from_hs3(json.dumps(spec)), "exp", {"s": 1.5}) == pytest.approx(wanted)


def template_model(*modifiers):
    axis = {"name": "bin", "min": 0, "max": 2, "nbins": 2}
    signal = {"name": "sig", "data": {"contents": [5, 6]}, "modifiers": [{"name": "mu", "type": "normfactor"}]}
    background = {"name": "bkg", "data": {"contents": [40, 2], "errors": [4, 1]}, "modifiers": list(modifiers)}
    data = {"name": "d", "type": "binned", "axes": [axis], "contents": [50, 7]}
    return document(of("histfactory_dist", axes=[axis], samples=[signal, background]), data=data, values={"a": 0.0})


def continued(count, rate):
    return np.sum(count * np.log(rate) - rate - special.gammaln(np.add(count, 1)))


GAMMAS, NAMES = np.array([1.1, 0.8]), ["g0", "g1"]
SHIFT = {"type": "histosys", "parameter": "a", "data": {"lo": {"contents": [36, 0.5]}, "hi": {"contents": [43, 4]}}}
SCALE = {"type": "normsys", "name": "a", "data": {"lo": 0.8, "hi": 1.1}}
UNIT = stats.norm.logpdf(-2)


@pytest.mark.parametrize(
    ("modifier", "background", "constraint"),
    [
        (SHIFT, [32, 0], UNIT),
        ({**SHIFT, "interpolation": "parabolic"}, [31.5, 0], UNIT),
        (SCALE, np.array([40, 2]) * 0.64, UNIT),
        ({**SCALE, "interpolation": "lin", "constraint": "Const"}, np.array([40, 2]) * 0.6, 0),
        ({"type": "shapefactor", "parameters": NAMES}, [44, 1.6], 0),
        ({"type": "staterror", "parameters": NAMES}, [44, 1.6], continued(np.array([100, 4]), GAMMAS * [100, 4])),
        (
            {"type": "staterror", "parameters": NAMES, "constraint_type": "Gauss"},
            [44, 1.6],
            stats.norm.logpdf(1, GAMMAS, [0.1, 0.5]).sum(),
        ),
        ({"type": "shapesys", "parameters": NAMES, "data": {"vals": [0.5, 0]}}, [44, 1.6], continued(4, 4.4)),
    ],
)
def test_histfactory(modifier, background, constraint):
    values = {"mu": 1.5, "a": -2.0, "g0": 1.1, "g1": 0.8}
    wanted = stats.poisson.logpmf([50, 7], np.add([7.5, 9], background)).sum() + constraint
    assert score(template_model(modifier), values) == pytest.approx(wanted, rel=1e-12)


def test_settings_come_from_the_analysis():
    spec = template_model({**SCALE, "name": "a-b"}, {"type": "shapesys", "name": "k", "data": {"vals": [0.5, 0]}})
    spec["likelihoods"].insert(0, {**spec["likelihoods"][0], "name": "asimov"})
    spec["domains"].append({"name": "narrow", "type": "product_domain", "axes": [{"name": "mu", "min": 0, "max": 3}]})
    fields = {"domains": ["narrow"], "parameters_of_interest": ["mu"]}
    spec["analyses"] = [{"name": name, "likelihood": name, **fields} for name in ("asimov", "L")]
    module = from_json(json.dumps(spec))
    for settings in (settings_of(module), settings_of(flatppl.flatppl(module.source))):
        mu, alpha, first, second = (
            settings.parameters[k] for k in ("mu", "alpha_a_b", "gamma_k_bin_0", "gamma_k_bin_1")
        )
        assert (settings.poi, settings.likelihood, mu.init, mu.lo, mu.hi) == ("mu", "L", 1, 0, 3)
        assert (alpha.name, alpha.width, first.width, first.fixed, second.fixed) == ("alpha_a-b", 1, 0.5, False, True)
        assert (settings.channels[0].observed, settings.channels[0].expected) == ("d", "model_expected")
    assert settings_of(flatppl.from_hs3(json.dumps(spec), analysis="asimov")).likelihood == "asimov"


def formula(expression):
    return document(of("generic_dist", expression=expression))


@pytest.mark.parametrize(
    ("spec", "place", "cause"),
    [
        ({}, "$", "`metadata` is missing"),
        (document(of("decay_dist", x="x")), "$.distributions[0].type", "`decay_dist` is not supported"),
        (document(GAUSS, GAUSS), "$.distributions[1]", "already used"),
        (document(of("gaussian_dist", x="x", mean=0)), "$.distributions[0]", "`sigma` is missing"),
        (document({**GAUSS, "sigma": "x"}), "$.distributions[0].sigma", "cannot depend on the observable"),
        (document({**GAUSS, "sigma": -1}), "$", "must be positive"),
        (document(of("mixture_dist", summands=["model"], x="x")), "$.distributions[0].summands[0]", "itself"),
        (
            document(GAUSS, of("mixture_dist", summands=["g", "G"])),
            "$.distributions[1].summands[1]",
            "did you mean `g`",
        ),
        (document(GAUSS, functions=[{"name": "s", "type": "derivative"}]), "$.functions[0].type", "not supported"),
        (document(GAUSS, data={**UNBINNED, "weights": [1, 2, 1, 1]}), "$.data[0].weights[1]", "weighted"),
        (document(GAUSS, data={**UNBINNED, "entries": [[2], [10]]}), "$.data[0].entries[1]", "from 1.0 to 9.0"),
        (document(GAUSS, data={**UNBINNED, "entries": [[2], [3, 4]]}), "$.data[0].entries[1]", "1 value"),
        (document(IN_Y), "$.likelihoods[0].distributions[0]", "none of the axes"),
        (formula("x == 1"), "$.distributions[0].expression", "equality"),
        (formula("x + __import__('os')"), "$.distributions[0].expression", "`__import__` is not supported"),
        (formula("x; y"), "$.distributions[0].expression", "character 2"),
        (formula("x * z"), "$.distributions[0].expression", "`z` is no function"),
        (formula("(" * 99 + "x" + ")" * 99), "$.distributions[0].expression", "nested"),
        (template_model({"type": "lumi"}), "$.distributions[0].samples[1].modifiers[0].type", "not supported"),
        (
            template_model({**SCALE, "constraint": "LogNormal"}),
            "$.distributions[0].samples[1].modifiers[0].constraint",
            "not supported",
        ),
    ],
)
def test_refusals_give_the_path(spec, place, cause):
    with pytest.raises(flatppl.CompilationError, match=cause) as caught:
        flatppl.from_hs3(json.dumps(spec))
    assert caught.value.stage == "hs3" and caught.value.message.startswith(f"{place}: ")
