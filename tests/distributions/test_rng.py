"""The generator, its loops, and RNG states in queries."""

import jax
import numpy as np
import pytest
from helpers import evaluate
from scipy import stats

import flatppl
from flatppl import program as P
from flatppl.program.interpreter import Interpreter
from flatppl.program.loops import repeat
from flatppl.program.random import Key


def test_the_hash_is_splitmix64():
    """The published first output for the seed 1234567."""
    high, low = Key(Key.from_seed(1234567).args, salt=0x9E3779B97F4A7C15).words()
    assert int(high.value) << 32 | int(low.value) == 6457827717110365317


def test_neighbouring_keys_are_independent():
    index = np.arange(300)
    key = Key.from_seed(0)
    u = key.at(index[:, None]).at(index).uniform().value
    other = key.branch(0).at(index[:, None]).at(index).uniform().value
    next_seed = Key.from_seed(1).at(index[:, None]).at(index).uniform().value
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-3
    upper = np.triu_indices(300, 1)
    for a, b in ((u[1:], u[:-1]), (u[:, 1:], u[:, :-1]), (u[upper], u.T[upper]), (u, other), (u, next_seed)):
        assert stats.chisquare(np.histogram2d(a.ravel(), b.ravel(), 20)[0].ravel()).pvalue > 1e-3


@pytest.mark.parametrize("grow", [lambda x, by: x * by, lambda x, by: P.total(x * by * np.full(2, 0.5))])
def test_a_loop_stops_for_each_element_by_itself(grow):
    """The second body has an array of its own, so it runs as a plain scan."""
    by, lanes = P.variable("by"), P.variable("lanes", (4,))
    result = repeat(lambda step, x: [x > 10, grow(x, by)], [1.0], 8, needed=by < 50)
    (got,) = Interpreter([lanes], P.vectorize([result], {by: lanes}, 4)).run(np.array([2.0, 5.0, 1.0, 60.0]))
    np.testing.assert_array_equal(got, [32, 125, np.nan, np.nan])


def normal_from(state):
    return evaluate(f"out, _ = rand(Normal(0, 1), {state})")


def test_seeds():
    assert normal_from("rnginit(258)") == normal_from("rnginit([2, 1, 0, 0, 0, 0, 0, 0])")
    seeds = ["0", "1", "[0]", "[0, 0]", "[1, 2]", "[2, 1]", "4294967296"]
    assert len({normal_from(f"rnginit({seed})") for seed in seeds}) == len(seeds)
    assert normal_from(f"rngstate({[*b'FPS1', *range(16)]})") != normal_from(f"rngstate({[*b'FPS1', *range(1, 17)]})")


def test_spellings_and_sequences():
    results = evaluate("""
        s = rnginit(7)
        a, t = rand(iid(Gamma(2, 1), [2, 3]), s)
        b, _ = rand(s, iid(Gamma(2, 1), [2, 3]))
        c, _ = builtin_sample(s, Gamma, record(shape = 2, rate = 1), 2, 3)
        d, _ = rand(iid(Gamma(2, 1), [2, 3]), t)
        flag, _ = rand(Bernoulli(1), t)
        events, _ = rand(PoissonProcess(weighted(100, Normal(0, 1))), t)
        out = (a, b, c, d, ifelse(flag, 5, 6), flag + 1, lengthof(events))
    """)
    a, b, c, d, chosen, two, count = results
    assert a.shape == (2, 3) and (a == b).all() and (a == c).all() and (a != d).all()
    assert (chosen, two) == (5, 2) and 60 < count < 140


def test_arrays_of_states_and_states_in_a_scan():
    each = evaluate("out = broadcast(s -> rand(Normal(0, 1), s)[1], rnginit.([4, 5]))")
    np.testing.assert_array_equal(each, [normal_from("rnginit(4)"), normal_from("rnginit(5)")])
    last, third = evaluate("""
        states = scan((s, k) -> rand(Normal(0, 1), s)[2], rnginit(4), [1, 2])
        second = rand(Normal(0, 1), rand(Normal(0, 1), rnginit(4))[2])[2]
        out = (rand(Normal(0, 1), states[2])[1], rand(Normal(0, 1), second)[1])
    """)
    assert last == third


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("rnginit(-1)", "seed"),
        ("rnginit([1, 256])", "seed"),
        ("rnginit(1.5)", "integer"),
        ("rngstate([1, 2, 3])", "no state"),
        (f"rngstate({list(range(20))})", "no state"),
        ("rand(Normal(0, 1), 3)", "RNG state"),
        ("rand(Normal, rnginit(1))", "kernel"),
        ("rand(truncate(Normal(0, 1), posreals), rnginit(1))", "normalize"),
        ("rand(normalize(weighted(x -> x^2, Normal(0, 1))), rnginit(1))", "Module.sample"),
        ("rand(normalize(truncate(iid(Normal(0, 1), 2), cartpow(posreals, 2))), rnginit(1))", "multivariate"),
    ],
)
def test_misuse(expression, message):
    with pytest.raises(flatppl.CompilationError, match=message):
        evaluate(f"out = {expression}")


QUERY = """
r = elementof(posreals)
state = rnginit(3)
m = joint(
    gamma = iid(Gamma(r, 1), 3), counts = Poisson.(r * [1, 30]), flag = Bernoulli(1 / r),
    far = normalize(truncate(Normal(0, r), interval(40, 50))), path = markovchain(x -> Normal(x, r), 0, 2),
)
x, after = rand(m, state)
"""


def test_jax_draws_what_numpy_does_also_without_x64():
    expected, got = evaluate(QUERY, "x", r=2.0), flatppl.flatppl(f"{QUERY}inputs = r\noutputs = x").compile()(2.0)
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, 2e-5, 1e-6)
    assert got["flag"].dtype == got["counts"].dtype == np.int32


def test_states_as_arguments_and_under_vmap():
    module = flatppl.flatppl(f"{QUERY}inputs = (r, state)\noutputs = (x, after)")
    with jax.enable_x64(False), pytest.raises(ValueError, match="x64"):
        module.compile()
    with jax.enable_x64(True):
        states = flatppl.flatppl("outputs = rnginit.([3, 4])").compile()()
        x, after = jax.vmap(module.compile(dtype="float64", autodiff=False), (None, 0))(2.0, states)
        assert (after.dtype, after.shape) == (np.uint64, (2, 2)) and (after != states).all()
    for lane, seed in enumerate((3, 4)):
        for name, value in evaluate(QUERY.replace("rnginit(3)", f"rnginit({seed})"), "x", r=2.0).items():
            np.testing.assert_allclose(np.asarray(x[name])[lane], value, 1e-12)


def test_a_gamma_draw_moves_with_its_shape_at_a_fixed_quantile():
    source = "a = elementof(posreals)\ninputs = a\noutputs = rand(iid(Gamma(a, 1), 6), rnginit(1))[1]"
    with jax.enable_x64(True):
        x, slope = jax.jvp(flatppl.flatppl(source).compile(dtype="float64"), (0.8,), (1.0,))
    u = stats.gamma.cdf(x, 0.8)
    np.testing.assert_allclose(slope, (stats.gamma.ppf(u, 0.8 + 1e-5) - stats.gamma.ppf(u, 0.8 - 1e-5)) / 2e-5, 1e-6)
