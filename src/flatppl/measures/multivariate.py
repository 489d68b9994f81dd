"""The distributions over vectors."""

from __future__ import annotations

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.measures import variates
from flatppl.measures.family import (
    COUNT,
    POSITIVE_DEFINITE,
    POSITIVE_VECTOR,
    REAL_VECTOR,
    SIMPLEX,
    Family,
    distribution,
)
from flatppl.program import Kind, Node
from flatppl.program.random import Key
from flatppl.values.sets import REALS, ArraySet, constrained, interval


@distribution
class MvNormal(Family):
    parameters = {"mu": REAL_VECTOR, "cov": POSITIVE_DEFINITE}

    @staticmethod
    def check(mu: Node, cov: Node) -> None:
        if cov.shape != mu.shape * 2:
            raise CompilationError(f"`mu` of `MvNormal` has {mu.size} entries, so `cov` cannot be {list(cov.shape)}")

    @staticmethod
    def support(mu: Node, cov: Node) -> ArraySet:
        return REALS.power(mu.shape)

    @staticmethod
    def log_density(x: Node, mu: Node, cov: Node) -> Node:
        factor = P.cholesky(cov)
        return P.total(P.normal_log_density(P.solve(factor, x - mu, lower=True))) - P.total(P.log(P.diagonal(factor)))

    @staticmethod
    def mean(mu: Node, cov: Node) -> Node:
        return mu

    @staticmethod
    def sample(key: Key, mu: Node, cov: Node) -> Node:
        return mu + P.matmul(P.cholesky(cov), key.over(mu.shape).normal())


@distribution
class Dirichlet(Family):
    parameters = {"alpha": POSITIVE_VECTOR}

    @staticmethod
    def support(alpha: Node) -> ArraySet:
        return constrained("stdsimplex", alpha.size)

    @staticmethod
    def log_density(x: Node, alpha: Node) -> Node:
        return P.lgamma(P.total(alpha)) - P.total(P.lgamma(alpha)) + P.total(P.xlogy(alpha - 1, x))

    @staticmethod
    def mean(alpha: Node) -> Node:
        return alpha / P.total(alpha)

    @staticmethod
    def sample(key: Key, alpha: Node) -> Node:
        logs = variates.for_each(variates.log_gamma, key, alpha)
        weights = P.exp(logs - P.frozen(P.largest(logs)))
        return weights / P.total(weights)


@distribution
class Multinomial(Family):
    parameters = {"n": COUNT, "p": SIMPLEX}

    @staticmethod
    def support(n: Node, p: Node) -> ArraySet:
        return interval(0, n, Kind.INT).power(p.shape)

    @staticmethod
    def log_density(x: Node, n: Node, p: Node) -> Node:
        log_mass = P.total(P.xlogy(x, p)) + (P.lgamma(n + 1) - P.total(P.lgamma(x + 1)))
        return P.where(P.equal(P.total(x), n), log_mass, -P.INF)

    @staticmethod
    def mean(n: Node, p: Node) -> Node:
        return n * p

    @staticmethod
    def sample(key: Key, n: Node, p: Node) -> Node:
        """Each category takes a binomial share of what the earlier ones left."""
        rest = P.reverse(P.cumsum(P.reverse(p)))
        left, share, index = P.variable("left"), P.variable("share"), P.variable("category", (), Kind.INT)
        after = left - variates.binomial(key.at(index), left, share)
        sequences = [P.where(rest > 0, p / rest, 0.0), P.constant(np.arange(p.size))]
        (lefts,) = P.scan([left], [share, index], [after], [n], sequences)
        return P.concatenate([P.expand(n), P.section(lefts, 0, p.size - 1)]) - lefts
