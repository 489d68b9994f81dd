"""Compiled functions: arguments, results, run-time faults, queries and charts."""

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from jax.experimental import checkify
from scipy import stats

from flatppl import CompilationError, Context, Integration, flatppl

POISSON = """
    k = external(nonnegintegers)
    rate = elementof(posreals)
    inputs = (rate, k)
    outputs = logdensityof(Poisson(rate = rate), k)
"""
NORMAL = "s = elementof(reals); inputs = s; outputs = (logdensityof(Normal(0, s), 1.0), [s, 2.0], 7)"


def test_calls_and_transformations():
    f, expected = flatppl(POISSON).compile(), stats.poisson.logpmf(3, 2)
    assert repr(f) == "<CompiledFunction (rate: float32[], k: int32[]) -> float32[]>"
    for result in (f(2.0, 3), f(k=np.uint8(3), rate=2), jax.jit(jax.checkpoint(f))(2.0, 3)):
        assert (result.dtype, result.shape, float(result)) == (np.float32, (), pytest.approx(expected, rel=1e-6))
    assert (jax.grad(f)(2.0, 3), jax.hessian(f)(2.0, 3)) == pytest.approx((0.5, -0.75))
    assert jax.vmap(f, (0, None))(jnp.zeros(0), 3).shape == (0,)
    assert f(**f.example_input(1)) == pytest.approx(-1)
    assert list(flatppl(POISSON).set(k=3).compile().example_input()) == ["rate"]
    with pytest.raises(TypeError, match="autodiff=False"):
        jax.grad(flatppl(POISSON).compile(autodiff=False))(2.0, 3)


@pytest.mark.parametrize(
    ("args", "keywords", "error"),
    [
        ((2.0,), {}, TypeError),
        ((2.0, 3, 4), {}, TypeError),
        ((2.0, 3), {"k": 3}, TypeError),
        ((2.0,), {"n": 3}, TypeError),
        ((2.0, 3.0), {}, TypeError),
        ((2j, 3), {}, TypeError),
        (("2", 3), {}, TypeError),
        ((2.0, jnp.int8(3)), {}, TypeError),
        (([2.0], 3), {}, ValueError),
        ((2.0, 2**31), {}, ValueError),
        ((2.0, 2**70), {}, ValueError),
    ],
)
def test_bad_calls(args, keywords, error):
    with pytest.raises(error):
        flatppl(POISSON).compile()(*args, **keywords)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "float16"}, ValueError, "dtype"),
        ({"dtype": "float64"}, ValueError, "jax_enable_x64"),
        ({"checks": "off"}, ValueError, "checks"),
        ({"target": "tpu"}, ValueError, "target"),
        ({"integration": True}, TypeError, "Integration"),
        ({"integration": Integration(rtol=0)}, CompilationError, "tolerances"),
    ],
)
def test_bad_options(options, error, message):
    with jax.enable_x64(False), pytest.raises(error, match=message):
        flatppl(POISSON).compile(**options)


def test_both_precisions_side_by_side():
    module = flatppl("x = elementof(reals); inputs = x; outputs = (x + 1.0) - x")
    with jax.enable_x64(True):
        narrow, wide = module.compile(), module.compile(dtype=np.float64)
        assert (narrow(2**24), wide(2**24)) == (0, 1)
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        wide(1.0)


def test_structured_values_and_their_schema():
    f = flatppl("""
        t = load_data("never-opened.csv", cartpow(cartprod(x = reals, k = integers), 2))
        c = 2.0; same = 2.0
        r = (z = c * sum(t.x) + same, a = t.k)
        inputs = (t, c); outputs = (r, c > 0)
    """).compile()
    record, flag = f(pl.DataFrame({"k": [5, 6], "x": [1.0, 2.0]}), 10)
    assert (list(record), record["z"], record["a"].tolist(), flag.dtype) == (["z", "a"], 32, [5, 6], bool)
    assert repr(f) == (
        "<CompiledFunction (t: table[2]{x: float32[2], k: int32[2]}, c: float32[])"
        " -> ({z: float32[], a: int32[2]}, bool[])>"
    )
    assert f.schema["inputs"][1] == {
        "name": "c",
        "value": {"kind": "tensor", "index": 2, "dtype": "float32", "shape": (), "value_type": "real"},
    }
    assert (f.schema["multiple_outputs"], f.schema["output_names"]) == (True, ("r", None))
    with pytest.raises(TypeError, match="exactly the fields"):
        f({"x": [1.0, 2.0]}, 1.0)


def test_equal_text_is_compiled_once(compilations):
    text = "x = elementof(reals); inputs = x; outputs = 1.2345 * sin(x) * sum(x .* linspace(0, 1, 20))"
    first = flatppl(text).compile()
    first(1.0)
    assert len(compilations) == 1
    flatppl(text).compile()(2.0)
    assert len(compilations) == 1


def test_an_invalid_parameter_spoils_all_reals_of_its_lane():
    density, vector, count = jax.jit(jax.vmap(flatppl(NORMAL).compile()))(np.array([1.0, -1.0, np.nan]))
    np.testing.assert_array_equal(vector, [[1, 2], [np.nan, np.nan], [np.nan, np.nan]])
    assert (np.isnan(density).tolist(), count.tolist()) == ([False, True, True], [7, 7, 7])


def test_checks_raise():
    f = flatppl(NORMAL).compile(checks="raise")
    with pytest.raises(checkify.JaxRuntimeError, match="outside its declared value set"):
        f(-1.0)
    assert np.isnan(f(np.nan)[0])
    checked = jax.jit(checkify.checkify(f))
    assert checked(1.0)[0].get() is None and "outside its declared value set" in checked(0.0)[0].get()


def test_a_branch_that_is_not_taken_has_no_faults():
    f = flatppl("""
        s = elementof(reals); k = elementof(integers); inputs = (s, k)
        outputs = (ifelse(s > 0, logdensityof(Normal(0, s), 0.0), 1.0), ifelse(k < 3, [4.0, 5.0][k], 6.0))
    """).compile(checks="raise")
    assert f(-1.0, 3) == (1, 6)


def test_an_invalid_parameter_inside_a_scan():
    f = flatppl("""
        s = elementof(reals); inputs = s
        outputs = (scan((a, x, p) -> a + logdensityof(Normal(a, p * x), 0.0), 0.0, [1.0, 2.0], s)[2], s)
    """).compile()
    assert np.isnan(f(-1.0)[1]) and f(1.0)[1] == 1


@pytest.mark.parametrize("output", ["v[k]", "ifelse(v[k] > 4, 1.0, 2.0)", "1.0 * [4, 5][k]"])
def test_an_index_out_of_range_is_never_clamped(output):
    module = flatppl(f"v = [4.0, 5.0]; k = elementof(integers); inputs = k; outputs = {output}")
    f = module.compile()
    assert np.isnan(f(3)) and np.isnan(jax.jit(jax.vmap(f))(np.int32([0, 1, 2, 3]))).tolist() == [1, 0, 0, 1]
    with pytest.raises(checkify.JaxRuntimeError, match="FlatPPL: index out of range"):
        module.compile(checks="raise")(0)


@pytest.mark.parametrize(
    ("output", "bad", "message"),
    [
        ("1.0 * floor(x)", 1e10, "too wide"),
        ("quantile([1, 2], x)", 2.0, "between 0 and 1"),
        ("linsolve(diagmat([1, x]), [1, 1])[1]", 0.0, "singular"),
        ("stepwise([0, x, 2], [1, 2], 1.0)", 3.0, "must increase"),
    ],
)
def test_other_faults_raise_or_give_nan_under_jit(output, bad, message):
    f = flatppl(f"x = elementof(reals); inputs = x; outputs = {output}").compile()
    with pytest.raises(checkify.JaxRuntimeError, match=f"FlatPPL.*{message}"):
        f(bad)
    assert np.isfinite(f(0.5)) and np.isnan(f(np.nan)) and np.isnan(jax.jit(f)(bad))
    assert message in jax.jit(checkify.checkify(f))(bad)[0].get()


LINE = """
    slope = elementof(posreals); offsets = elementof(cartpow(reals, 2)); unused = elementof(reals)
    x = external(cartpow(reals, 2)); line = slope * x + offsets; total = sum(line)
    noisy ~ Normal.(line, 1.0); L = likelihoodof(kernelof(noisy), [0.0, 0.0])
"""


def test_queries():
    model, point = flatppl(LINE).set(x=[1.0, 2.0]), {"slope": 2.0, "offsets": [0.5, -1.0]}
    assert model.query("total").compile()(point) == 5.5
    assert "flatppl-query/model-1.flatppl" in model.query("total").source
    line, total = model.query(["line", "total"], layout="flat").compile()(theta=[2.0, 0.5, -1.0])
    assert (line.tolist(), total) == ([2.5, 3.0], 5.5)
    result = model.query({"ll": "logdensityof(L, point) # a comment"}).compile()(point)
    assert result["ll"] == pytest.approx(stats.norm.logpdf([2.5, 3.0]).sum())
    query = flatppl(LINE).query("line", inputs=["offsets", "x", "slope"], layout="flat", gradient=True)
    for f, args in ((query, ([1, 2],)), (query.set(x=[1.0, 2.0]).slice("outputs"), ())):
        line, jacobian = f.compile()([0.5, -1, 2], *args)
        assert (line.tolist(), jacobian.tolist()) == ([2.5, 3.0], [[1, 0, 1], [0, 1, 2]])
    with pytest.raises(ValueError, match="gradient=True"):
        query.logdensity()


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        ([], {}, "at least one output"),
        ("totl", {}, "no public binding named `totl`"),
        ({"twice": "2 * noisy"}, {}, "depends on one"),
        ("theta", {}, "needs for itself"),
        ("total", {"inputs": ["line"]}, "cannot be an input"),
        ("open", {}, "unbound size"),
        ("count", {"layout": "flat"}, "real scalars and vectors"),
        ("total", {"layout": "rows"}, "layout"),
    ],
)
def test_bad_queries(outputs, options, message):
    extra = "theta = 1; n = external(posintegers); open = elementof(cartpow(reals, n)); count = elementof(integers)"
    with pytest.raises(ValueError, match=message):
        flatppl(LINE + extra).query(outputs, **options)


def chart(written, **options):
    return flatppl(f"x = elementof({written}); inputs = x; outputs = 0.0").compile_transformed(
        logdensity=True, **options
    )


U = [0.5, -1, 0.25]


@pytest.mark.parametrize(
    ("written", "u", "x", "log_jacobian"),
    [
        ("interval(1, 5)", 0.5, 3.489837325, -0.061859607),
        ("interval(-inf, 2)", 0.5, 2 - np.exp(0.5), 0.5),
        ("cartpow(complexes, 1)", [[1, 2]], [1 + 2j], 0),
        ("ordered(3)", U, [0.5, 0.867879441, 2.151904858], -0.75),
        ("zerosum(4)", U, [*U, 0.25], 0),
        ("stdsimplex(4)", U, [0.354661244, 0.100261380, 0.306429692, 0.238647684], -5.952100770),
        (
            "corrcholesky(3)",
            U,
            [[1, 0, 0], [0.462117157, 0.886818884, 0], [-0.761594156, 0.158720586, 0.628316892]],
            -1.603431113,
        ),
        ("cartprod(complexes, posreals)", U, [0.5 - 1j, np.exp(0.25)], 0.25),
        ("cartprod(cartpow(posreals, 2), zerosum(2))", U, [np.exp(0.5), np.exp(-1), 0.25, -0.25], -0.5),
    ],
)
def test_charts(x64, written, u, x, log_jacobian):
    transformed = chart(written, dtype="float64")
    np.testing.assert_allclose(transformed.constrain(u), x, atol=1e-9)
    np.testing.assert_allclose(transformed.unconstrain(x), u, atol=1e-8)
    assert transformed.unconstrained(u) == pytest.approx(log_jacobian, abs=1e-9)


def test_charts_keep_their_accuracy_in_float32():
    unit = chart("unitinterval")
    for u in (40.0, -40.0):
        assert jax.value_and_grad(unit.unconstrained)(u) == pytest.approx((-40, -np.sign(u)))
    assert (unit.unconstrain(0.0), unit.unconstrain(1.0)) == (-np.inf, np.inf)
    tiny = 2.0**-26
    np.testing.assert_allclose(chart("stdsimplex(3)").unconstrain([1, tiny, tiny]), [26 * np.log(2), 0], atol=1e-5)
    assert (chart("corrcholesky(2)").unconstrain([[1, 0], [0.9, 0.9]]) == -np.inf).all()


@pytest.mark.parametrize(
    "written",
    [
        "integers",
        "booleans",
        "stdsimplex(1)",
        "zerosum(1)",
        "cartpow(reals, 1 - 1)",
        "interval(1, 1)",
        "interval(-1e308, 1e308)",
        "cartpow(reals, external(posintegers))",
        "interval(0, external(reals))",
    ],
)
def test_sets_without_a_chart(written):
    with pytest.raises(CompilationError):
        chart(written)


def test_bound_inputs_stay_bound_in_a_bundle(x64):
    state = flatppl("outputs = rnginit(3)").compile()()
    query = flatppl("s = external(rngstates); m = external(reals); inputs = (s, m); outputs = rand(Normal(m, 1), s)[1]")
    expected = float(query.compile()(state, 2.0))
    for bound, args in ((query.set(s=state), (2.0,)), (query.set(s=state, m=2.0), ())):
        copy = Context().load_bundle("query.zip", bound.pack())
        assert copy == bound and copy.compile()(*args) == pytest.approx(expected, rel=1e-6)


def test_run_time_checks_need_no_wrapper():
    f = flatppl("x = elementof(reals); inputs = x; outputs = x * [4.0, 5.0][floor(x)]").compile()
    x = np.float32(1.5)

    def looped(x):
        return jax.lax.scan(lambda total, _: (total + jax.checkpoint(f)(x), None), 0.0, length=2)[0]

    assert jax.jit(jax.value_and_grad(looped))(x) == (12, 8)
    assert jax.export.export(jax.jit(jax.grad(f)))(x).call(x) == 4
    assert jax.pmap(f)(np.array([x])).tolist() == [6]
