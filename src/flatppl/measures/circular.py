"""The von Mises distribution of an angle."""

from __future__ import annotations

import math
from typing import Any

from flatppl import program as P
from flatppl.measures import variates
from flatppl.measures.continuous import Information, Tails, folded, symmetric
from flatppl.measures.family import POSITIVE, REAL, Family, distribution
from flatppl.program import Node
from flatppl.program.quadrature import CUTOFF, gauss_panels, weighted_sum
from flatppl.program.random import Key


def _tail_rule(xp: Any, angle: Any, kappa: Any) -> Any:
    end = 2 * xp.arcsin(xp.sqrt(xp.minimum(xp.sin(angle / 2) ** 2 + CUTOFF / (2 * kappa), 1)))
    return gauss_panels(xp, [0 * angle, xp.where(end < math.pi, (end - angle) / (math.pi - angle), 1)], 48)


@weighted_sum(_tail_rule)
def _von_mises_tail(fraction: Node, angle: Node, kappa: Node) -> Node:
    """The mean of the density from `angle` to pi, over its value at `angle`."""
    half = 0.5 * fraction * (math.pi - angle)
    return P.exp(-2 * kappa * P.sin(angle + half) * P.sin(half))


@distribution
class VonMises(Family):
    parameters = {"mu": REAL, "kappa": POSITIVE}

    @staticmethod
    def period(mu: Node, kappa: Node) -> tuple[Node, Node]:
        return mu - math.pi, mu + math.pi

    @staticmethod
    def log_density(x: Node, mu: Node, kappa: Node) -> Node:
        return -2 * kappa * P.square(P.sin(0.5 * (x - mu))) - (math.log(2 * math.pi) + P.log_bessel_i_scaled(0, kappa))

    @staticmethod
    def log_tails(x: Node, mu: Node, kappa: Node) -> Tails:
        angle = P.minimum(folded(x - mu), math.pi)
        beyond = VonMises.log_density(x, mu, kappa) + P.log((math.pi - angle) * _von_mises_tail(angle, kappa))
        return symmetric(x - mu, beyond)

    @staticmethod
    def mean(mu: Node, kappa: Node) -> Node:
        return mu

    @staticmethod
    def information(mu: Node, kappa: Node) -> Information:
        ratio = P.exp(P.log_bessel_i_scaled(1, kappa) - P.log_bessel_i_scaled(0, kappa))
        large = (0.5 + (0.25 + 0.375 / kappa) / kappa) / P.square(kappa)
        return {(0, 0): kappa * ratio, (1, 1): P.where(kappa > 1e3, large, 1 - ratio / kappa - P.square(ratio))}

    @staticmethod
    def sample(key: Key, mu: Node, kappa: Node) -> Node:
        return mu + variates.von_mises(key, kappa)
