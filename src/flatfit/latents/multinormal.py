"""`MvNormal` in operations that the stages differentiate. The factor of a small covariance matrix is written out."""

from __future__ import annotations

from functools import reduce

import numpy as np

from flatppl import program as P
from flatppl.program import Node

#: A larger matrix is factored by a routine. JAX then takes the derivatives by the parameters, but not by the draws.
_LARGEST_WRITTEN = 6


def _factor(covariance: Node, size: int, inverted: bool) -> dict[tuple[int, int], Node] | Node:
    """The Cholesky factor of each matrix: its entries if it is small, otherwise the whole of it or of its inverse."""
    covariance = P.compact(covariance)
    covariance = P.broadcast(covariance, (*covariance.shape[:-2], size, size))
    if covariance.size == size**2:
        covariance = P.reshape(covariance, (size, size))
    if size > _LARGEST_WRITTEN:
        one, stack = P.variable("matrix", (size, size)), P.reshape(covariance, (covariance.size // size**2, size, size))
        lower = P.solve(P.cholesky(one), P.constant(np.eye(size)), lower=True) if inverted else P.cholesky(one)
        return P.reshape(P.vectorize([lower], {one: stack}, stack.shape[0])[0], covariance.shape)
    factor: dict[tuple[int, int], Node] = {}
    for i in range(size):
        for j in range(i + 1):
            entry = P.take(P.take(covariance, j, -1), i, -1)
            rest = reduce(P.sub, [factor[i, k] * factor[j, k] for k in range(j)], entry)
            factor[i, j] = P.sqrt(rest) if i == j else rest / factor[j, j]
    return factor


def _times(matrices: Node, vectors: Node) -> Node:
    return P.matmul(matrices, vectors) if vectors.ndim == 1 else P.total(matrices * P.expand(vectors, -2), -1)


def correlated(covariance: Node, z: Node) -> Node:
    """Vectors of that covariance, from standard normal ones along the last axis."""
    factor = _factor(covariance, size := z.shape[-1], inverted=False)
    if isinstance(factor, Node):
        return _times(factor, z)
    return P.stack([reduce(P.add, [factor[i, k] * P.take(z, k, -1) for k in range(i + 1)]) for i in range(size)], -1)


def log_density(x: Node, mean: Node, covariance: Node) -> Node:
    """For each vector along the last axis. NaN unless the matrix is positive definite."""
    factor, offset = _factor(covariance, size := x.shape[-1], inverted=True), x - mean
    if isinstance(factor, Node):
        diagonal = P.take(P.reshape(factor, (*factor.shape[:-2], size**2)), np.arange(size) * (size + 1), -1)
        return P.total(P.normal_log_density(_times(factor, offset)), -1) + P.total(P.log(diagonal), -1)
    z: list[Node] = []
    for i in range(size):
        z.append(reduce(P.sub, [factor[i, k] * z[k] for k in range(i)], P.take(offset, i, -1)) / factor[i, i])
    return reduce(P.add, [P.normal_log_density(z[i]) - P.log(factor[i, i]) for i in range(size)])
