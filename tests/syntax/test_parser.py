"""The grammar: what parses, what it means, and what is refused."""

import numpy as np
import pytest
from helpers import evaluate

import flatppl
from flatppl.api.module import graph_of


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1_000 + 0x1F + 007", 1038),
        ("7. + .25 + 7.e2 + 3e4 + 1_0.5e-1", 30708.3),
        ("-3^2", -9),
        ("2^-1", 0.5),
        ("2^3^2", 512),
        ("2^-1 * 4", 2),
        ("12 / 2 * 3", 18),
        ("1 - 2 - 3", -4),
        ("!true == false", True),
        ("true || false && false", True),
        ("1 < 2 <= 2 < 3", True),
        ("1 < 3 < 2", False),
        ("0 .< [1, 5] .<= 3", [True, False]),
        ("2./4", 0.5),
        ("2 ./ [4, 8]", [0.5, 0.25]),
        ("2.0./[4, 8]", [0.5, 0.25]),
        (".-[1, 2] .^ 2", [-1, -4]),
        (".![true, false]", [False, True]),
        ("[3, 4][2]^2", 16),
        ("[1, 2,\n 3,]", [1, 2, 3]),
        ("[1, # one\n 2.5]", [1, 2.5]),
        ("(p = (q = 4,), s = 2).p.q", 4),
        ("max(1, 2,)", 2),
        ("(t -> t^2).([1, 2])", [1, 4]),
        ("fn(_ - _)(arg2 = 1, arg1 = 5)", 4),
        ("1 +  # goes on\n\n  2", 3),
        ("0.5 in\n unitinterval", True),
        ('"a\\"\\\\\\n\\t\\r\\0é" == "a\\"\\\\\n\t\\r\\0é"', True),
        ("a; a = 4 # not ; a = 5", 4),
        ("b\nb, a = (a = 1, b = 2)", 1),
        ("b\n_, b, _ = [1, 2, 3]", 2),
        ("2 + add\nadd = 3", 5),
        ("exp\nexp = base.exp(0)", 1),
        ("self.pi\npi = 3", 3),
        ("__0x1f\n__0x1f = 2", 2),
        ("1\n###\nout = 2\n  ###  \n### heading", 1),
    ],
)
def test_meaning(text, expected):
    np.testing.assert_allclose(evaluate(f"out = {text}"), expected)


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("x = p & q", 7, "unexpected character '&'"),
        ("x = {1}", 5, "unexpected character"),
        ("x = 2 ** 3", 8, "a power is written `^`"),
        ("x = 4__0", 5, "malformed number"),
        ("x = 0x", 5, "malformed number"),
        ("x = 1e", 5, "malformed number"),
        ("x = 4._5", 5, "malformed number"),
        ("x = 9223372036854775808", 5, "64 bits"),
        ('x = "\\d"', 6, "unknown escape"),
        ('x = "abc', 5, "never closed"),
        ("###\nx = 1", 1, "never closed"),
        ("%%%\nx = 1", 1, "never closed"),
        ("%rst text\nx = 1", 1, "unknown doc comment tag"),
        ("v = [1, 2", 5, "never closed"),
        ("v = 1)", 6, "found `)`"),
        ("Normal(0, 1)", 7, "must bind a name"),
        ("s = 1\n+ 2", 1, "cannot start with an operator"),
        ("a = 1 +; 2", 8, "expected a value"),
        ("all = 1", 1, "reserved word"),
        ("x = (in = 1)", 6, "reserved word"),
        ("x = f()", 7, "expected a value"),
        ("x = f([1] = 2)", 7, "expected a name"),
        ("x = ()", 6, "expected a value"),
        ("v = []", 5, "at least one element"),
        ("v = (1,)", 5, "at least two"),
        ("x = f(u = 1, 2)", 14, "cannot follow a keyword"),
        ("f = (t) -> t", 5, "without parentheses"),
        ("f = () -> 1", 6, "expected a value"),
        ("f = (t, 2) -> t", 12, "a lambda starts with"),
        ("f = 1 + t -> t", 11, "parentheses as an operand"),
        ("f() = 1", 2, "must bind a name"),
        ("f(t) ~ M", 2, "must bind a name"),
        ("f(t = 1) = t", 2, "must bind a name"),
        ("y[._i] := v[._i]", 3, "axis name"),
        ("y[.i__] := v[.i__]", 3, "axis name"),
        ("p, q[.i] := e", 5, "binds one name"),
        ("x = p .< q < r", 12, "all dotted or all plain"),
        ("f = fn(3)", 5, "at least one hole"),
        ("f = fn(_, _)", 5, "1 positional argument"),
        ("% one\n% two\nx = 1", 1, "one doc comment"),
        ("% one\nx = 1 % two", 7, "one doc comment"),
        ("x = 1\n% nothing follows", 1, "no binding after it"),
        ("x = [1, % inside\n 2]", 9, "doc comment"),
    ],
)
def test_parse_errors(text, column, cause):
    with pytest.raises(flatppl.CompilationError) as caught:
        flatppl.flatppl(text)
    assert (caught.value.stage, caught.value.location.column) == ("parse", column)
    assert cause in caught.value.message


def test_doc_comments_stay_with_their_bindings():
    module = flatppl.flatppl("%typ  first; still\n# plain\na = 1\n%%%\n  two\nlines\n%%%\nb = 2\nc = 3 % last\nd = 4")
    for kept in (module, module.slice(list("abcd"))):
        docs = [statement.doc and statement.doc[:2] for statement in graph_of(kept).statements.values()]
        assert docs == [("first; still", "typ"), ("  two\nlines", "md"), ("last", "md"), None]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    text = "###\né\n###\n% doc\na = 1 +\n  2\nv = [1,\n 2]\nb = oops\n".replace("\n", newline)
    (tmp_path / "good.flatppl").write_bytes(text.replace("oops", "a").encode(encoding))
    (tmp_path / "bad.flatppl").write_bytes(text.encode(encoding))
    assert list(flatppl.load(tmp_path / "good.flatppl").bindings) == ["a", "v", "b"]
    with pytest.raises(flatppl.CompilationError) as caught:
        flatppl.load(tmp_path / "bad.flatppl")
    assert (caught.value.location[1:], caught.value.excerpt) == ((9, 5), "b = oops")


def test_a_file_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "m.flatppl").write_bytes("a = 1\n# café".encode("latin-1"))
    with pytest.raises(flatppl.CompilationError, match=r"line 2 of .* is not UTF-8"):
        flatppl.load(tmp_path / "m.flatppl")
