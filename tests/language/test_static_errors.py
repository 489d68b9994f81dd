"""The language's 55 static errors. The fault is in the last line of each case, where the message must point."""

import zipfile

import pytest

import flatppl
from flatppl.api.module import outdated_spellings

PRELUDE = """\
k = elementof(posreals); t = elementof(reals); z ~ Normal(0, 1); M = Normal(0, 1)
v = [1.0, 2.0]; A = rowstack([v, v]); r = (a = 1, b = 2); y = k * t; lib = load_module("lib.flatppl")
"""
FILES = {
    "lib.flatppl": "theta = elementof(posreals); n = external(posintegers); _tmp = 1; w ~ Normal(0, 1); c = 2\n"
    'inner = load_module("inner.flatppl")',
    "inner.flatppl": "x = 1",
    "empty/other.flatppl": "x = 1",
    "d.json": "[1.5, -2]",
}
CASES = [
    (1, "n = 1; n ~ M", "`n` is already bound on line 3"),
    (2, "x = Nromal(0, 1)", "`Nromal` is not defined; did you mean `Normal`?"),
    (2, "x = self.exp", "no binding `exp`"),
    (2, "x = base.k", "`k` is not defined"),
    (3, "p = q + 1; q = 2 * p", "in a cycle"),
    (3, "f(x) = f(x - 1)", "f -> f"),
    (4, "base = 1", "`base` cannot be bound"),
    (4, "_t_ = 1", "`_t_` cannot be bound"),
    (4, "_1 = 1", "`_1` cannot be bound"),
    (5, "x = exp()", "expected a value"),
    (6, "x = Normal(mu = 0)", "needs `sigma`"),
    (6, "x = exp(1, 2)", "given 2 arguments"),
    (6, "x = Normal(mu = 0, sigm = 1)", "no input `sigm`"),
    (6, "x = Normal(mu = 0, mu = 1)", "`mu` is given twice"),
    (7, "x = Normal(0, sigma = 1)", "all positional or all keyword"),
    (7, "x = joint(M, b = M)", "name all"),
    (8, "x = functionof(y)(2.0)", "only keyword arguments"),
    (9, "x = draw(M = M)", "no keywords"),
    (9, "x = normalize(M = M)", "no keyword"),
    (10, "x = Normal((mu = 0, sd = 1))", "no input `sd`"),
    (10, "x = Normal((0, 1, 2))", "given 3 arguments"),
    (11, "x = pi(1)", "cannot be called"),
    (11, "x = likelihoodof(functionof(Normal(t, 1)), 0.0)(1.0)", "use `logdensityof"),
    (12, "x = scan(s -> s, 0, v)", "given 2 arguments"),
    (13, "x = [(a = 1)]", "use a table"),
    (13, "x = [M]", "cannot hold a measure"),
    (13, "x = (a = (1, 2))", "cannot hold a tuple"),
    (14, "x = (a = 1, a = 2)", "`a` is given twice"),
    (14, "x = cat(r, r)", "occurs twice"),
    (15, "x = table(a = v, b = [1])", "differ in length"),
    (15, "x = table(a = A)", "must be a vector or a table"),
    (16, "x = v + 1", "write `.+`"),
    (16, "x = t == 0.5", "do not compare reals"),
    (17, "x = ifelse(1, 2, 3)", "must be a boolean"),
    (17, "x = zeros(3.0)", "must be an integer"),
    (18, "x = inv([[1, 0], [0, 1]])", "`rowstack`"),
    (19, "x = r[1]", "cannot be indexed by an integer"),
    (19, "x = r.c", "`c` is not in a record"),
    (20, "i = 1; x = (1, 2)[i]", "must be written as a literal"),
    (20, "x = (1, 2)[3]", "out of range"),
    (21, "x = v[0]", "index 0 is out of range"),
    (21, "x = v[!]", "has length 2"),
    (22, "x = cartpow(reals, 0)", "at least 1"),
    (22, "x = zeros(size = [2, 0])", "at least 1"),
    (22, "x = iid(M, 1 - 2)", "cannot be [-1]"),
    (23, "x = lawof((z, z))", "not a tuple"),
    (23, "x = (1, 2) == (1, 2)", "cannot combine a tuple"),
    (24, 'x = [1, "a"]', "cannot mix strings and numbers"),
    (25, "x ~ Lebesgue(reals)", "probability measure"),
    (26, "x = functionof(2 * z)", "depends on a draw"),
    (26, "w ~ Normal(t, 1); x = functionof(2 * w, t)", "depends on the draw `w`"),
    (28, "c = 2; x = functionof(c + 1, c)", "`c` is fixed"),
    (29, "x = (s, s) -> s", "repeated"),
    (29, "x = functionof(t + _t_, t, _t_)", "boundary twice"),
    (30, "x = functionof(y, k, s = t)", "name all boundaries"),
    (30, "x = functionof(y, (k, t))", "must be the name of a binding"),
    (31, "x = functionof(y, p = k + 1)", "must be the name of a binding"),
    (32, "x = kernelof(Normal(t, 1))", "use `functionof`"),
    (33, "x = lawof(z, t = t)", "use `kernelof`"),
    (34, "x = functionof(2 * lib.theta)", "another module"),
    (35, "x = _t_ + 1", "must be listed"),
    (35, "x = functionof(_s_ + t, t)", "must be listed"),
    (35, "x = p -> q -> p", "cannot be a lambda"),
    (35, "f(w, s) = (e -> s * e).(w)", "cannot read `s`"),
    (36, "x = max(_, 0)", "inside `fn"),
    (36, "x = fn((e -> e + _)(1))", "directly inside `fn"),
    (37, "x = A .+ v", "same number of axes"),
    (37, "x = v .+ [1, 2, 3]", "[2] and [3] do not broadcast"),
    (38, "x = max.(v, r)", "cannot be an operand"),
    (39, "x = (e -> (a = e)).(A)", "along one axis"),
    (40, "x = reduce(Normal, v)", "not a measure"),
    (40, "x = scan(Normal, 0.0, v)", "not a measure"),
    (40, "x = fchain(exp, Poisson)(1.0)", "use `kchain`"),
    (40, "x = scan((s, e) -> [s, e], 0.0, v)", "like the first state"),
    (40, "x = reduce(add, filter(e -> e > 9, v))", "at least one element"),
    (41, "x = .i + 1", "inside an aggregation"),
    (41, "x = v[.i]", "inside an aggregation"),
    (41, "x[.i] := v[.i + 1]", "whole index"),
    (42, "x[.j] := v[.i]", "occur in the expression"),
    (42, "x[.i, .i] := v[.i]", "listed once"),
    (43, "x[] := v[.i] * [1, 2, 3][.i]", "lengths 2 and 3"),
    (44, "x = aggregate(cumsum, [], v[.i])", "must be one of"),
    (44, "x[.i] := A[.i]", "must be a scalar"),
    (45, "g = eye(2); g: x[] := v[.m^] * v[.m^]", "once upper and once lower"),
    (45, "g = eye(2); g: x[] := v[.m]", "is marked"),
    (45, "g = eye(2); g: x[.m^] := v[.m_]", "occur in the expression"),
    (45, "g = eye(2); g: x[] := [v, v][.m^, .m_]", "nested"),
    (45, "g = ones([2, 3]); g: x[] := v[.m^]", "symmetric matrix"),
    (46, "x = lib.nothing", "no public member `nothing`"),
    (46, "x = lib._tmp", "no public member `_tmp`"),
    (46, "x = lib.w", "`w` is random"),
    (46, "x = lib.inner.x", "no public member `inner`"),
    (47, "x = identity(lib)", "a module is not a value"),
    (48, 'x = load_module("lib.flatppl", c = 1)', "cannot be replaced"),
    (48, 'x = load_module("lib.flatppl", d = 1)', "no input `d`"),
    (48, 'x = load_module("lib.flatppl", theta = 1.0)', "not a constant"),
    (48, 'x = load_module("lib.flatppl", theta = z)', "or a draw"),
    (48, 'x = load_module("lib.flatppl", n = 0)', "not in posintegers"),
    (48, 'x = load_module("lib.flatppl", theta = t)', "cannot take a parameter in reals"),
    (49, 'x = load_module("absent.flatppl")', "absent.flatppl"),
    (49, 'x = load_module("empty")', "main.flatppl"),
    (49, 'x = load_module("model.flatppl")', "in a cycle"),
    (50, 'x = load_module("unsafe.zip")', "unsafe"),
    (51, 'x = load_module("ftp://example.invalid/m.flatppl")', "scheme `ftp` is not allowed"),
    (51, 'x = load_module("https://example.invalid/m.flatppl")', "not in the FlatPPL cache"),
    (52, 'x = standard_module(name = "particle-physics", compat = "0.1")', "no keywords"),
    (52, 'x = standard_module("astrology", "0.1")', "no standard module `astrology`"),
    (52, 'x = standard_module("particle-physics", "2")', 'outside "2"'),
    (52, 'flatppl_compat = "0.2, 3"', 'outside "0.2, 3"'),
    (53, 'x = load_data("d.json", cartpow(posreals, 2))', "-2.0 in row 2, which is not in posreals"),
    (53, 'outputs = load_data("d.json", anything)[1]', "`anything`"),
    (54, "% one\nx = 1 % two", "one doc comment"),
    (55, "inputs = k; outputs = elementof(reals) * k", "not one of its inputs"),
    (55, "outputs = M", "not a measure"),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATPPL_CACHEDIR", str(tmp_path / "cache"))
    (tmp_path / "empty").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    with zipfile.ZipFile(tmp_path / "unsafe.zip", "w") as archive:
        archive.writestr("main.flatppl", "x = 1")
        archive.writestr("../outside.flatppl", "x = 1")

    def load(text):
        (tmp_path / "model.flatppl").write_text(PRELUDE + text)
        return flatppl.load(tmp_path / "model.flatppl")

    return load


@pytest.mark.parametrize(("number", "text", "cause"), CASES)
def test_static_error(load, number, text, cause):
    with pytest.raises(flatppl.CompilationError) as caught:
        module = load(text)
        if "outputs" in text:
            module.compile()
    assert cause in caught.value.message
    assert caught.value.excerpt == text.splitlines()[-1]


def test_every_error_has_a_case():
    closures = 27  # accepted, as an older spelling
    assert {number for number, _, _ in CASES} | {closures} == set(range(1, 56))


@pytest.mark.parametrize(
    ("text", "today"),
    [
        ("f = functionof(y, t)", "pass it as an argument"),
        ("f = s -> exp(-k * s)", "pass it as an argument"),
        ("f = fn(z * _)", "pass it as an argument"),
        ("x = rand(rnginit(1), M)", "write `rand(M, state)`"),
        ("x = lawof(M)", "lawof(draw(M))"),
        ("x = lawof(Normal(z, 1))", "lawof(draw(M))"),
        ("x = ksuperpose(Normal, [0.5, 0.5])(v, 1.0)", "as one call"),
        ("x = (rows = table(a = v))", "`record(t)`"),
        ('x = standard_module("pyhf_helpers", "0.1")', '"pyhf-helpers"'),
        ('x = standard_module("generalized-linear-models", "0.1")', '"regression"'),
    ],
)
def test_older_spellings_are_accepted_and_listed(load, text, today):
    ((span, advice),) = outdated_spellings(load(text))
    assert span.location.line == 3
    assert today in advice


def test_todays_spellings_are_not_listed(load):
    text = "f = functionof(y, t, k); x = rand(M, rnginit(1)); m = ksuperpose(Normal, [0.5, 0.5], v, 1.0); l = lawof(z)"
    assert outdated_spellings(load(text)) == []


def test_older_spellings_are_found_in_loaded_modules_and_behind_sizes(load, tmp_path):
    (tmp_path / "inner.flatppl").write_text("x = lawof(Normal(0, 1))")
    module = load("n = external(posintegers); x = lawof(iid(M, n))").set(n=2)
    assert [span.text for span, _ in outdated_spellings(module)] == ["lawof(Normal(0, 1))", "lawof(iid(M, n))"]
