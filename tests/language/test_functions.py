"""Every base function against NumPy or SciPy: on constants, on run-time arguments, and under a broadcast."""

import numpy as np
import pytest
from helpers import evaluate
from scipy import linalg, special

import flatppl

X, Y, Z = 0.37, -1.6, 0.3 - 1.2j
V, W = np.array([4.0, -1.0, 2.5, 9.0, 0.5]), np.array([1.0, 2.0, -3.0])
C = np.array([1 + 2j, -0.5j, 3.0])
A = np.array([[2.0, -1.0, 0.5], [0.3, 1.5, 4.0], [1.0, 0.2, -2.0]])
B = np.array([[1.0, 2.0], [3.0, -4.0], [0.5, 6.0]])
H = np.array([[2.0, 1 - 1j], [1 + 1j, 3.0]])
FLAGS = np.array([True, False, True])

_SAME = ("exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "abs", "conj", "real", "imag")
_INVERSE = ("asin", "acos", "atan", "asinh", "atanh", "isfinite", "isinf", "isnan")
#: A call in terms of `a`, `b` and `c`, the expected result as a function of them, and their values.
CASES = [
    *[(f"{name}(x = a)", getattr(np, name), x) for name in _SAME + _INVERSE for x in (X, Z)],
    *[(f"{name}(a)", getattr(np, name), X) for name in ("expm1", "log1p", "log2", "log10")],
    *[(f"{name}(a)", getattr(np, name), x) for name in ("isfinite", "isinf") for x in (np.inf, -np.inf)],
    ("isnan(log(a))", lambda a: True, Y),
    ("acosh(a)", np.acosh, 1.7),
    ("acosh(a)", np.acosh, Z),
    ("log(a)", np.log, -1 + 0j),
    ("log1p(a)", lambda a: -np.inf, -1.0),
    ("abs2(a)", lambda a: abs(a) ** 2, Z),
    ("abs(a)", lambda a: 3.0, -3),
    ("atan2(y = a, x = b)", np.atan2, X, Y),
    ("atan2(a, b)", lambda a, b: 0.0, 0.0, -0.0),
    ("min(a, b)", min, 3, -2),
    ("max(a = a, b = b)", max, X, Y),
    ("max(log(a), 1.0)", lambda a: np.nan, Y),
    ("floor(a)", lambda a: -2, Y),
    ("ceil(a)", lambda a: -1, Y),
    *[("round(a)", round, x) for x in (0.5, 1.5, -2.5)],
    *[("div(a, b)", lambda a, b: a // b, *pair) for pair in ((-7, 2), (7, -2))],
    *[("mod(a, b)", lambda a, b: a % b, *pair) for pair in ((-7, 2), (7, -2))],
    ("cis(theta = a)", lambda a: np.exp(1j * a), Y),
    ("gamma(a)", special.gamma, 4.3),
    ("loggamma(a)", special.gammaln, X),
    *[("logit(p = a)", special.logit, p) for p in (0.0, X, 1.0)],
    *[("probit(p = a)", special.ndtri, p) for p in (0.0, X, 1.0)],
    *[("invlogit(a)", special.expit, x) for x in (Y, -800.0)],
    *[("invprobit(a)", special.ndtr, x) for x in (Y, -30.0)],
    ("boolean(a)", bool, 1.0),
    ("integer(a)", int, -3.0),
    ("complex(re = a, im = b)", complex, X, Y),
    ("complex(a, b)", complex, X, np.inf),
    ('ifelse(string("s") == "s", a, 0.0)', lambda a: a, X),
    ("identity(a)", lambda a: a, V),
    ("checked(value = a, condition = 1 < 2)", lambda a: a, X),
    ("iszero(a)", lambda a: True, 0.0),
    ("iszero(a)", lambda a: False, 1e-300j),
    *[
        (f"{name}(a, b)", f, True, b)
        for name, f in (("land", np.logical_and), ("lor", np.logical_or), ("lxor", np.logical_xor))
        for b in (True, False)
    ],
    ("lnot(a)", np.logical_not, True),
    ("ifelse(cond = a, a = b, b = c)", lambda a, b, c: c, False, W, 2 * W),
    ("ifelse(a, b, c)", lambda a, b, c: float(b), True, 2, 3.5),
    # Operators
    ("add(a, b)", np.add, A, A.T),
    ("add(a, b)", lambda a, b: 2, True, True),
    ("sub(a, b)", np.subtract, Z, X),
    ("neg(a)", np.negative, B),
    ("divide(a, b)", np.divide, 7, 2),
    ("divide(a, b)", np.divide, B, Y),
    ("mul(a, b)", np.multiply, Y, B),
    ("mul(a, b)", np.matmul, A, B),
    ("mul(a, b)", np.matmul, A, W),
    ("transpose(a) * b", np.matmul, C, C),
    ("adjoint(a) * b", np.vdot, C, C),
    ("a * transpose(b)", np.outer, V, W),
    ("transpose(a) * b", np.matmul, W, B),
    ("pow(base = a, exponent = b)", pow, X, Y),
    ("pow(a, 3)", lambda a: a**3, -2),
    ("pow(a, -2)", lambda a: a**-2, -2),
    ("pow(a, b)", pow, Z, Y),
    ("equal(a, b)", np.equal, 1, True),
    ("unequal(a, b)", np.not_equal, 1, 2),
    *[
        (f"{name}(a, b)", f, 1, b)
        for name, f in (("lt", np.less), ("le", np.less_equal), ("gt", np.greater), ("ge", np.greater_equal))
        for b in (1.0, 2.0)
    ],
    # Arrays
    ("vector(a, b, 1)", lambda a, b: np.array([a, b, 1]), X, 2),
    ("array(a, [2, 3], [1, 2])", lambda a: a.reshape(2, 3), np.arange(6.0)),
    (
        "array(data = a, size = [2, 3, 4], dimorder = [3, 1, 2])",
        lambda a: a.reshape(4, 2, 3).transpose(1, 2, 0),
        np.arange(24),
    ),
    ("fill(a, [2, 2])", lambda a: np.full((2, 2, 3), a), W),
    ("a * (zeros([2, 2]) + ones([2, 2]) + eye(2))", lambda a: a * (1 + np.eye(2)), X),
    ("onehot(i = a, n = 3)", lambda a: np.eye(3)[a - 1], 2),
    ("linspace(from = a, to = b, n = 4)", lambda a, b: np.linspace(a, b, 4), X, Y),
    ("linspace(a, a, 1)", lambda a: np.array([a]), X),
    ("extlinspace(a, b, 2)", lambda a, b: np.array([-np.inf, a, b, np.inf]), Y, X),
    ("get(a, b, all)", lambda a, b: a[b - 1], A, 2),
    ("get0(a, b, c)", lambda a, b, c: a[np.ix_(b, c)], A, np.array([2, 0, 2]), np.array([1, 0])),
    ("cat(a, b)", lambda a, b: np.r_[a, b], V, W),
    ("cat(a)", lambda a: np.array([a]), X),
    ("rowstack(vs = [a, b])", lambda a, b: np.array([a, b]), W, 2 * W),
    ("colstack([a, b])", lambda a, b: np.array([a, b]).T, W, 2 * W),
    ("tile(a, [2, 3])", lambda a: np.tile(a, (2, 3)), B),
    ("tile(A = a, size = 2)", lambda a: np.tile(a, 2), W),
    ("splitblocks(a, [2, 3])[2, 1]", lambda a: a[2:, :3], np.arange(24.0).reshape(4, 6)),
    ("joinblocks(splitblocks(a, [2, 3]))", lambda a: a, np.arange(24.0).reshape(4, 6)),
    ("partition(a, 2)", lambda a: a.reshape(3, 2), np.arange(6.0)),
    ("partition(xs = a, spec = [2, 3])[2]", lambda a: a[2:], V),
    ("reverse(a)", lambda a: a[::-1], V),
    ("addaxes(a, 1, 2)", lambda a: a[None, :, None, None], W),
    ("blockdiagmat([a, b])", linalg.block_diag, A, B),
    ("bandedmat(v = a, rows = 2)", lambda a: np.array([[*a, 0], [0, *a]]), W),
    ("conv(a, b)", lambda a, b: np.convolve(a, b, "valid"), V, W),
    ("crosscorr(v = a, kernel = b)", lambda a, b: np.correlate(a, b, "valid"), V, W),
    ("lengthof(a)", len, V),
    ("sizeof(a)", lambda a: np.array(a.shape), B),
    ("indicesof(a)", lambda a: np.arange(1, 4), W),
    ("indicesof0(a)[2]", lambda a: np.arange(2), B),
    # Linear algebra
    ("transpose(a)", np.transpose, B),
    ("adjoint(a)", lambda a: a.conj().T, 1j * H),
    ("det(a)", np.linalg.det, A),
    ("logabsdet(a)", lambda a: np.linalg.slogdet(a)[1], A),
    ("logabsdet(a)", lambda a: np.linalg.slogdet(a)[1], 1j * H),
    ("inv(a)", np.linalg.inv, A),
    ("trace(a)", np.trace, A),
    ("linsolve(A = a, b = b)", np.linalg.solve, A, C),
    ("qr(a).Q * qr(a).R", lambda a: a, B),
    ("col_gram(qr(a).Q)", lambda a: np.eye(2), B),
    ("lower_cholesky(a)", np.linalg.cholesky, H),
    ("row_gram(a)", lambda a: a @ a.conj().T, B * Z),
    ("col_gram(a)", lambda a: a.conj().T @ a, B * Z),
    ("self_outer(a)", lambda a: np.outer(a, a.conj()), C),
    ("cross(a, b)", np.cross, C, W),
    ("diagmat(a)", np.diag, W),
    *[(f"diag(a, {k})", lambda a, k=k: np.diagonal(a, k), B) for k in (-1, 1, 5)],
    ("diag(a)", np.diag, A),
    ("quadform(A = a, x = b)", lambda a, b: np.vdot(b, a @ b), A, C),
    # Reductions and norms
    *[(f"{name}(xs = a)", getattr(np, name), x) for name in ("sum", "prod", "mean") for x in (B, C, FLAGS)],
    ("var(a)", lambda a: a.var(ddof=1), B),
    ("std(a)", lambda a: a.std(ddof=1), B),
    *[
        (f"{name}(a)", f, x)
        for name, f in (("maximum", np.max), ("minimum", np.min))
        for x in (B, np.array([3, -2]), FLAGS)
    ],
    *[("median(a)", np.median, x) for x in (V, B)],
    ("median(a)", lambda a: -np.inf, np.array([-np.inf, -np.inf, 1.0])),
    *[(f"{name}(log.(a))", lambda a: np.nan, V) for name in ("maximum", "minimum", "median", "linfnorm")],
    *[("quantile(xs = a, p = b)", np.quantile, V, p) for p in (0.0, 0.3, 1.0)],
    *[("quantile(a, b)", lambda a, b: a[int(2 * b)], np.array([1.0, 2.0, np.inf]), p) for p in (0.5, 1.0)],
    ("lany(a)", np.any, FLAGS),
    ("lall(a)", np.all, FLAGS),
    *[(f"{name}(a)", getattr(np, name), x) for name in ("cumsum", "cumprod") for x in (V, FLAGS)],
    ("cummax(a)", np.maximum.accumulate, V),
    ("cummin(a)", np.minimum.accumulate, V),
    *[
        (f"l{order}norm(v = a)", lambda a, p=float(order): np.linalg.norm(a, p), x)
        for order in (1, 2, "inf")
        for x in (V, C)
    ],
    *[(f"l{p}unit(a)", lambda a, p=p: a / np.linalg.norm(a, p), x) for p in (1, 2) for x in (V, C)],
    *[
        ("logsumexp(a)", special.logsumexp, x)
        for x in (V + 1000, np.array([-np.inf, -np.inf]), np.array([1.0, np.inf]))
    ],
    ("softmax(a)", special.softmax, V + 1000),
    ("logsoftmax(a)", special.log_softmax, V),
    # Sets, bins and shapes
    *[("a in interval(0, 1)", lambda a: 0 <= a <= 1, x) for x in (0.0, 1.0, Y)],
    ("bincounts(a, b)", lambda a, b: np.histogram(b, a)[0], np.array([-1.0, 2.5, 4.0]), V),
    (
        "bincounts((x = a, y = [0, 5, 99]), (y = b .^ 2, x = b))",
        lambda a, b: np.histogram2d(b, b**2, [a, [0, 5, 99]])[0].astype(int),
        np.array([-1.0, 2.5, 4.0]),
        V,
    ),
    ("selectbins([0, 1, 2, 3, 4, 5], interval(1, 2.5), a)", lambda a: a[:3], V),
    ("filter((x, cut) -> x > cut, [1.0, 5.0, 3.0], 2) * a", lambda a: np.array([5.0, 3.0]) * a, X),
    *[
        ("polynomial(coefficients = a, x = b)", lambda a, b: np.polyval(a[::-1], b), c, x)
        for c in (V, np.cos(np.arange(301)))
        for x in (X, Z / 2)
    ],
    *[("bernstein(a, b)", lambda a, b: a @ [(1 - b) ** 2, 2 * b * (1 - b), b**2], W, x) for x in (0.0, X, 1.0)],
    *[
        ("stepwise([0, 1, 2, 4], a, b)", lambda a, b, i=i: np.r_[a, np.nan][i], W, x)
        for x, i in ((0.0, 0), (1.0, 1), (4.0, 2), (4.5, 3))
    ],
]


def _literal(value):
    value = np.asarray(value)
    if value.ndim == 2:
        return f"rowstack([{', '.join(map(_literal, value))}])"
    if value.ndim:
        return f"[{', '.join(map(_literal, value))}]"
    return f"complex({value.real}, {value.imag})" if value.dtype.kind == "c" else repr(value.item()).lower()


def _set(value):
    value = np.asarray(value)
    name = {"b": "booleans", "i": "integers", "f": "reals", "c": "complexes"}[value.dtype.kind]
    return f"cartpow({name}, {list(value.shape)})" if value.ndim else name


def _assert_same(got, expected):
    assert (np.shape(got), np.asarray(got).dtype.kind) == (np.shape(expected), np.asarray(expected).dtype.kind)
    np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-15 * (np.ndim(expected) > 0))


def _declared(args):
    return "".join(f"{name} = elementof({_set(value)})\n" for name, value in args.items())


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_function(case):
    call, reference, *values = case
    args, expected = dict(zip("abc", values, strict=False)), reference(*values)
    _assert_same(evaluate("".join(f"{k} = {_literal(x)}\n" for k, x in args.items()) + f"out = {call}"), expected)
    _assert_same(evaluate(f"{_declared(args)}out = {call}", **args), expected)
    # Two equal lanes, from separate inputs so that they are not merged.
    lanes = {**args, **{name.upper(): value for name, value in args.items()}}
    operands = ", ".join(f"[{name}, {name.upper()}]" for name in args)
    source = f"{_declared(lanes)}f({', '.join(args)}) = {call}\nout = f.({operands})"
    _assert_same(evaluate(source, **lanes), np.array([expected, expected]))


def test_jax_gives_the_same_values():
    import jax

    lines, inputs = [], {}
    for index, (call, _, *values) in enumerate(CASES):
        args = {f"{name}{index}": value for name, value in zip("abc", values, strict=False)}
        lines += [_declared(args), f"f{index}({', '.join(key[0] for key in args)}) = {call}"]
        lines.append(f"out{index} = f{index}({', '.join(args)})")
        inputs |= args
    lines += [f"inputs = ({', '.join(inputs)})", f"outputs = ({', '.join(f'out{i}' for i in range(len(CASES)))})"]
    with jax.enable_x64(True):
        results = flatppl.flatppl("\n".join(lines)).compile(dtype="float64")(**inputs)
    for got, (call, reference, *values) in zip(results, CASES, strict=True):
        np.testing.assert_allclose(got, reference(*values), rtol=1e-12, atol=1e-14, err_msg=call)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        *[(f"{name}(e)", 0) for name in ("sum", "l1norm", "l2norm", "linfnorm", "lengthof")],
        *[(f"{name}(e)", -np.inf) for name in ("maximum", "logsumexp")],
        *[(f"lengthof({name}(e))", 0) for name in ("cumsum", "cumprod", "cummax", "cummin", "reverse", "exp.")],
        *[(f"lengthof({name}(e))", 0) for name in ("l1unit", "l2unit", "softmax", "logsoftmax", "indicesof")],
        ("prod(e)", 1),
        ("minimum(e)", np.inf),
        ("lany(e .> 0)", False),
        ("lall(e .> 0)", True),
        ("polynomial(e, 2.0)", 0),
        ("bincounts([0, 1], e)[1]", 0),
        ("lengthof([1.0] .+ e)", 0),
        ("lengthof(scan(add, 0.0, e))", 0),
    ],
)
def test_empty_arrays(call, expected):
    assert evaluate(f"e = filter(x -> x > 9, [1.0])\nout = {call}") == expected


@pytest.mark.parametrize(
    "call",
    [
        "mean(e)",
        "var(e)",
        "median(e)",
        "quantile(e, 0.5)",
        "quantile([1, 2], 1.5)",
        "l1unit([0, 0])",
        "boolean(2)",
        "integer(2.5)",
        "floor(inf)",
        "div(1, 0)",
        "div(3.0, 2)",
        "onehot(4, 3)",
        "linspace(0, 1, 1)",
        "string(1)",
        "checked(1, 2 < 1)",
        "array([1, 2, 3], [2, 2], [1, 2])",
        "cat(1, [2])",
        "partition([1, 2, 3], 2)",
        "conv([1], [1, 2])",
        "lengthof(eye(2))",
        "sizeof(table(a = [1]))",
        "linsolve(ones([2, 2]), [1, 2])",
        "bincounts([0, 0, 1], [1])",
        "stepwise([0, 1], [1, 2], 0.5)",
        "exp([1, 2])",
        "land(1, true)",
        "lt(im, 1)",
        "[1, 2] * [1, 2]",
        "[1, 2] + transpose([1, 2])",
        "1 / [1, 2]",
        "[1, 2] ^ 2",
        "2 * Normal(0, 1)",
        "[1, 2] in cartpow(reals, 3)",
        "cartpow(reals, 2, 3)",
        "cartprod(reals, cartpow(reals, 2))",
        "cartpow(cartprod(a = reals), [2, 2])",
        'relabel([1, 2], ["a"])',
        "table((a = 1))",
        'exp("a")',
    ],
)
def test_arguments_outside_the_domain(call):
    with pytest.raises(flatppl.CompilationError) as caught:
        flatppl.flatppl(f"e = filter(x -> x > 9, [1.0])\nout = {call}")
    assert caught.value.location.line == 2
