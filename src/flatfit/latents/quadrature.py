"""Adaptive Gauss-Hermite quadrature, where the hidden draws split into small independent blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, reduce

import numpy as np

from flatfit.latents.laplace import Integral, Laplace
from flatfit.latents.programs import Programs
from flatfit.objective.base import Array
from flatfit.objective.sparse.factorisation import Factorisation
from flatfit.objective.sparse.levels import Pattern
from flatfit.objective.structure import cholesky
from flatppl import program as P
from flatppl.program import Node
from flatppl.program.hessian import with_elementwise_products
from flatppl.program.jacobian import NOWHERE, Jacobians

#: For each size of block, the numbers of nodes along one axis that are tried in turn. All are odd.
ORDERS = {1: (7, 15, 31, 61, 121, 241), 2: (5, 11, 21, 41, 61), 3: (5, 9, 15, 21), 4: (5, 7, 11)}
_MOST_NUMBERS = 2**20


class _Entangled(Exception):
    """Some part of the density reads several blocks."""


def _blocks_of(pattern: Pattern) -> Array:
    """For each row, the number of its connected block."""
    labels = np.arange(pattern.size)
    for _ in range(max(ORDERS)):
        for one, other in ((pattern.rows, pattern.columns), (pattern.columns, pattern.rows)):
            np.minimum.at(labels, one, labels[other])
    if (labels[pattern.rows] != labels[pattern.columns]).any() or np.bincount(labels).max() > max(ORDERS):
        raise _Entangled
    return np.unique(labels, return_inverse=True)[1]


class Blocks:
    """The joint density as one term for each block, and a last one that reads no draw."""

    def __init__(self, programs: Programs) -> None:
        pattern = programs.structure.pattern
        self.block = _blocks_of(pattern)
        sizes = np.bincount(self.block)
        self.count, self.width = sizes.size, int(sizes.max())
        #: Each draw's place in its block.
        self.place = np.empty(pattern.size, int)
        self.place[np.argsort(self.block, kind="stable")] = np.arange(pattern.size) - np.repeat(
            np.cumsum(sizes) - sizes, sizes
        )
        self.is_padding = np.arange(self.width) >= sizes[:, None]
        terms = with_elementwise_products(
            programs.hoisted([term.log_density for term in programs.joint.terms]), programs.u
        )
        self._jacobians = Jacobians(terms, programs.u)
        each = reduce(P.add, [self._by_block(P.cast(term, P.Kind.REAL)) for term in terms])
        weights = P.variable("weights", each.shape)
        self.values = programs.program([each])
        self.slopes = programs.gradients(P.total(weights * each), [programs.theta], weights)

    def _by_block(self, node: Node) -> Node:
        """The sum of the elements of `node` by block. A sum over several blocks is taken apart first."""
        if isinstance(node.op, P.Sum | P.Reshape):
            return self._by_block(node.args[0])
        if node.op in (P.add, P.sub) and not node.shape:
            return node.op.rebuild(node, [self._by_block(arg) for arg in node.args])
        columns = np.concatenate(
            [np.full((1, *node.shape), NOWHERE), *(port.pattern(node.shape) for port in self._jacobians(node))]
        )
        blocks = np.where(columns == NOWHERE, self.count, self.block[columns])
        if ((blocks == (own := blocks.min(axis=0))) | (columns == NOWHERE)).all():
            return P.scatter_add(P.flatten(node), own.ravel(), self.count + 1)
        if node.op in (P.add, P.sub):
            return node.op.rebuild(node, [self._by_block(P.broadcast(arg, node.shape)) for arg in node.args])
        raise _Entangled

    def spreads(self, pattern: Pattern, matrices: Array) -> Array:
        """For each lane and block, a triangular square root of the conditional covariance."""
        dense = np.tile(np.eye(self.width), (len(matrices), self.count, 1, 1))
        rows, columns = (np.concatenate([np.arange(pattern.size), side]) for side in (pattern.rows, pattern.columns))
        dense[:, self.block[rows], self.place[rows], self.place[columns]] = matrices
        if self.width == 1:
            return dense**-0.5
        lower = cholesky(dense.reshape(-1, self.width, self.width)).reshape(dense.shape)
        return np.linalg.inv(np.where(np.isnan(lower), np.eye(self.width), lower)).mT


def blocks_of(programs: Programs) -> Blocks | None:
    """None if the draws do not split into blocks that are small enough."""
    if Blocks not in programs.kept:
        try:
            programs.kept[Blocks] = Blocks(programs)
        except _Entangled, P.NotStaged:
            programs.kept[Blocks] = None
    found: Blocks | None = programs.kept[Blocks]
    return found


@cache
def _rule(order: int, width: int) -> tuple[Array, Array]:
    """The nodes, less far corners, and their log weights for an integrand without the Gaussian factor."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    index = np.array(list(itertools.product(range(order), repeat=width)))
    squares = np.square(nodes)[index].sum(axis=1)
    index = index[squares <= max(40.0, 1.01 * nodes[-1] ** 2)]
    return nodes[index], (np.log(weights) + np.square(nodes) / 2)[index].sum(axis=1)


class Quadrature(Laplace):
    """The gradient is that of the exact integral, taken by the same rule. It needs an order that has converged."""

    name = "quadrature"

    def __init__(self, programs: Programs, blocks: Blocks, order: int) -> None:
        super().__init__(programs)
        self.blocks, (self.nodes, self.log_weights) = blocks, _rule(order, blocks.width)
        # The axes that a smaller block lacks hold a standard normal, whose integral is 1.
        self._padding = (np.square(self.nodes) + math.log(2 * math.pi)) @ blocks.is_padding.T / -2
        self.work += programs.work * len(self.nodes) / 8
        self.entries += len(self.nodes) * blocks.count

    def _points(
        self, x: Array, found: Integral, spreads: Array, data: Sequence[Array]
    ) -> Iterator[tuple[slice, Array, list[Array]]]:
        """For each run of nodes: the draws (node, lane, draw), and the parameters and the data for them."""
        step = max(1, _MOST_NUMBERS // sum(array.size for array in (found.mode, *data)))
        own = spreads[:, self.blocks.block, self.blocks.place]
        for start in range(0, len(self.nodes), step):
            nodes = self.nodes[start : start + step]
            lanes = np.tile(np.arange(len(x)), len(nodes))
            yield (
                slice(start, start + step),
                found.mode + np.moveaxis(own @ nodes.T, -1, 0),
                [array[lanes] for array in (x, *data)],
            )

    def _integrate(self, x: Array, found: Integral, data: Sequence[Array]) -> tuple[Array, Array]:
        """Sets the value. Gives the spreads, and the share of each (node, lane, block) in its integral."""
        blocks, count = self.blocks, len(x)
        spreads = blocks.spreads(self.programs.structure.pattern, found.factors.matrices)
        logs = np.concatenate(
            [
                blocks.values(at, u.reshape(len(at), -1), *own)[0]
                for _, u, (at, *own) in self._points(x, found, spreads, data)
            ]
        ).reshape(len(self.nodes), count, -1)
        centre = len(self.nodes) // 2
        logs[..., :-1] += (self.log_weights[:, None] + self._padding)[:, None]
        logs[np.arange(len(logs)) != centre, :, -1] = -np.inf
        logs[np.isnan(logs)] = -np.inf  # an overflow, far out in a tail
        shares = np.exp(logs - (top := logs.max(axis=0)))
        totals = shares.sum(axis=0)
        volume = np.log(spreads.diagonal(0, 2, 3)).sum(axis=(1, 2))
        found.value = 0 * found.value + (top + np.log(totals)).sum(axis=1) + volume
        return spreads, shares / totals

    def values(self, x: Array, start: Array, data: Sequence[Array]) -> Array:
        self._integrate(x, found := self.expansion(x, start, data, 1e-6), data)
        return found.value

    def __call__(
        self, x: Array, start: Array, data: Sequence[Array], tolerance: float, known: Factorisation | None = None
    ) -> Integral:
        found = self.expansion(x, start, data, tolerance, known)
        spreads, shares = self._integrate(x, found, data)
        found.gradient = np.zeros(x.shape)
        for nodes, u, (at, *own) in self._points(x, found, spreads, data):
            # A node without weight may have no finite slope either.
            u = np.where(shares[nodes][..., self.blocks.block] > 1e-30, u, found.mode)
            (slopes,) = self.blocks.slopes(at, u.reshape(len(at), -1), shares[nodes].reshape(len(at), -1), *own)
            found.gradient += slopes.reshape(-1, *x.shape).sum(axis=0)
        return found
