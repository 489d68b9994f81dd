"""Values, sets, calls, reification, broadcasts, folds and index notation."""

import numpy as np
import pytest
from helpers import evaluate

PRELUDE = """
N = [[1, 2, 3], [4, 5, 6]]; R = rowstack(N); P = rowstack([[1, 2], [3, 4], [5, 6]]); u = [10, 1]
r = (mass = 91.2, inner = (width = 2.5)); t = table(dose = [1.0, 2.0, 4.0], hits = [0, 3, 9])
G = rowstack([[2.0, 0.0], [0.0, -1.0]]); v = [2.0, 3.0]; area(w, h) = w * h - h
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # Arrays, records, tables and tuples
        ("sum.(N)", [6, 15]),
        ("(x -> x + 1).(R)", [[2, 3, 4], [5, 6, 7]]),
        ("[N[2, 1], N[2][1], R[2, 1], colstack(N)[2, 1]]", [4, 4, 4, 2]),
        ("R[2]", [4, 5, 6]),
        ("R[:, [3, 3, 1]]", [[3, 3, 1], [6, 6, 4]]),
        ("addaxes(u, 1, 0)[!, 2]", 1),
        ("sum.(partition([7, 8, 9], [1, 2]))", [7, 17]),
        ("partition([7, 8, 9], [1, 2])[2, 1]", 8),
        ('get(r, "inner").width', 2.5),
        ('get((a = 1, b = 2, c = 3), ["c", "a"])', {"c": 3, "a": 1}),
        ("cat((b = 1), (a = 2))", {"b": 1, "a": 2}),
        ("t[2]", {"dose": 2.0, "hits": 3}),
        ("t[[3, 1]].hits", [9, 0]),
        ('t[["hits"]]', {"hits": [0, 3, 9]}),
        ("table(record(t))[3].dose", 4.0),
        ("table(a = [1, 2, 3], sub = t)[2]", {"a": 2, "sub": {"dose": 2.0, "hits": 3}}),
        ("table(rows = N)[2].rows", [4, 5, 6]),
        ("maximum(t)", {"dose": 4.0, "hits": 9}),
        ("reverse(t).hits", [9, 3, 0]),
        ("filter(row -> row.hits > 0, t).dose", [2.0, 4.0]),
        ("filter((dose, hits) -> hits > dose, t).hits", [3, 9]),
        ("(1, (u, exp))[2][2](0)", 1.0),
        ('relabel(u, ["a", "b"])', {"a": 10, "b": 1}),
        ('relabel(t, ["x", "y"]).y', [0, 3, 9]),
        ('relabel(x -> [x, 2 * x], ["a", "b"])(3).b', 6),
        ('["a", "b"][2] != "b"', False),
        ('["a", "b"] .== "b"', [False, True]),
        ("fixed(0.4)", 0.4),
        ("0.5 - 1.0 * im", 0.5 - 1j),
        # Sets
        ("[0 in posreals, inf in posreals, 0 in nonnegreals, -inf in reals]", [False, True, True, True]),
        ("[0 in posintegers, 0 in nonnegintegers, true in booleans, im in complexes]", [False, True, True, True]),
        ("[u in cartpow(posintegers, 2), -u in cartpow(posintegers, 2)]", [True, False]),
        ("(x -> x in cartprod(unitinterval, posintegers)).([[0.5, 2], [0.5, 2.5]])", [True, False]),
        ("[[0.5, 0.6] in stdsimplex(2), [1, 1] in ordered(2), [1, 2] in zerosum(2)]", [True, False, True]),
        ("[1, -1, 0.2, 0.8] in cartprod(cartpow(reals, 2), stdsimplex(2))", True),
        ("t in cartpow(cartprod(dose = posreals, hits = posintegers), 3)", False),
        ('(a = 0.5, b = 2.0) in relabel(cartprod(unitinterval, reals), ["a", "b"])', True),
        ("-1 in valueset(p); p = elementof(posreals)", False),
        # Calls and reification
        ("[area((h = 2, w = 5)), area((5, 2)), area(h = 2, w = 5), (box -> box.w)((h = 2, w = 5))]", [8, 8, 8, 5]),
        ("(g -> g(2))(x -> x + 1)", 3),
        ("fchain(area, x -> (x, 3), area)(5, 2)", 21),
        ("bijection(exp, log, identity)(0)", 1.0),
        ("functionof(k - s)(s = 1, k = 5); k = elementof(reals); s = elementof(reals)", 4),
        ("functionof(k - s, s, k)(1, 5); k = elementof(reals); s = elementof(reals)", 4),
        ("functionof(y, z = arg, k = k)(2, 9); k = elementof(reals); arg = 3 * k; y = arg + 1", 3),
        ("functionof(_a_ / _b_, _b_, _a_)(b = 4, a = 1)", 0.25),
        ("g(3)(1); g(m) = functionof(m + 1, m = m)", 2),
        # Broadcasts and folds
        ("addaxes(u, 0, 1) .+ addaxes([1, 2, 3], 1, 0)", [[11, 12, 13], [2, 3, 4]]),
        ("polynomial.([u], [0, 1, 2])", [10, 11, 12]),
        ("area.(h = u, w = 3)", [20, 2]),
        ("broadcasted(area)(3, u)", [20, 2]),
        ("((hits, dose) -> hits / dose).(t)", [0, 1.5, 2.25]),
        ("(row -> row.hits).(t)", [0, 3, 9]),
        ("(x -> (a = x, b = (c = -x))).(u)[2]", {"a": 1, "b": {"c": -1}}),
        ("(x -> (x, -x)).(u)[2]", [-10, -1]),
        ("exp.(0)", 1.0),
        ("(n -> sum(ones(n))).([1, 3])", [1, 3]),
        ("reduce(mul, [G, P[[1, 2]], P[[2, 3]]])", np.diag([2, -1]) @ [[1, 2], [3, 4]] @ [[3, 4], [5, 6]]),
        ("reduce((a, b, p) -> a + b + p, [1, 2, 3], 10)", 26),
        ("scan((acc, x, keep) -> keep * acc + x, 0, [4.0, 2.0, 1.0], 0.5)", [4, 4, 3]),
        ("scan((s, row) -> (n = s.n + row.hits), (n = 0), t).n", [0, 3, 12]),
        ("scan((s, x) -> x * s, u, [2, 3])", [[20, 2], [60, 6]]),
        # Index notation
        ("y; y[.r] := P[.r, .c] * u[.c]", [12, 34, 56]),
        ("y; y[.r] := P[.r, .c] + 100", [203, 207, 211]),
        ("y; y[.c, .r] := P[.r, .c]", [[1, 3, 5], [2, 4, 6]]),
        ("y; y[] := P[.r, .c]^2", 91),
        ("y; y[] := P[.r, 2]", 12),
        ("y; y[] := G[.i, .i]", 1),
        ("y; y[.j] := N[.i, .j]", [5, 7, 9]),
        ("aggregate(maximum, [.c], P[.r, .c])", [5, 6]),
        ("aggregate(var, [.c], P[.r, .c])", [4, 4]),
        ("aggregate(median, [], P[.r, .c])", 3.5),
        ("aggregate(lany, [.r], P[.r, .c] > 3)", [False, True, True]),
        ("aggregate(prod, [], u[.i] + aggregate(sum, [], v[.i]))", 90),
        ("s; G: s[] := v[.m^] * v[.m_]", -7),
        ("w; G: w[.m_] := v[.m_]", [2, 3]),
        ("s; G: s[] := v[.m_]", -2),
        ("metricsum(G, [.m^, .n^], G[.m^, .k_] * G[.k^, .n^])", [[2, 0], [0, -1]]),
    ],
)
def test_value(text, expected):
    got = evaluate(f"{PRELUDE}out = {text}")
    if isinstance(expected, dict):
        assert list(got) == list(expected)
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_equal(got, expected)
