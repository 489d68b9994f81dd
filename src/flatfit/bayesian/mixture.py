"""The proposal for importance sampling: a mixture of Student t laws that can be refitted to weighted points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flatfit.bayesian.modes import Mode, root_of
from flatfit.bayesian.weights import effective_size, log_sum_exp, shares
from flatfit.objective.base import Array

#: A share of each component is wider and heavier-tailed still, so that mass which the rest misses shows in the weights.
_GUARD_SHARE, _GUARD_DEGREES, _GUARD_WIDTH = 0.12, 3.0, 1.6


def log_student(squares: Array, size: int, degrees: float, width: float = 1.0) -> Array:
    """The log density of a spherical t law in `size` dimensions, at these squared distances from its centre."""
    spread = degrees * width**2
    constant = math.lgamma((degrees + size) / 2) - math.lgamma(degrees / 2) - size / 2 * math.log(spread * math.pi)
    return np.asarray(constant - (degrees + size) / 2 * np.log1p(squares / spread))


def student_draws(count: int, size: int, degrees: Array | float, rng: np.random.Generator) -> Array:
    return np.asarray(rng.standard_normal((count, size)) * np.sqrt(degrees / rng.chisquare(degrees, count))[:, None])


@dataclass(frozen=True)
class Mixture:
    #: Each has a first axis of components.
    centres: Array
    roots: Array
    weights: Array

    @classmethod
    def at(cls, modes: Sequence[Mode]) -> Mixture:
        """A mode's Gaussian may be far out in its mass, so even the least gets some draws."""
        weights = 0.8 * shares(np.array([mode.log_mass for mode in modes])) + 0.2 / len(modes)
        return cls(np.array([mode.centre for mode in modes]), np.array([mode.root for mode in modes]), weights)

    @property
    def size(self) -> int:
        return int(self.centres.shape[1])

    @property
    def degrees(self) -> float:
        """In proportion to the size, which keeps the cost of the heavy tails the same for a Gaussian target."""
        return 4.0 + self.size

    @cached_property
    def _whiteners(self) -> Array:
        return np.linalg.inv(self.roots).swapaxes(1, 2)

    def draws(self, count: int, rng: np.random.Generator) -> Array:
        is_guard = rng.random(count) < _GUARD_SHARE
        points = student_draws(count, self.size, np.where(is_guard, _GUARD_DEGREES, self.degrees), rng)
        points[is_guard] *= _GUARD_WIDTH
        parts = np.split(points, np.cumsum(rng.multinomial(count, self.weights))[:-1])
        return np.vstack([c + part @ root.T for c, root, part in zip(self.centres, self.roots, parts, strict=True)])

    def _parts(self, points: Array) -> tuple[Array, Array]:
        """For each component and point: its weighted log density, and the squared distance."""
        whitened = ((points - centre) @ by for centre, by in zip(self.centres, self._whiteners, strict=True))
        squares = np.array([np.einsum("ij,ij->i", y, y) for y in whitened])
        guard = log_student(squares, self.size, _GUARD_DEGREES, _GUARD_WIDTH) + math.log(_GUARD_SHARE)
        core = log_student(squares, self.size, self.degrees) + math.log1p(-_GUARD_SHARE)
        logs = guard + np.log1p(np.exp(core - guard))  # the guard is never smaller by a factor that could overflow
        return logs + (np.log(self.weights) - np.linalg.slogdet(self.roots)[1])[:, None], squares

    def log_density(self, points: Array) -> Array:
        return log_sum_exp(self._parts(points)[0], axis=0)

    def refitted(self, points: Array, weights: Array, is_travelling: bool = False) -> Mixture:
        """One step of expectation-maximisation. A component that few points speak for keeps most of its form.

        While it `is_travelling` it stays wide along its way, or it would shrink before it has arrived.
        """
        logs, squares = self._parts(points)
        owned = np.exp(logs - log_sum_exp(logs, axis=0)) * weights
        centres, roots, size = self.centres.copy(), self.roots.copy(), self.size
        for index in np.flatnonzero(owned.max(axis=1) > 1e-100):
            own = owned[index] / owned[index].sum()
            pull, count = own * (self.degrees + size) / (self.degrees + squares[index]), effective_size(own)
            y = (points - centres[index]) @ self._whiteners[index]
            shift = pull @ y / pull.sum() * count / (count + 1)
            y -= shift
            scatter = (y.T * pull) @ y * (1 + 0.5 / (size + 2))
            trust, scale_trust = count / (count + 2 * size + 2), count / (count + 4)
            scales = np.diag(scale_trust * scatter.diagonal() + 1 - scale_trust)
            scatter = trust * scatter + (1 - trust) * scales + is_travelling * np.outer(shift, shift) / 2
            centres[index] += roots[index] @ shift
            roots[index] = roots[index] @ root_of(scatter)
        masses = owned.sum(axis=1) + (0.3 if is_travelling else 0.04) / len(centres)
        return Mixture(centres, roots, masses / masses.sum())

    def split(self, points: Array, weights: Array) -> Mixture:
        """Each of the heavier components in two, along the direction in which its points are most skewed."""
        logs, _ = self._parts(points)
        owned = np.exp(logs - log_sum_exp(logs, axis=0)) * weights
        parts = []
        for centre, root, weight, own, by in zip(
            self.centres, self.roots, self.weights, owned, self._whiteners, strict=True
        ):
            if weight < 0.5 / len(self.weights):
                parts.append((centre, root, weight))
                continue
            y = np.clip((points - centre) @ by, -5, 5)
            # The direction along which the scatter changes most: that of a funnel's neck, or across a banana.
            changes = np.array([((y.T * (own * column)) @ y).ravel() for column in y.T])
            axis = np.linalg.eigh(changes @ changes.T)[1][:, -1]
            narrowed = root @ (np.eye(self.size) - 0.3 * np.outer(axis, axis))
            parts += [(centre + side * root @ axis, narrowed, weight / 2) for side in (-0.7, 0.7)]
        return Mixture(*map(np.array, zip(*parts, strict=True)))
