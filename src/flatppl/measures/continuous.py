"""The continuous scalar distributions. `Uniform` is in `fundamental.py`, since it takes a set."""

from __future__ import annotations

import math

import numpy as np

from flatppl import program as P
from flatppl.measures import variates
from flatppl.measures.family import POSITIVE, REAL, Family, distribution
from flatppl.measures.quantiles import normal_point
from flatppl.program import Node
from flatppl.program.random import Key
from flatppl.values.sets import NONNEGREALS, POSREALS, UNITINTERVAL, Box, interval

Tails = tuple[Node, Node]
Information = dict[tuple[int, int], Node]


def from_log_survival(log_above: Node) -> Tails:
    return P.log_one_minus_exp(log_above), log_above


def symmetric(z: Node, log_outer_tail: Node) -> Tails:
    """The tails of a law that is symmetric about 0, from the log mass beyond `abs(z)`."""
    inner = P.log_one_minus_exp(log_outer_tail)
    return P.where(z < 0, log_outer_tail, inner), P.where(z < 0, inner, log_outer_tail)


def folded(z: Node) -> Node:
    """`abs(z)`, with the slope at 0 that `symmetric` needs."""
    return P.where(z < 0, -z, z)


def mirrored(upper: Node, scale: P.Operand) -> Node:
    """Turns a point of a symmetric law's lower tail into that of the upper one."""
    return P.where(upper, -P.constant(scale), scale)


def exponential_point(log_p: Node, upper: Node) -> Node:
    return -P.where(upper, log_p, P.log_one_minus_exp(log_p))


@distribution
class Normal(Family):
    parameters = {"mu": REAL, "sigma": POSITIVE}
    decays = True

    @staticmethod
    def log_density(x: Node, mu: Node, sigma: Node) -> Node:
        return -0.5 * P.square((x - mu) / sigma) - (P.log(sigma) + P.LOG_ROOT_2PI)

    @staticmethod
    def log_tails(x: Node, mu: Node, sigma: Node) -> Tails:
        z = (x - mu) / sigma
        return P.log_ndtr(z), P.log_ndtr(-z)

    @staticmethod
    def mean(mu: Node, sigma: Node) -> Node:
        return mu

    @staticmethod
    def information(mu: Node, sigma: Node) -> Information:
        return {(0, 0): 1 / P.square(sigma), (1, 1): 2 / P.square(sigma)}

    @staticmethod
    def tail_point(log_p: Node, upper: Node, mu: Node, sigma: Node) -> Node:
        return mu + mirrored(upper, sigma) * normal_point(log_p)

    @staticmethod
    def sample(key: Key, mu: Node, sigma: Node) -> Node:
        return mu + sigma * key.normal()


@distribution
class GeneralizedNormal(Family):
    parameters = {"mean": REAL, "alpha": POSITIVE, "beta": POSITIVE}

    @staticmethod
    def log_density(x: Node, mean: Node, alpha: Node, beta: Node) -> Node:
        return (P.log(beta / (2 * alpha)) - P.lgamma(1 / beta)) - P.power(folded(x - mean) / alpha, beta)

    @staticmethod
    def log_tails(x: Node, mean: Node, alpha: Node, beta: Node) -> Tails:
        z = folded(x - mean) / alpha
        t = P.power(z, beta)
        # Near the centre `t` underflows, or has no finite slope.
        central = P.log1p(-z * P.exp(-P.lgamma(1 + 1 / beta)) * (1 - P.where(z > 0, t, 0.0) / (1 + beta)))
        return symmetric(x - mean, P.where(t < 1e-8, central, P.log_gammaincc(1 / beta, t)) - math.log(2))

    @staticmethod
    def mean(mean: Node, alpha: Node, beta: Node) -> Node:
        return mean

    @staticmethod
    def sample(key: Key, mean: Node, alpha: Node, beta: Node) -> Node:
        return mean + mirrored(key.branch("sign").uniform() < 0.5, alpha) * P.exp(
            variates.log_gamma(key, 1 / beta) / beta
        )

    @staticmethod
    def information(mean: Node, alpha: Node, beta: Node) -> Information:
        shape = 1 + 1 / beta
        location = P.square(beta / alpha) * P.exp(P.lgamma(2 - 1 / beta) - P.lgamma(1 / beta))
        return {
            (0, 0): P.where(beta > 0.5, location, math.inf),
            (1, 1): beta / P.square(alpha),
            (1, 2): -(1 + P.digamma(shape)) / (alpha * beta),
            (2, 2): (shape * P.trigamma(shape) + P.square(1 + P.digamma(shape)) - 1) / beta**3,
        }


@distribution
class Cauchy(Family):
    parameters = {"location": REAL, "scale": POSITIVE}
    decays = True

    @staticmethod
    def log_density(x: Node, location: Node, scale: Node) -> Node:
        return -P.log1p_square((x - location) / scale) - P.log(math.pi * scale)

    @staticmethod
    def log_tails(x: Node, location: Node, scale: Node) -> Tails:
        return symmetric(x - location, P.log(P.atan2(scale, folded(x - location)) / math.pi))

    @staticmethod
    def information(location: Node, scale: Node) -> Information:
        return {(0, 0): 0.5 / P.square(scale), (1, 1): 0.5 / P.square(scale)}

    @staticmethod
    def tail_point(log_p: Node, upper: Node, location: Node, scale: Node) -> Node:
        z = P.where(log_p < -math.log(2), -1 / P.tan(math.pi * P.exp(log_p)), -1 / P.tan(math.pi * P.expm1(log_p)))
        return location + mirrored(upper, scale) * z


@distribution
class StudentT(Family):
    parameters = {"nu": POSITIVE}
    decays = True

    @staticmethod
    def log_density(x: Node, nu: Node) -> Node:
        fall = (nu + 1) / 2 * P.log1p_square(x / P.sqrt(nu))
        finite = (P.log_rising(nu / 2, P.constant(0.5)) - P.LOG_ROOT_2PI) - fall
        return P.where(P.isinf(nu), P.normal_log_density(x), finite)

    @staticmethod
    def log_tails(x: Node, nu: Node) -> Tails:
        square, bend = P.square(x), 1 + 1 / nu
        # The beta form has no finite slope at 0, so a series takes over there.
        series = 1 - bend * square / 6 * (1 - 0.15 * (1 + 3 / nu) * square)
        central = P.log(0.5 - P.exp(StudentT.log_density(P.constant(0.0), nu)) * folded(x) * series)
        outer = P.log_beta_tails(nu / 2, 0.5, nu / (nu + square), 1 / (1 + nu / square))[0] - math.log(2)
        power_law = StudentT.log_density(x, nu) + P.log(folded(x) / nu)  # for where the square may overflow
        is_far = (square > 1e30 * (1 + nu)) & P.isfinite(x)
        finite = P.where(bend * square < 1e-5, central, P.where(is_far, power_law, outer))
        return symmetric(x, P.where(P.isinf(nu), P.log_ndtr(-folded(x)), finite))

    @staticmethod
    def sample(key: Key, nu: Node) -> Node:
        stretch = P.exp(0.5 * (P.log(nu / 2) - variates.log_gamma(key, P.where(P.isinf(nu), 1.0, nu / 2))))
        return key.branch("normal").normal() * P.where(P.isinf(nu), 1.0, stretch)

    @staticmethod
    def mean(nu: Node) -> Node:
        return P.where(nu > 1, 0.0, math.nan)

    @staticmethod
    def information(nu: Node) -> Information:
        exact = (P.trigamma(nu / 2) - P.trigamma((nu + 1) / 2)) / 4 - (nu + 5) / (2 * nu * (nu + 1) * (nu + 3))
        return {(0, 0): P.where(nu < 500, exact, (3.5 - (13 - 39.5 / nu) / nu) / nu**4)}


@distribution
class Logistic(Family):
    parameters = {"mu": REAL, "s": POSITIVE}
    decays = True

    @staticmethod
    def log_density(x: Node, mu: Node, s: Node) -> Node:
        z = (x - mu) / s
        return P.log_sigmoid(z) + P.log_sigmoid(-z) - P.log(s)

    @staticmethod
    def log_tails(x: Node, mu: Node, s: Node) -> Tails:
        return P.log_sigmoid((x - mu) / s), P.log_sigmoid(-((x - mu) / s))

    @staticmethod
    def mean(mu: Node, s: Node) -> Node:
        return mu

    @staticmethod
    def information(mu: Node, s: Node) -> Information:
        return {(0, 0): 1 / 3 / P.square(s), (1, 1): (3 + math.pi**2) / 9 / P.square(s)}

    @staticmethod
    def tail_point(log_p: Node, upper: Node, mu: Node, s: Node) -> Node:
        return mu + mirrored(upper, s) * (log_p - P.log_one_minus_exp(log_p))


@distribution
class LogNormal(Family):
    parameters = {"mu": REAL, "sigma": POSITIVE}
    support = POSREALS
    information = Normal.information

    @staticmethod
    def log_density(x: Node, mu: Node, sigma: Node) -> Node:
        return Normal.log_density(P.log(x), mu, sigma) - P.log(x)

    @staticmethod
    def log_tails(x: Node, mu: Node, sigma: Node) -> Tails:
        return Normal.log_tails(P.log(x), mu, sigma)

    @staticmethod
    def mean(mu: Node, sigma: Node) -> Node:
        return P.exp(mu + P.square(sigma) / 2)

    @staticmethod
    def tail_point(log_p: Node, upper: Node, mu: Node, sigma: Node) -> Node:
        return P.exp(Normal.tail_point(log_p, upper, mu, sigma))


@distribution
class Exponential(Family):
    parameters = {"rate": POSITIVE}
    support = NONNEGREALS
    decays = True

    @staticmethod
    def log_density(x: Node, rate: Node) -> Node:
        return P.log(rate) - rate * x

    @staticmethod
    def log_tails(x: Node, rate: Node) -> Tails:
        return from_log_survival(-rate * x)

    @staticmethod
    def mean(rate: Node) -> Node:
        return 1 / rate

    @staticmethod
    def information(rate: Node) -> Information:
        return {(0, 0): 1 / P.square(rate)}

    @staticmethod
    def tail_point(log_p: Node, upper: Node, rate: Node) -> Node:
        return exponential_point(log_p, upper) / rate


@distribution
class Gamma(Family):
    parameters = {"shape": POSITIVE, "rate": POSITIVE}
    support = NONNEGREALS

    @staticmethod
    def log_density(x: Node, shape: Node, rate: Node) -> Node:
        return (shape * P.log(rate) - P.lgamma(shape)) + (P.xlogy(shape - 1, x) - rate * x)

    @staticmethod
    def log_tails(x: Node, shape: Node, rate: Node) -> Tails:
        return P.log_gamma_tails(shape, rate * x)

    @staticmethod
    def mean(shape: Node, rate: Node) -> Node:
        return shape / rate

    @staticmethod
    def information(shape: Node, rate: Node) -> Information:
        return {(0, 0): P.trigamma(shape), (0, 1): -1 / rate, (1, 1): shape / P.square(rate)}

    @staticmethod
    def sample(key: Key, shape: Node, rate: Node) -> Node:
        return P.exp(variates.log_gamma(key, shape)) / rate


@distribution
class Weibull(Family):
    parameters = {"shape": POSITIVE, "scale": POSITIVE}
    support = NONNEGREALS

    @staticmethod
    def log_density(x: Node, shape: Node, scale: Node) -> Node:
        return P.log(shape / scale) + P.xlogy(shape - 1, x / scale) - P.power(x / scale, shape)

    @staticmethod
    def log_tails(x: Node, shape: Node, scale: Node) -> Tails:
        return from_log_survival(-P.power(x / scale, shape))

    @staticmethod
    def mean(shape: Node, scale: Node) -> Node:
        return scale * P.gamma(1 + 1 / shape)

    @staticmethod
    def tail_point(log_p: Node, upper: Node, shape: Node, scale: Node) -> Node:
        return scale * P.power(exponential_point(log_p, upper), 1 / shape)

    @staticmethod
    def information(shape: Node, scale: Node) -> Information:
        c = 1 - np.euler_gamma
        return {(0, 0): (c**2 + math.pi**2 / 6) / P.square(shape), (0, 1): -c / scale, (1, 1): P.square(shape / scale)}


@distribution
class Pareto(Family):
    parameters = {"shape": POSITIVE, "scale": POSITIVE}
    decays = True

    @staticmethod
    def support(shape: Node, scale: Node) -> Box:
        return interval(scale, math.inf)

    @staticmethod
    def log_density(x: Node, shape: Node, scale: Node) -> Node:
        return (P.log(shape) + shape * P.log(scale)) - (shape + 1) * P.log(x)

    @staticmethod
    def log_tails(x: Node, shape: Node, scale: Node) -> Tails:
        return from_log_survival(shape * P.log(scale / x))

    @staticmethod
    def mean(shape: Node, scale: Node) -> Node:
        return P.where(shape > 1, shape * scale / (shape - 1), math.inf)

    @staticmethod
    def tail_point(log_p: Node, upper: Node, shape: Node, scale: Node) -> Node:
        return scale * P.exp(exponential_point(log_p, upper) / shape)


@distribution
class InverseGamma(Family):
    parameters = {"shape": POSITIVE, "scale": POSITIVE}
    support = POSREALS
    information = Gamma.information
    decays = True

    @staticmethod
    def log_density(x: Node, shape: Node, scale: Node) -> Node:
        return (shape * P.log(scale) - P.lgamma(shape)) - (shape + 1) * P.log(x) - scale * (1 / x)

    @staticmethod
    def log_tails(x: Node, shape: Node, scale: Node) -> Tails:
        below, above = Gamma.log_tails(1 / x, shape, scale)
        return above, below

    @staticmethod
    def mean(shape: Node, scale: Node) -> Node:
        return P.where(shape > 1, scale / (shape - 1), math.inf)

    @staticmethod
    def sample(key: Key, shape: Node, scale: Node) -> Node:
        return scale * P.exp(-variates.log_gamma(key, shape))


@distribution
class Beta(Family):
    parameters = {"alpha": POSITIVE, "beta": POSITIVE}
    support = UNITINTERVAL
    decays = True

    @staticmethod
    def log_density(x: Node, alpha: Node, beta: Node) -> Node:
        return P.xlogy(alpha - 1, x) + P.xlog1py(beta - 1, -x) - P.log_beta(alpha, beta)

    @staticmethod
    def log_tails(x: Node, alpha: Node, beta: Node) -> Tails:
        return P.log_beta_tails(alpha, beta, x)

    @staticmethod
    def mean(alpha: Node, beta: Node) -> Node:
        return alpha / (alpha + beta)

    @staticmethod
    def information(alpha: Node, beta: Node) -> Information:
        both = P.trigamma(alpha + beta)
        return {(0, 0): P.trigamma(alpha) - both, (0, 1): -both, (1, 1): P.trigamma(beta) - both}

    @staticmethod
    def sample(key: Key, alpha: Node, beta: Node) -> Node:
        return P.sigmoid(variates.log_gamma(key.branch(0), alpha) - variates.log_gamma(key.branch(1), beta))


@distribution
class ChiSquared(Family):
    parameters = {"k": POSITIVE}
    support = NONNEGREALS

    @staticmethod
    def log_density(x: Node, k: Node) -> Node:
        return Gamma.log_density(x, k / 2, P.constant(0.5))

    @staticmethod
    def log_tails(x: Node, k: Node) -> Tails:
        return Gamma.log_tails(x, k / 2, P.constant(0.5))

    @staticmethod
    def mean(k: Node) -> Node:
        return k

    @staticmethod
    def sample(key: Key, k: Node) -> Node:
        return Gamma.sample(key, k / 2, P.constant(0.5))

    @staticmethod
    def information(k: Node) -> Information:
        return {(0, 0): P.trigamma(k / 2) / 4}


@distribution
class Laplace(Family):
    parameters = {"location": REAL, "scale": POSITIVE}
    decays = True

    @staticmethod
    def log_density(x: Node, location: Node, scale: Node) -> Node:
        return -P.log(2 * scale) - P.absolute(x - location) / scale

    @staticmethod
    def log_tails(x: Node, location: Node, scale: Node) -> Tails:
        return symmetric(x - location, -folded(x - location) / scale - math.log(2))

    @staticmethod
    def mean(location: Node, scale: Node) -> Node:
        return location

    @staticmethod
    def information(location: Node, scale: Node) -> Information:
        return {(0, 0): 1 / P.square(scale), (1, 1): 1 / P.square(scale)}

    @staticmethod
    def tail_point(log_p: Node, upper: Node, location: Node, scale: Node) -> Node:
        z = P.where(log_p < -math.log(2), log_p + math.log(2), -P.log_one_minus_exp(log_p) - math.log(2))
        return location + mirrored(upper, scale) * z
