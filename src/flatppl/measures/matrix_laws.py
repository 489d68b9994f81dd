"""The distributions over covariance and correlation matrices."""

from __future__ import annotations

import math

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.measures import variates
from flatppl.measures.family import DIMENSION, POSITIVE, POSITIVE_DEFINITE, Family, distribution
from flatppl.program import Node
from flatppl.program.random import Key
from flatppl.values.data import known
from flatppl.values.sets import ArraySet, constrained


def _factor_of_point(x: Node) -> Node:
    """The identity stands in off the support, so that no derivative is NaN there."""
    return P.cholesky(P.where(P.any_of(P.isnan(P.cholesky(P.frozen(x)))), np.eye(x.shape[0]), x))


def _log_det(factor: Node) -> Node:
    """Of the matrix with this Cholesky factor."""
    return 2 * P.total(P.log(P.diagonal(factor)))


def _row_gram(factor: Node) -> Node:
    product = P.matmul(factor, P.transpose(factor))
    return 0.5 * (product + P.transpose(product))


def _bartlett(key: Key, freedom: Node) -> Node:
    """Standard normals below the diagonal, and on it chi variates with these degrees of freedom."""
    n = freedom.size
    chi = math.sqrt(2) * P.exp(0.5 * variates.for_each(variates.log_gamma, key.branch("diagonal"), freedom / 2))
    return key.over((n, n)).normal() * np.tri(n, k=-1) + chi * np.eye(n)


def _wishart_kernel(nu: Node, numerator: Node, denominator: Node) -> Node:
    """What both Wishart densities share, from the Cholesky factors of the two matrices in their trace."""
    n = numerator.shape[0]
    log_gamma = n * (n - 1) / 4 * math.log(math.pi) + P.total(P.lgamma((nu - np.arange(n)) / 2))
    trace = P.total(P.square(P.solve(denominator, numerator, lower=True)))
    kernel = nu / 2 * (_log_det(numerator) - _log_det(denominator) - n * math.log(2)) - trace / 2 - log_gamma
    return P.valid_if(nu > n - 1, kernel)


@distribution
class Wishart(Family):
    parameters = {"nu": POSITIVE, "scale": POSITIVE_DEFINITE}

    @classmethod
    def check(cls, nu: Node, scale: Node) -> None:
        if scale.shape[0] != scale.shape[1]:
            raise CompilationError(f"`scale` of `{cls.__name__}` must be square, not {list(scale.shape)}")
        if nu.value is not None and nu.value <= scale.shape[0] - 1:
            raise CompilationError(f"`nu` of `{cls.__name__}` must be above {scale.shape[0] - 1} for this `scale`")

    @staticmethod
    def support(nu: Node, scale: Node) -> ArraySet:
        return constrained("posdef", *scale.shape)

    @staticmethod
    def log_density(x: Node, nu: Node, scale: Node) -> Node:
        factor = _factor_of_point(x)
        return _wishart_kernel(nu, factor, P.cholesky(scale)) - (x.shape[0] + 1) / 2 * _log_det(factor)

    @staticmethod
    def mean(nu: Node, scale: Node) -> Node:
        return nu * scale

    @staticmethod
    def sample(key: Key, nu: Node, scale: Node) -> Node:
        return _row_gram(P.matmul(P.cholesky(scale), _bartlett(key, nu - np.arange(scale.shape[0]))))


@distribution
class InverseWishart(Wishart):
    @staticmethod
    def log_density(x: Node, nu: Node, scale: Node) -> Node:
        factor = _factor_of_point(x)
        return _wishart_kernel(nu, P.cholesky(scale), factor) - (x.shape[0] + 1) / 2 * _log_det(factor)

    @staticmethod
    def mean(nu: Node, scale: Node) -> Node:
        excess = nu - (scale.shape[0] + 1)
        return P.where(excess > 0, scale / excess, math.nan)

    @staticmethod
    def sample(key: Key, nu: Node, scale: Node) -> Node:
        standard = _bartlett(key, nu - np.arange(scale.shape[0]))
        return _row_gram(P.transpose(P.solve(standard, P.transpose(P.cholesky(scale)), lower=True)))


def _order(n: Node) -> int:
    order = int(known(n, "`n` of an LKJ distribution"))
    if order < 1:
        raise CompilationError("`n` of an LKJ distribution must be at least 1")
    return order


def _lkj_log_normalizer(n: int, eta: Node) -> Node:
    """The usual sum of beta functions, after the duplication formula has cancelled its powers of 2."""
    rows = np.arange(1, n)
    b = eta + (rows - 1) / 2
    return P.total(rows * (0.5 * P.log(math.pi / b) - P.log_rising(b, P.constant(0.5))))


@distribution
class LKJCholesky(Family):
    parameters = {"n": DIMENSION, "eta": POSITIVE}

    @staticmethod
    def support(n: Node, eta: Node) -> ArraySet:
        return constrained("corrcholesky", _order(n), _order(n))

    @staticmethod
    def log_density(x: Node, n: Node, eta: Node) -> Node:
        order = _order(n)
        powers = 2 * eta + (order - 3 - np.arange(1, order))
        return P.total(powers * P.log(P.section(P.diagonal(x), 1, order))) - _lkj_log_normalizer(order, eta)

    @staticmethod
    def sample(key: Key, n: Node, eta: Node) -> Node:
        """The rows of a Bartlett factor, scaled to unit length."""
        order = _order(n)
        rows = P.where(np.arange(order)[:, None] > 0, _bartlett(key, 2 * eta + np.arange(order)[::-1]), np.eye(order))
        return rows / P.expand(P.sqrt(P.total(P.square(rows), 1)))


@distribution
class LKJ(Family):
    parameters = LKJCholesky.parameters

    @staticmethod
    def support(n: Node, eta: Node) -> ArraySet:
        return constrained("correlation", _order(n), _order(n))

    @staticmethod
    def log_density(x: Node, n: Node, eta: Node) -> Node:
        return (eta - 1) * _log_det(_factor_of_point(x)) - _lkj_log_normalizer(_order(n), eta)

    @staticmethod
    def mean(n: Node, eta: Node) -> Node:
        return P.constant(np.eye(_order(n)))

    @staticmethod
    def sample(key: Key, n: Node, eta: Node) -> Node:
        return P.where(np.eye(_order(n), dtype=bool), 1.0, _row_gram(LKJCholesky.sample(key, n, eta)))
