"""Scans, factorisations and complex arithmetic as stages, against JAX's derivatives of the plain program."""

import numpy as np
import pytest

import flatppl
from flatfit.arguments import prepare
from flatfit.objective.traced import ProgramDerivatives

HEAD = """
b = elementof(cartpow(interval(0.05, 0.95), 4))
x = sin.(linspace(0.0, 30.0, 70))
y = cos.(linspace(0.0, 11.0, 70))
t = [0.0, 0.4, 1.1, 1.5, 2.7]
d2[.i, .j] := (t[.i] - t[.j])^2
K = b[1] .* exp.(d2 ./ (-b[2])) .+ b[3] .* eye(5)
A = K .+ b[4] .* rowstack([t, t .^ 2, cos.(t), t, t .- 1])
p = (u = b[1], v = b[2], w = b[3])
"""
CASES = {
    "linear scan": ("Normal.(0.0, sqrt.(scan((s, e, p) -> p.u + p.v * e^2 + p.w * s, b[4], x, p)))", "y"),
    "forgetful scan": ("Normal.(scan((s, e, p) -> p.u * e + 0.01 * p.w * s, b[4], x, p), 1.0)", "y"),
    "nonlinear scan": ("Normal.(scan((s, e, p) -> p.u * tanh(s + p.v * e) + p.w, b[4], x, p), 1.0)", "y"),
    "switching scan": ("Normal.(scan((s, e, p) -> p.u * s + ifelse(s > 0.5, -p.v, p.w), b[4], x, p), 1.0)", "y"),
    "record scan": (
        "Normal.(scan((s, e, p) -> (m = p.u*s.m - p.v*s.v + e, v = s.m + p.w*s.v), (m = b[4], v = 0), x, p).m, 2.0)",
        "y",
    ),
    "Gaussian process": ("MvNormal(b[4] .* t, K)", "sin.(t)"),
    "repeated Gaussian": ("iid(MvNormal(b[4] .* t, K), 2)", "[sin.(t), t]"),
    "Gaussians that differ": ("((s, K) -> MvNormal(zeros(5), s * K)).([1.0, b[4]], [K])", "[sin.(t), t]"),
    "factor": ("Normal.(lower_cholesky(K) * (b[4] .+ t), 1.0)", "sin.(t)"),
    "solve": ("Normal.(linsolve(A, b[1] .* t) .+ logabsdet(A), 1.0)", "sin.(t)"),
    "amplitude": ("Normal.(abs2.(1 .+ b[1] * cis(b[2]) ./ (b[3]^2 .- x .- im * b[4])), 1.0)", "y"),
    "complex functions": (
        "Normal.(real.(sqrt.(x .+ im * b[1]) .* log.(b[2] .- im .* y)) .+ abs((b[3] + im)^b[4] + sum(cis.(b))), 1.0)",
        "y",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_stages_reach(name):
    objective = prepare(flatppl.flatppl(HEAD + "L = likelihoodof(functionof({}), {})".format(*CASES[name]))).objective
    programs, points = objective.programs, np.random.default_rng(0).uniform(0.2, 0.8, (8, 4))
    assert programs.derivatives.left_to_jax is None
    want = ProgramDerivatives([programs.theta], programs.total)(points)
    for count in (1, 8):
        for got, exact in zip(objective.derivatives(points[:count]), want, strict=True):
            np.testing.assert_allclose(got, exact[:count], rtol=1e-9, atol=1e-10 * abs(exact).max())
    information = objective.information(points[:1])
    assert information is None or np.linalg.eigvalsh(information).min() > -1e-8
