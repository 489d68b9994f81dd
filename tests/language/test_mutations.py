"""Whatever the text, loading it gives a module or a `CompilationError`."""

import contextlib
import re

from hypothesis import given, settings
from hypothesis import strategies as st

import flatppl
from flatppl.builtins import whole_base
from flatppl.graph.builder import SPECIAL_FORMS

MODELS = [
    """tau ~ Gamma(shape = 3.0, rate = 2.0); mu ~ Normal(0.0, 1.0 / sqrt(tau))
    y ~ iid(Normal(mu, 1.0), 3); seen = external(cartpow(reals, 3))
    L = likelihoodof(kernelof(record(y = y), mu = mu, tau = tau), (y = seen))
    out = logdensityof(bayesupdate(L, lawof((mu = mu, tau = tau))), (mu = 0.5, tau = 2))""",
    """% A table.
    t = table(x = [1.0, 2.0], k = [0, 3]); f(row) = row.x ^ 2 - row.k; a, b = f.(t)
    A = rowstack([[1, 2], [3, 4]]); s[.i] := A[.i, .j] * t.x[.j]; g = eye(2); g: q[] := s[.m^] * s[.m_]
    r = scan((acc, x, p) -> p * acc + x, 0, A[:, 1], 0.5); c = ifelse(0 < a <= 2, fn(_ + 1)(b), "s" == "s")""",
    """w = elementof(stdsimplex(2)); hep = standard_module("particle-physics", "0.1")
    m = normalize(superpose(weighted(w[1], Normal(0, 1)), weighted(w[2], truncate(Cauchy(0, 1), interval(0, inf)))))
    K = functionof(pushfwd(exp, m), w); out = densityof(K([0.5, 0.5]), 1.0)""",
]
NAMES = sorted({*whole_base(), *SPECIAL_FORMS} - {"->"})
ODD = [
    "0",
    "-1",
    "1e308",
    "0x",
    "_",
    "_x_",
    '"',
    '"a"',
    "\n",
    "%",
    "###",
    "é",
    "\0",
    "self",
    "base",
    ".i",
    "!",
    ":",
    "~",
]
TOKENS = [re.findall(r"\s+|\w+(?:\.\d+)?|->|:=|[<=]=|.", model) for model in MODELS]
PIECES = st.one_of(st.sampled_from(pool) for pool in (NAMES, ODD, sorted({t for tokens in TOKENS for t in tokens})))
EDITS = st.lists(
    st.tuples(st.integers(0, 10**4), st.integers(0, 2), st.lists(PIECES, max_size=2)), min_size=1, max_size=2
)

VALUES = """
p = elementof(posreals); k = elementof(integers); z ~ Normal(0, 1); v = [1.0, 2.0]; e = filter(x -> x > 9, v)
"""
ARGUMENTS = [
    *("p", "k", "z", "v", "e", "0", "2", "-1", "0.5", "inf", "im", "true", '"a"', '["a"]', "[1, 2]", "[v, v]"),
    *("[v, [1]]", "table(a = v)"),
    *("eye(2)", "zeros([2, 1 - 1])", "transpose(v)", "[p, p]", "(a = 1)", "(a = v)", '(a = "s")', "(1, v)"),
    *("reals", "anything", "stdsimplex(2)", "cartprod(a = reals)", "exp", "add", "vector", "Normal", "x -> x > 1"),
    *("Normal(0, 1)", "Poisson(p)", "lawof((z = z))", "functionof(Normal(p, 1))", "rnginit(1)"),
]  # fmt: skip


def load(text):
    with contextlib.suppress(flatppl.CompilationError):
        assert isinstance(flatppl.flatppl(text), flatppl.Module)


def test_the_originals_are_valid():
    assert all(flatppl.flatppl(model).bindings for model in (*MODELS, VALUES))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.sampled_from(TOKENS), EDITS)
def test_mutated_models(tokens, edits):
    tokens = list(tokens)
    for position, length, pieces in edits:
        tokens[position % len(tokens) : position % len(tokens) + length] = pieces
    load("".join(tokens))


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(st.sampled_from(NAMES), st.sampled_from(["", "."]), st.lists(st.sampled_from(ARGUMENTS), min_size=1, max_size=4))
def test_any_arguments(name, dot, arguments):
    load(f"{VALUES}out = {name}{dot}({', '.join(arguments)})")
