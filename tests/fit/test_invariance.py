"""A fit and its diagnosis do not depend on the units or the origin of a parameter."""

import warnings
from functools import cache

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import flatfit
import flatppl

DATA = """
x = [0.5, 1.0, 2.0, 3.0, 4.5, 6.0]
counts = [41, 30, 22, 11, 8, 3]
hits = [0, 0, 0, 1, 1, 1]
"""
#: In each, the parameter `p` has the lower end `low` and a start.
MODELS = {
    "regular": ("Poisson.(q .* exp.(-p .* x))", "counts", -np.inf, 0.1),
    "on a bound": ("Poisson.(q .+ p .* x)", "counts", 0.0, 1.0),
    "ridge": ("Poisson.((p + q) .* exp.(-0.4 .* x))", "counts", -np.inf, 3.0),
    "asymptote": ("Bernoulli.(invlogit.(p .* (x .- 2.5) .+ (q - 20) / 100))", "hits", -np.inf, 0.3),
    "kink": ("iid(Laplace(p, q), 5)", "[0.3, 9.1, 2.2, 5.0, 4.1]", -np.inf, 1.0),
}
QUICK = settings(max_examples=5, derandomize=True, deadline=None, phases=[Phase.generate])


@cache
def fitted(kind, unit=1.0, origin=0.0, has_start=True):
    law, observed, low, start = MODELS[kind]
    source = f"""{DATA}
    t = elementof(interval({origin + unit * low!r}, inf))
    q = elementof(posreals)
    p = (t - {origin!r}) / {unit!r}
    y ~ {law}
    L = likelihoodof(kernelof(y, t, q), {observed})
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", flatfit.FitWarning)
        starts = {"t": origin + unit * start, "q": 20.0} if has_start else None
        return flatfit.fit(flatppl.flatppl(source), start=starts)


def assert_same(kind, fit, unit, origin):
    plain = fitted(kind)
    if kind == "asymptote":  # whether `q` still matters on the way depends on the route
        assert "t" in {problem.kind: problem.parameters for problem in fit.problems}["unbounded"]
        return
    assert [(p.kind, p.parameters) for p in fit.problems] == [(p.kind, p.parameters) for p in plain.problems]
    assert fit.logdensity == pytest.approx(plain.logdensity, abs=1e-5)
    got = [(fit.values["t"] - origin) / unit, fit.values["q"], fit.errors["t"] / unit, fit.errors["q"]]
    np.testing.assert_allclose(got, [*plain.values.values(), *plain.errors.values()], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("kind", MODELS)
@QUICK
@given(power=st.floats(-9, 9), has_start=st.booleans())
def test_rescaling_a_parameter(kind, power, has_start):
    assert_same(kind, fitted(kind, unit=10**power, has_start=has_start), 10**power, 0.0)


@pytest.mark.parametrize("kind", MODELS)
@QUICK
@given(power=st.floats(0, 9), sign=st.sampled_from([-1.0, 1.0]))
def test_shifting_a_parameter_and_its_start(kind, power, sign):
    error = fitted(kind).errors["t"]
    origin = float(sign * 10**power * (error if np.isfinite(error) else 1.0))
    assert_same(kind, fitted(kind, origin=origin), 1.0, origin)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0.0), (1e9, 0.0), (1.0, 1e9), (1e-9, -1.0)])
def test_the_extremes(kind, unit, origin):
    error = fitted(kind).errors["t"]
    origin = float(origin * (error if np.isfinite(error) else 1.0))
    assert_same(kind, fitted(kind, unit, origin), unit, origin)
