"""Peaks with a Gaussian core, whose two sides may differ in width and end in a power law."""

from __future__ import annotations

import math
from dataclasses import dataclass

from flatppl import program as P
from flatppl.measures.continuous import symmetric
from flatppl.measures.family import POSITIVE, REAL, Domain, Family
from flatppl.program import Node

_EXPONENT = Domain("above 1 and finite", lambda n: (n > 1) & (n < math.inf))
_ROOT_2PI = math.sqrt(2 * math.pi)


def _log_gaussian_area(t: Node) -> Node:
    return P.LOG_ROOT_2PI + P.log_ndtr(-t)


@dataclass
class _Side:
    """One side of a peak of height 1. Distances `t` from the peak, and areas, are in units of `sigma`."""

    sigma: Node

    def excess(self) -> Node:
        """How much more area it has than half a Gaussian."""
        return P.constant(0.0)

    def area(self) -> Node:
        return _ROOT_2PI / 2 + self.excess()

    def log_area_beyond(self, t: Node) -> Node:
        return _log_gaussian_area(t)

    def distance(self, area_beyond: Node) -> Node:
        return -P.ndtri((area_beyond - self.excess()) / _ROOT_2PI)


@dataclass
class _PowerLawSide(_Side):
    alpha: Node
    n: Node

    def log_tail_area(self) -> Node:
        return -0.5 * P.square(self.alpha) - P.log(self.alpha) - P.log1p(-1 / self.n)

    def log_excess(self) -> Node:
        return self.log_tail_area() + P.log_one_minus_exp(_log_gaussian_area(self.alpha) - self.log_tail_area())

    def excess(self) -> Node:
        return P.exp(self.log_tail_area()) - _ROOT_2PI * P.ndtr(-self.alpha)

    def log_area_beyond(self, t: Node) -> Node:
        tail = self.log_tail_area() - (self.n - 1) * P.log1p(self.alpha / self.n * (t - self.alpha))
        return P.where(t > self.alpha, tail, P.log_mixture([_log_gaussian_area(t), self.log_excess()]))

    def distance(self, area_beyond: Node) -> Node:
        fall = self.log_tail_area() - P.log(area_beyond)
        tail = self.alpha + self.n / self.alpha * P.expm1(fall / (self.n - 1))
        return P.where(fall > 0, tail, super().distance(area_beyond))


def _log_height(t: Node, alpha: Node, n: Node) -> Node:
    return P.where(t > alpha, -0.5 * P.square(alpha) - n * P.log1p(alpha / n * (t - alpha)), -0.5 * P.square(t))


class _Peak(Family):
    """Its first parameter is the position of the peak, and `sides` takes the others."""

    decays = True

    @staticmethod
    def sides(*shape: Node) -> tuple[_Side, _Side]:
        raise NotImplementedError

    @classmethod
    def area(cls, *shape: Node) -> Node:
        left, right = cls.sides(*shape)
        return left.sigma * left.area() + right.sigma * right.area()

    @classmethod
    def log_tails(cls, x: Node, peak: Node, *shape: Node) -> tuple[Node, Node]:
        (left, right), area = cls.sides(*shape), cls.area(*shape)
        below = P.log(left.sigma / area) + left.log_area_beyond((peak - x) / left.sigma)
        above = P.log(right.sigma / area) + right.log_area_beyond((x - peak) / right.sigma)
        return symmetric(x - peak, P.where(x < peak, below, above))

    @classmethod
    def quantile(cls, u: Node, peak: Node, *shape: Node) -> Node:
        (left, right), area = cls.sides(*shape), cls.area(*shape)
        below, above = u * area / left.sigma, (1 - u) * area / right.sigma
        offset = P.where(below < left.area(), -left.sigma * left.distance(below), right.sigma * right.distance(above))
        return peak + offset


class CrystalBall(_Peak):
    parameters = {"m0": REAL, "sigma": POSITIVE, "alpha": POSITIVE, "n": _EXPONENT}

    @staticmethod
    def sides(*shape: Node) -> tuple[_Side, _Side]:
        return _PowerLawSide(*shape), _Side(shape[0])

    @classmethod
    def log_density(cls, x: Node, m0: Node, sigma: Node, alpha: Node, n: Node) -> Node:
        return _log_height((m0 - x) / sigma, alpha, n) - P.log(cls.area(sigma, alpha, n))


class DoubleSidedCrystalBall(_Peak):
    parameters = {
        "m0": REAL,
        **dict.fromkeys(("sigmaL", "sigmaR", "alphaL", "alphaR"), POSITIVE),
        **dict.fromkeys(("nL", "nR"), _EXPONENT),
    }

    @staticmethod
    def sides(*shape: Node) -> tuple[_Side, _Side]:
        return _PowerLawSide(*shape[::2]), _PowerLawSide(*shape[1::2])

    @classmethod
    def log_density(cls, x: Node, m0: Node, *shape: Node) -> Node:
        (sigma_left, *left), (sigma_right, *right) = shape[::2], shape[1::2]
        t = (x - m0) * P.where(x > m0, 1 / sigma_right, -1 / sigma_left)
        alpha, n = (P.where(x > m0, above, below) for below, above in zip(left, right, strict=True))
        return _log_height(t, alpha, n) - P.log(cls.area(*shape))


class BifurcatedNormal(_Peak):
    parameters = {"mean": REAL, "sigmaL": POSITIVE, "sigmaR": POSITIVE}

    @staticmethod
    def sides(*shape: Node) -> tuple[_Side, _Side]:
        return _Side(shape[0]), _Side(shape[1])

    @classmethod
    def log_density(cls, x: Node, mean: Node, left: Node, right: Node) -> Node:
        return -0.5 * P.square((x - mean) / P.where(x < mean, left, right)) - P.log(cls.area(left, right))

    @staticmethod
    def mean(mean: Node, left: Node, right: Node) -> Node:
        return mean + math.sqrt(2 / math.pi) * (right - left)
