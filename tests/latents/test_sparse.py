"""The sparse factorisation against dense linear algebra."""

import numpy as np
import pytest

from flatfit.objective.sparse.factorisation import Factorisation, Sparse
from flatfit.objective.sparse.levels import Pattern

RNG = np.random.default_rng(0)


def lattice(side):
    at = np.arange(side**2).reshape(side, side)
    pairs = [(at[1:], at[:-1]), (at[:, 1:], at[:, :-1]), (at[1:, 1:], at[:-1, :-1]), (at[2:], at[:-2])]
    return side**2, *(np.concatenate([pair[end].ravel() for pair in pairs]) for end in (0, 1))


def blocks(count, size):
    rows, columns = np.tril_indices(size, -1)
    return count * size, *((side + size * np.arange(count)[:, None]).ravel() for side in (rows, columns))


PATTERNS = {
    "one": (1, np.zeros(0, int), np.zeros(0, int)),
    "diagonal": (50, np.zeros(0, int), np.zeros(0, int)),
    "pairs": blocks(30, 2),
    "large blocks": blocks(8, 40),
    "chain": (300, np.arange(1, 300), np.arange(299)),
    "nested": (340, np.arange(40, 340), RNG.integers(0, 40, 300)),
    "crossed": (700, RNG.integers(200, 700, 5000), RNG.integers(0, 200, 5000)),
    "lattice": lattice(36),
    "dense": blocks(1, 200),
}


def positive_definite(name, lanes=2):
    size, rows, columns = PATTERNS[name]
    pattern, _ = Pattern.of(size, rows, columns)
    rng = np.random.default_rng(1)
    diagonal = pattern.degrees + rng.uniform(0.1, 1, (lanes, size))
    matrices = np.hstack([diagonal, rng.uniform(-1, 1, (lanes, pattern.rows.size))])
    return Sparse(pattern, (np.arange(size) >= 200).astype(int)), matrices


@pytest.mark.parametrize("name", PATTERNS)
def test_factorisation(name):
    structure, matrices = positive_definite(name)
    factors, (size, rows, columns) = Factorisation(structure, matrices), structure.pattern
    b = np.random.default_rng(2).normal(size=(3, 2, size))
    assert factors.ok.all()
    for lane, matrix in enumerate(map(structure.dense, matrices)):
        inverse = np.linalg.inv(matrix)
        assert factors.log_pivots[lane].sum() == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-9)
        np.testing.assert_allclose(factors.solve(b)[:, lane], b[:, lane] @ inverse, atol=1e-11)
        np.testing.assert_allclose(factors.inverse[lane], [*inverse.diagonal(), *inverse[rows, columns]], atol=1e-11)
        np.testing.assert_allclose(structure.times(matrices, b[0])[lane], matrix @ b[0, lane], atol=1e-11)
        # Draws have the right covariance exactly if the map from the noise is an isometry onto the matrix's norm.
        drawn = factors.draw(b)[:, lane]
        np.testing.assert_allclose(drawn @ matrix @ drawn.T, b[:, lane] @ b[:, lane].T, atol=1e-8)


@pytest.mark.parametrize("name", ["chain", "lattice", "dense"])
def test_an_indefinite_lane_is_found_and_mended(name):
    structure, matrices = positive_definite(name)
    matrices[1, structure.pattern.size :] *= 40
    moving = np.ones((2, structure.pattern.size), bool)
    with np.errstate(all="ignore"):
        assert structure.factor(matrices, moving).ok.tolist() == [True, False]
        assert structure.factor(structure.made_positive(matrices, moving), moving).ok.all()


def test_held_rows_and_shift():
    structure, matrices = positive_definite("nested", 1)
    moving, b = np.arange(340) % 7 > 0, np.linspace(-1, 1, 340)
    want = np.zeros(340)
    want[moving] = np.linalg.solve((structure.dense(matrices[0]) + 2 * np.eye(340))[np.ix_(moving, moving)], b[moving])
    np.testing.assert_allclose(structure.factor(matrices, moving[None], 2.0).solve(b[None])[0], want, atol=1e-12)


def test_sparse_patterns_stay_sparse():
    chain = Sparse(Pattern.of(20000, np.arange(1, 20000), np.arange(19999))[0], np.zeros(20000, int))
    assert chain.entries < 6 * 20000
    assert len(chain.levels) < 16
    grid = Sparse(Pattern.of(*lattice(70))[0], np.zeros(70**2, int))
    assert max(front.size for front in grid.fronts.fronts) < 70**2 / 8
