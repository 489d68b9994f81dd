"""Each fast path against the plain evaluation of the same terms."""

import numpy as np
import pytest

import flatfit
import flatppl
from flatfit.arguments import prepare
from flatfit.objective.staged import total_of
from flatppl import program as P
from flatppl.executors import numpy_executor
from flatppl.executors.numpy_executor import HostProgram, core_count
from flatppl.program.hessian import derivatives
from flatppl.program.interpreter import Interpreter

ROWS = 70_001  # odd, so that the last chunk and the last slab are short
RNG = np.random.default_rng(0)
REALS, COUNTS = RNG.gamma(3.0, 1.0, ROWS), RNG.poisson(2.0, ROWS)


def likelihood(law, observed, size=3, **data):
    data = {name: np.asarray(values) for name, values in {**data, "seen": observed}.items()}
    sets = {"f": "reals", "i": "integers", "b": "booleans"}
    lines = [f"{name} = external(cartpow({sets[x.dtype.kind]}, {list(x.shape)}))" for name, x in data.items()]
    lines += [f"n = {len(observed)}", f"b = elementof(cartpow(interval(0.05, 0.95), {size}))", f"y ~ {law}"]
    return flatppl.flatppl("\n".join([*lines, "L = likelihoodof(kernelof(y), seen)"])).set(**data)


def assert_same_as_plain(objective):
    programs, x = objective.programs, np.random.default_rng(1).uniform(0.2, 0.8, objective.size)
    total = total_of(programs.terms)
    gradient, hessian = derivatives(total, programs.theta)
    with np.errstate(all="ignore"):
        plain = Interpreter([programs.theta], [total, gradient, -hessian.dense()]).run(x)
    for got, want in zip(objective.derivatives(x[None]), plain, strict=True):
        np.testing.assert_allclose(got[0], want, rtol=1e-10, atol=1e-11 * np.abs(want).max())


def largest_step(objective):
    return max(P.unbroadcast(node).size for node in P.ancestors(objective.programs.derivatives.batched.outputs))


@pytest.mark.parametrize(
    ("law", "observed"),
    [
        ("Normal(b[1] + 1e6, b[2])", REALS + 1e6),
        ("LogNormal(b[1], b[2])", REALS),
        ("Gamma(b[1], b[2])", REALS),
        ("Exponential(b[1])", REALS),
        ("Beta(b[1], b[2])", REALS / 50),
        ("Poisson(b[1] * b[2])", COUNTS),
        ("Poisson(exp(b[1]))", COUNTS),
        ("Binomial(30, invlogit(b[1]))", COUNTS),
        ("Bernoulli(b[1])", COUNTS > 1),
        ("NegativeBinomial2(b[1], b[2])", COUNTS),
        ("superpose(weighted(0.25, Dirac(0)), weighted(0.75, Poisson(b[1])))", COUNTS),
    ],
)
def test_summaries_take_the_place_of_the_rows(law, observed):
    objective = prepare(likelihood(f"iid({law}, n)", observed)).objective
    assert largest_step(objective) < 50
    assert_same_as_plain(objective)


MIXTURE = "iid(normalize(superpose(weighted(b[1], Normal(3.0, b[2])), Exponential(b[3]))), n)"


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize(
    ("law", "observed"),
    [
        (MIXTURE, REALS),
        ("Poisson.(1e9 .* (b[1] .+ b[2] .* x))", RNG.poisson(1e9 * (0.5 + 0.7 * REALS))),
        ("Normal.(1e6 .+ b[1] .* x, b[2] .+ b[3] .* x)", 1e6 + REALS[::-1]),
        ("Cauchy.(ifelse.(x .> 3.0, log.(b[1] .* x .- 3.0 * b[1]), b[2]), b[3])", REALS[::-1]),
    ],
)
def test_the_fused_pass(law, observed, backend):
    objective = prepare(likelihood(law, observed, x=REALS), backend=backend).objective
    batched = objective.programs.derivatives.batched
    assert HostProgram(batched.inputs, batched.outputs).loops
    assert_same_as_plain(objective)


def test_a_long_pass_on_two_threads():
    objective = prepare(likelihood(MIXTURE, RNG.gamma(3.0, 1.0, 2 * ROWS)), backend="numpy").objective
    batched = objective.programs.derivatives.batched
    assert {loop.threads for loop in HostProgram(batched.inputs, batched.outputs).loops} == {min(2, core_count())}
    assert_same_as_plain(objective)


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_the_weighted_gram_matrix(on_accelerator, monkeypatch):
    monkeypatch.setattr(numpy_executor, "has_accelerator", lambda: on_accelerator)
    model = likelihood("Bernoulli.(invlogit.(b[1]^2 .+ X * b))", COUNTS > 1, 20, X=RNG.normal(size=(ROWS, 20)))
    objective = prepare(model, backend="jax").objective
    assert any(isinstance(node.op, P.Gram) for node in P.ancestors(objective.programs.derivatives.batched.outputs))
    assert_same_as_plain(objective)


def test_packing_keeps_a_long_model_small():
    def objective(count):
        factors = " * ".join(f"(1 + {0.01 * (k + 1)} * tanh(b[{k + 1}] - {0.1 + k / 100}))" for k in range(count))
        return prepare(likelihood(f"Poisson.({factors} .* [3.0, 5.0])", [4, 7], count)).objective

    few, many = objective(16), objective(64)
    sizes = [len(P.ancestors(x.programs.derivatives.batched.outputs)) for x in (few, many)]
    assert sizes[1] < 1.6 * sizes[0]
    assert_same_as_plain(many)


def test_a_start_from_a_sample_of_the_rows_ends_at_the_same_maximum():
    setup = prepare(likelihood("iid(Weibull(1 / b[1], 5 * b[2]), n)", np.sort(REALS), 2))
    assert setup.objective.thinned() is not None
    plain = flatfit.solver.newton.climb(setup.objective, setup.start[None], setup.box)
    np.testing.assert_allclose(setup.maximize(search=False).x, plain.x[0], rtol=1e-8)


def test_a_logistic_model_stays_finite_far_out():
    objective = prepare(likelihood("Bernoulli.(invlogit.(2000 * b[1] .* x))", [0, 1], 1, x=[1.0, 1.0])).objective
    np.testing.assert_allclose(
        np.hstack([a.ravel() for a in objective.derivatives(np.array([[0.5]]))]), [-1000, -2000, 0]
    )


@pytest.mark.parametrize(
    ("law", "has_one"),
    [
        ("Poisson.(exp.(b[1] .+ b[2] .* x))", True),
        ("Poisson.(b[1] .+ b[2] .* x)", True),
        ("Binomial.(9, invlogit.(b[1] .+ b[2] .* x))", True),
        ("Normal.(b[1] .+ b[2] .* x, b[3])", True),
        ("Normal.(b[1] .* x, b[1])", False),
        ("Normal.(b[1], b[2] .+ b[3] .* x)", False),
        ("Cauchy.(b[1] .* x, 1.0)", False),
        ("Poisson.(b[1] .+ exp.(b[2] .* x))", False),
        ("Normal.(sin.(b[1] .* x), 1.0)", False),
    ],
)
def test_only_proofs_skip_the_search(law, has_one):
    objective = prepare(likelihood(law, [1, 0, 4], x=[0.5, 1.0, 2.0])).objective
    assert objective.has_one_maximum() == has_one
