"""How a batch of curvature matrices is stored, and the linear algebra that the solver needs of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

type Array = np.ndarray
#: A smaller pivot, relative to its diagonal entry, is rounding noise.
SMALLEST_PIVOT = 1e-14
_SUBSTITUTION_BLOCK, _ROWS_AT_ONCE = 48, 64


class Factor(NamedTuple):
    #: For each lane, whether the matrix is positive definite. If not, the rest means nothing.
    ok: Array
    #: The logarithms of the pivots of each lane, in any fixed order.
    log_pivots: Array
    solve: Callable[[Array], Array]


class Structure:
    def diagonal(self, matrices: Array) -> Array:
        raise NotImplementedError

    def times(self, matrices: Array, vectors: Array) -> Array:
        raise NotImplementedError

    def factor(self, matrices: Array, moving: Array, shift: Array | float = 0.0) -> Factor:
        """Of the `moving` rows and columns, with `shift` added to the diagonal. Solutions are 0 elsewhere."""
        raise NotImplementedError

    def made_positive(self, matrices: Array, moving: Array) -> Array:
        """Nearby matrices that have no negative curvature among the `moving` coordinates."""
        raise NotImplementedError

    def dense(self, matrix: Array) -> Array:
        """One lane as a square matrix."""
        raise NotImplementedError

    def largest_block(self, size: int) -> int:
        """How many rows the largest dense factorisation has."""
        return size

    def inverse(self, matrix: Array, among: Array, shift: Array | float = 0.0) -> Any:
        """Of a block of one lane, positive definite with `shift` on its diagonal, as an `Inverse`. 0 outside it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Inverse:
    """Stands in for a covariance matrix that is too large to form unless all of it is asked for."""

    variances: Array
    #: The product with each row of an array.
    times: Callable[[Array], Array]
    #: The rows and columns that are NaN.
    undetermined: Array

    def without(self, undetermined: Array) -> Any:
        return replace(self, undetermined=self.undetermined | undetermined)

    def diagonal(self, *axes: int) -> Array:
        return np.where(self.undetermined, np.nan, self.variances)

    def _rows(self, indices: Array) -> Array:
        rows = self.times((indices[:, None] == np.arange(self.variances.size)) * 1.0)
        return np.where(self.undetermined[indices, None] | self.undetermined, np.nan, rows)

    @cached_property
    def _whole(self) -> Array:
        size = self.variances.size
        whole = np.empty((size, size))
        for start in range(0, size, _ROWS_AT_ONCE):
            whole[start : start + _ROWS_AT_ONCE] = self._rows(np.arange(start, min(size, start + _ROWS_AT_ONCE)))
        return whole

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._whole, dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if isinstance(first, int | np.integer):
            return self._rows(np.array([first]))[(0, *rest)]
        return self._whole[key]


def cholesky(matrices: Array) -> Array:
    """NaN for the lanes that have no factor. NumPy refuses the whole batch, so they are found by halving."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([cholesky(half) for half in np.array_split(matrices, 2)])


def _substitute(lower: Array, b: Array) -> Array:
    """Solves `L L' x = b` block by block. NumPy has no triangular solve, and SciPy's is slow to import."""
    x, edges = b[..., None].copy(), range(0, lower.shape[-1], _SUBSTITUTION_BLOCK)
    for at in edges:
        block = slice(at, at + _SUBSTITUTION_BLOCK)
        x[:, block] = np.linalg.solve(lower[:, block, block], x[:, block] - lower[:, block, :at] @ x[:, :at])
    upper = lower.swapaxes(1, 2)
    for at in reversed(edges):
        block, rest = slice(at, at + _SUBSTITUTION_BLOCK), slice(at + _SUBSTITUTION_BLOCK, None)
        x[:, block] = np.linalg.solve(upper[:, block, block], x[:, block] - upper[:, block, rest] @ x[:, rest])
    return x[..., 0]


def unit_scales(diagonal: Array, moving: Array) -> Array:
    """The factors that give a matrix a unit diagonal, and 0 for the coordinates that do not move."""
    return moving / np.sqrt(np.where(diagonal == 0, 1.0, np.abs(diagonal)))


class Dense(Structure):
    def diagonal(self, matrices: Array) -> Array:
        return matrices.diagonal(0, 1, 2)

    def times(self, matrices: Array, vectors: Array) -> Array:
        return (matrices @ vectors[..., None])[..., 0]

    def factor(self, matrices: Array, moving: Array, shift: Array | float = 0.0) -> Factor:
        count, size = moving.shape
        diagonal = np.where(moving, matrices.diagonal(0, 1, 2) + shift, 1.0)
        scales = moving / np.sqrt(np.abs(diagonal) + (diagonal == 0))
        scaled = matrices * scales[:, None] * scales[..., None]
        scaled.reshape(count, -1)[:, :: size + 1] = np.sign(diagonal)
        lower = cholesky(scaled)
        pivots = np.square(self.diagonal(lower))
        ok = pivots.min(axis=1) > SMALLEST_PIVOT
        if not ok.all():
            scaled[~ok] = lower[~ok] = np.eye(size)

        def solve(b: Array) -> Array:
            if size > 2 * _SUBSTITUTION_BLOCK:
                return _substitute(lower, b * scales) * scales
            return np.linalg.solve(scaled, (b * scales)[..., None])[..., 0] * scales

        return Factor(ok, np.log(pivots * diagonal), solve)

    def made_positive(self, matrices: Array, moving: Array) -> Array:
        """Each eigenvalue is replaced by its size, which turns a saddle into a hill to go down from."""
        scales = unit_scales(self.diagonal(matrices), moving)
        values, vectors = np.linalg.eigh(np.nan_to_num(matrices * scales[:, None] * scales[..., None]))
        vectors = vectors * np.where(moving, 1 / scales, 0.0)[..., None]
        return (vectors * np.abs(values)[:, None]) @ vectors.swapaxes(1, 2)

    def dense(self, matrix: Array) -> Array:
        return matrix


DENSE = Dense()
