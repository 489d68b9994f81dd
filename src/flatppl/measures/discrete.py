"""The discrete scalar distributions."""

from __future__ import annotations

import numpy as np

from flatppl import program as P
from flatppl.measures import variates
from flatppl.measures.continuous import Beta, Gamma, Information, Tails, from_log_survival
from flatppl.measures.family import COUNT, NONNEGATIVE, POSITIVE, PROBABILITY, SIMPLEX, Domain, Family, distribution
from flatppl.program import Kind, Node
from flatppl.program.random import Key
from flatppl.values.requirements import require
from flatppl.values.sets import BOOLEANS, NONNEGINTEGERS, Box, interval


def _inverse(x: Node) -> Node:
    """`1 / x` as a weight, which is 0 for a cell that cannot vary."""
    return P.where(x > 0, 1 / x, 0.0)


@distribution
class Bernoulli(Family):
    parameters = {"p": PROBABILITY}
    support = BOOLEANS

    @staticmethod
    def log_density(k: Node, p: Node) -> Node:
        return P.log(P.where(k > 0, p, 1 - p))

    @staticmethod
    def mean(p: Node) -> Node:
        return p

    @staticmethod
    def information(p: Node) -> Information:
        return {(0, 0): _inverse(p * (1 - p))}

    @staticmethod
    def sample(key: Key, p: Node) -> Node:
        return P.cast(key.uniform() < p, Kind.INT)


@distribution
class Categorical0(Family):
    parameters = {"p": SIMPLEX}

    @staticmethod
    def support(p: Node) -> Box:
        return interval(0, p.size - 1, Kind.INT)

    @staticmethod
    def log_density(k: Node, p: Node) -> Node:
        return P.log(P.take(p, P.minimum(P.maximum(k, 0), p.size - 1)))

    @staticmethod
    def sample(key: Key, p: Node) -> Node:
        return require(SIMPLEX.test(p), variates.categorical(key, p), "bad categorical probabilities in a draw")

    @staticmethod
    def mean(p: Node) -> Node:
        return P.total(p * np.arange(p.size))


@distribution
class Categorical(Family):
    parameters = {"p": SIMPLEX}

    @staticmethod
    def support(p: Node) -> Box:
        return interval(1, p.size, Kind.INT)

    @staticmethod
    def log_density(k: Node, p: Node) -> Node:
        return Categorical0.log_density(k - 1, p)

    @staticmethod
    def sample(key: Key, p: Node) -> Node:
        return Categorical0.sample(key, p) + 1

    @staticmethod
    def mean(p: Node) -> Node:
        return Categorical0.mean(p) + 1


@distribution
class Binomial(Family):
    parameters = {"n": COUNT, "p": PROBABILITY}

    @staticmethod
    def support(n: Node, p: Node) -> Box:
        return interval(0, n, Kind.INT)

    @staticmethod
    def log_density(k: Node, n: Node, p: Node) -> Node:
        fewer = P.minimum(k, n - k)
        log_ways = P.log_rising(n - fewer + 1, fewer) + fewer * P.log(n - fewer + 1) - P.lgamma(fewer + 1)
        return (P.xlogy(k, p) + P.xlog1py(n - k, -p)) + log_ways

    @staticmethod
    def log_tails(k: Node, n: Node, p: Node) -> Tails:
        above, below = Beta.log_tails(p, k + 1, n - k)
        return below, above

    @staticmethod
    def mean(n: Node, p: Node) -> Node:
        return n * p

    @staticmethod
    def information(n: Node, p: Node) -> Information:
        return {(1, 1): n * _inverse(p * (1 - p))}

    @staticmethod
    def sample(key: Key, n: Node, p: Node) -> Node:
        return variates.binomial(key, n, p)


@distribution
class Geometric(Family):
    parameters = {"p": Domain("above 0 and at most 1", lambda p: (p > 0) & P.at_least(1, p))}
    support = NONNEGINTEGERS

    @staticmethod
    def log_density(k: Node, p: Node) -> Node:
        return P.log(p) + P.xlog1py(k, -p)

    @staticmethod
    def log_tails(k: Node, p: Node) -> Tails:
        return from_log_survival((k + 1) * P.log1p(-p))

    @staticmethod
    def mean(p: Node) -> Node:
        return (1 - p) / p

    @staticmethod
    def sample(key: Key, p: Node) -> Node:
        return P.floor(P.log(key.uniform()) / P.log1p(-p))

    @staticmethod
    def information(p: Node) -> Information:
        return {(0, 0): _inverse(P.square(p) * (1 - p))}


@distribution
class NegativeBinomial2(Family):
    parameters = {"mu": POSITIVE, "psi": POSITIVE}
    support = NONNEGINTEGERS

    @staticmethod
    def log_density(k: Node, mu: Node, psi: Node) -> Node:
        # In this form each part tends to its Poisson limit as psi grows, and no digits cancel.
        return P.log_rising(psi, k) + P.xlogy(k, mu) - (k + psi) * P.log1p(mu / psi) - P.lgamma(k + 1)

    @staticmethod
    def log_tails(k: Node, mu: Node, psi: Node) -> Tails:
        return P.log_beta_tails(psi, k + 1, psi / (psi + mu), mu / (psi + mu))

    @staticmethod
    def mean(mu: Node, psi: Node) -> Node:
        return mu

    @staticmethod
    def sample(key: Key, mu: Node, psi: Node) -> Node:
        return variates.poisson(key, Gamma.sample(key.branch("rate"), psi, psi / mu))


@distribution
class NegativeBinomial(Family):
    parameters = {"alpha": POSITIVE, "beta": POSITIVE}
    support = NONNEGINTEGERS

    @staticmethod
    def log_density(k: Node, alpha: Node, beta: Node) -> Node:
        return NegativeBinomial2.log_density(k, alpha / beta, alpha)

    @staticmethod
    def log_tails(k: Node, alpha: Node, beta: Node) -> Tails:
        return NegativeBinomial2.log_tails(k, alpha / beta, alpha)

    @staticmethod
    def mean(alpha: Node, beta: Node) -> Node:
        return alpha / beta

    @staticmethod
    def sample(key: Key, alpha: Node, beta: Node) -> Node:
        return NegativeBinomial2.sample(key, alpha / beta, alpha)


@distribution
class Poisson(Family):
    parameters = {"rate": NONNEGATIVE}
    support = NONNEGINTEGERS

    @staticmethod
    def log_density(k: Node, rate: Node) -> Node:
        return P.saturated_poisson(k) - P.deviance(k, rate)

    @staticmethod
    def log_tails(k: Node, rate: Node) -> Tails:
        above, below = Gamma.log_tails(rate, k + 1, P.constant(1.0))
        return below, above

    @staticmethod
    def mean(rate: Node) -> Node:
        return rate

    @staticmethod
    def information(rate: Node) -> Information:
        return {(0, 0): _inverse(rate)}

    @staticmethod
    def sample(key: Key, rate: Node) -> Node:
        return variates.poisson(key, rate)
