"""The module `distances` against SciPy."""

import mpmath as mp
import numpy as np
import pytest
from scipy.spatial import distance
from standard_modules import Lowered, assert_jets, exact_jets, value

import flatppl

U, V, W = [0.2, 0.0, 0.8, 0.0], [0.5, 0.25, 0.25, 0.0], [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("function", "metric", "options"),
    [
        ("m.euclidean", "euclidean", {}),
        ("m.squared_euclidean", "sqeuclidean", {}),
        ("m.manhattan", "cityblock", {}),
        ("m.chebyshev", "chebyshev", {}),
        ("m.cosine", "cosine", {}),
        ("m.jensenshannon", "jensenshannon", {}),
        ("(u, v) -> m.minkowski(u, v, 3)", "minkowski", {"p": 3}),
        ("(u, v) -> m.minkowski(u, v, 0.5)", "minkowski", {"p": 0.5}),
    ],
)
def test_distances_between_all_pairs(function, metric, options):
    wanted = distance.cdist([U, V, W], [U, V, W], metric, **options)
    np.testing.assert_allclose(value("distances", f"m.pairwise_distance({function}, {[U, V, W]})"), wanted, atol=1e-14)
    crossed = Lowered("distances", f"m.cross_distance({function}, [t], {[U, V, W]})", 4)
    np.testing.assert_allclose(crossed.jax([V])[0][0], wanted[1:2], atol=1e-14)


@pytest.mark.parametrize(("function", "p"), [("m.euclidean", 2), ("(u, v) -> m.minkowski(u, v, 3)", 3)])
def test_the_diagonal_does_not_spoil_derivatives(function, p):
    points = [(0.5, -2.0)]
    wanted = exact_jets(lambda a, b: 2 * (abs(a - 3) ** p + abs(b - 1) ** p) ** (mp.mpf(1) / p), points)
    total = Lowered("distances", f"sum(m.pairwise_distance({function}, [t, [3, 1]]))", 2)
    assert_jets(total.numpy_jets(points), wanted)
    assert_jets(total.jax_jets(points), wanted)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("m.euclidean([1], [1, 2])", "one length"),
        ("m.cosine([0, 0], [1, 2])", "zero vector"),
        ("m.jensenshannon([1, 1], [0.5, 0.5])", "sum to 1"),
        ("m.pairwise_distance(m.euclidean, [1, 2])", "vector of vectors"),
    ],
)
def test_bad_arguments_are_named(expression, message):
    with pytest.raises(flatppl.CompilationError, match=message):
        value("distances", expression)
