"""Factors what the levels leave, as a tree of dense blocks (Duff and Reid, 1983). A dense matrix is one block.

SuperLU finds the order and the fill, once, and LAPACK does the arithmetic. No library with wheels
gives the inverse on the pattern, which the gradient of a log determinant needs, and the tree does.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module

import numpy as np
lazy from scipy.linalg import lapack
lazy from scipy.sparse import coo_array, diags_array
lazy from scipy.sparse.linalg import splu

from flatfit.objective.base import Array
from flatfit.objective.sparse.levels import Pattern, picked
from flatfit.objective.structure import cholesky

#: Up to this size NumPy's routines are good enough, and SciPy need not be imported.
_SMALL = 160
_DENSE_SHARE = 0.15
#: A block joins its parent if that stores no more zeros than this, plus a tenth of its own entries.
_FREE_ZEROS = 1500


class _SmallBlock:
    """The Cholesky factors of a stack of matrices, of which the lower triangles are read. NaN where there is none."""

    def __init__(self, matrices: Array) -> None:
        self.lower = cholesky(matrices)

    @cached_property
    def _inverse_factor(self) -> Array:
        is_valid = np.isfinite(self.lower).all(axis=(1, 2), keepdims=True)
        return np.linalg.inv(np.where(is_valid, self.lower, np.eye(self.lower.shape[-1])))

    @cached_property
    def inverse(self) -> Array:
        """At least its lower triangle."""
        return self._inverse_factor.mT @ self._inverse_factor

    def solve(self, b: Array) -> Array:
        return self._inverse_factor.mT @ (self._inverse_factor @ b)

    def draw(self, noise: Array) -> Array:
        return self._inverse_factor.mT @ noise


class _LargeBlock(_SmallBlock):
    """LAPACK is given each transpose, which is in its own order of storage, and so needs no copy."""

    def __init__(self, matrices: Array) -> None:
        self.lapack, self.lower = lapack, np.ascontiguousarray(matrices)
        for matrix in self.lower:
            if lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)[1]:
                matrix[:] = np.nan

    @cached_property
    def inverse(self) -> Array:
        result = self.lower.copy()
        for matrix in result:
            self.lapack.dpotri(matrix.T, overwrite_c=True)
        return result

    def solve(self, b: Array) -> Array:
        return np.array([self.lapack.dpotrs(lower.T, side)[0] for lower, side in zip(self.lower, b, strict=True)])

    def draw(self, noise: Array) -> Array:
        return np.array([self.lapack.dtrtrs(lower.T, side)[0] for lower, side in zip(self.lower, noise, strict=True)])


def _blocks_of(pattern: Pattern) -> Array:
    """For each row, the number of its block. Blocks are eliminated in rising order."""
    size, rows, columns = pattern
    if size <= _SMALL or 2 * rows.size >= _DENSE_SHARE * size**2:
        return np.zeros(size, int)
    half = coo_array((np.full(rows.size, -1.0), (rows, columns)), (size, size))
    stand_in = (half + half.T + diags_array(pattern.degrees + 1e-3)).tocsc()
    factor = splu(stand_in, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    lower = factor.L
    lower.sort_indices()
    borders = np.diff(lower.indptr) - 1
    parents = lower.indices[lower.indptr[:-1] + (borders > 0)].tolist()
    border, sizes, zeros, tops = borders.tolist(), [1] * size, [0] * size, list(range(size))
    for child, parent in enumerate(parents):
        wasted = zeros[child] + zeros[parent] + sizes[child] * (sizes[parent] + border[parent] - border[child])
        if parent != child and wasted <= _FREE_ZEROS + 0.1 * sizes[child] * (sizes[child] + border[child]):
            sizes[parent], zeros[parent], tops[child] = sizes[parent] + sizes[child], wasted, parent
    for child in reversed(range(size)):
        tops[child] = tops[tops[child]]
    return np.unique(tops, return_inverse=True)[1][factor.perm_c]


@dataclass
class _Front:
    """A block's own rows, and the later ones that it touches: together they index one dense matrix."""

    own: Array
    border: Array
    #: The stored entries that it holds, and their flat places in its lower triangle.
    slots: Array
    cells: Array
    #: The earlier fronts that hand it their borders, with the places of those among its rows.
    children: list[tuple[int, Array]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.own.size + self.border.size


class Fronts:
    """The symbolic part."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.fronts = pattern, list[_Front]()
        if not pattern.size:
            return
        if pattern.size > _SMALL:
            import_module("scipy.linalg")  # now, so that its BLAS is known to whoever limits threads
        blocks, diagonal = _blocks_of(pattern), np.arange(pattern.size)
        order = np.argsort(blocks, kind="stable")
        turn, block_at = np.argsort(order), blocks[order]
        ends = [turn[np.concatenate([diagonal, side])] for side in (pattern.rows, pattern.columns)]
        early, late = np.minimum(*ends), np.maximum(*ends)
        by_block = np.split(np.argsort(block_at[early], kind="stable"), np.cumsum(np.bincount(block_at[early]))[:-1])
        handed: list[list[tuple[int, Array]]] = [[] for _ in by_block]
        edges = np.cumsum([0, *np.bincount(blocks)])
        for index, slots in enumerate(by_block):
            start, stop = edges[index : index + 2]
            touched = np.concatenate([late[slots], *(border for _, border in handed[index])])
            border = np.unique(touched[touched >= stop])
            members = np.concatenate([np.arange(start, stop), border])
            cells = np.searchsorted(members, late[slots]) * members.size + early[slots] - start
            children = [(child, np.searchsorted(members, rows)) for child, rows in handed[index]]
            self.fronts.append(_Front(order[start:stop], order[border], slots, cells, children))
            if border.size:
                handed[block_at[border[0]]].append((index, border))

    @cached_property
    def largest(self) -> int:
        return max((front.size for front in self.fronts), default=0)

    @property
    def entries(self) -> int:
        return sum(front.size**2 for front in self.fronts)

    @property
    def work(self) -> float:
        return sum(front.own.size * front.size**2 / 12 + 20 * front.size**2 for front in self.fronts)


class FactoredFronts:
    """The numbers, for each lane. Right sides are (lane, row, column)."""

    def __init__(self, symbolic: Fronts, matrices: Array) -> None:
        self.symbolic, count = symbolic, len(matrices)
        self.parts: list[tuple[_Front, _SmallBlock, Array]] = []
        self.pivots = np.empty((count, symbolic.pattern.size))
        updates: dict[int, Array] = {}
        for index, front in enumerate(symbolic.fronts):
            dense, own = np.zeros((count, front.size, front.size)), front.own.size
            dense.reshape(count, -1)[:, front.cells] = picked(matrices, front.slots)
            for child, places in front.children:
                cells = (np.arange(count)[:, None] * front.size + places)[..., None] * front.size + places
                np.add.at(dense.reshape(-1), cells.ravel(), updates.pop(child).ravel())  # fastest on flat arrays
            arms = dense[:, own:, :own]
            block = (_SmallBlock if own <= _SMALL else _LargeBlock)(dense[:, :own, :own])
            ratios = block.solve(arms.mT) if front.border.size else arms.mT
            updates[index] = update = arms @ ratios
            np.subtract(dense[:, own:, own:], update, out=update)
            self.pivots[:, front.own] = np.square(block.lower.diagonal(0, 1, 2))
            self.parts.append((front, block, ratios))

    def _backward(self, x: Array) -> Array:
        for front, _, ratios in reversed(self.parts):
            if front.border.size:
                x[:, front.own] -= ratios @ x[:, front.border]
        return x

    def solve(self, b: Array) -> Array:
        x = b.copy()
        for front, block, ratios in self.parts:
            own = x[:, front.own]
            if front.border.size:
                x[:, front.border] -= ratios.mT @ own
            x[:, front.own] = block.solve(own)
        return self._backward(x)

    def draw(self, noise: Array) -> Array:
        x = np.empty(noise.shape)
        for front, block, _ in self.parts:
            x[:, front.own] = block.draw(noise[:, front.own])
        return self._backward(x)

    def inverse(self) -> Array:
        """On the pattern. Each front gets the inverse on its border from its parent."""
        count = len(self.pivots)
        result, borders = np.empty((count, self.symbolic.pattern.slots)), dict[int, Array]()
        for index, (front, block, ratios) in reversed(list(enumerate(self.parts))):
            dense = block.inverse
            if front.children and isinstance(block, _LargeBlock):
                dense = np.tril(dense) + np.tril(dense, -1).mT
            if front.border.size:
                across = -borders[index] @ ratios.mT
                top = np.concatenate([dense - ratios @ across, across.mT], 2)
                dense = np.concatenate([top, np.concatenate([across, borders.pop(index)], 2)], 1)
            result[:, front.slots] = picked(dense.reshape(count, -1), front.cells)
            for child, places in front.children:
                borders[child] = picked(dense[:, places], places)
        return result
