"""Restricted maximum likelihood: the fixed effects are integrated out too, under a flat prior.

They stay coordinates of the objective, which is the restricted likelihood of the others plus the
exponent of the fixed effects' conditional Gaussian. Its maximum and curvature then report both kinds.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from flatfit.latents.collapse import Collapsed, collapsed, part_of
from flatfit.latents.joint import Joint, coordinates_read
from flatfit.latents.marginal import Marginal
from flatfit.objective.base import Array, Box, Derivatives, Hint, Objective
from flatfit.problems import InputError
from flatfit.solver.newton import Status, climb
from flatppl import program as P
from flatppl.program import Node


def _fixed_effects(joint: Joint) -> Array:
    """A mask of the coordinates that enter the model by being added to what the hidden draws are added to.

    One that multiplies or divides something random, or meets it in a function of several arguments, is not among them.
    """
    outputs = [term.log_density for term in joint.written]
    random = set(P.dependents(outputs, [latent.variable for latent in joint.latents]))
    added: list[Node] = []
    others: list[Node] = []
    for node in random:
        if node.kind == P.Kind.REAL and node not in outputs:
            is_sum = node.op in (P.add, P.sub, P.where) or node.op.linear
            (added if is_sum else others).extend(
                arg for arg in node.args if arg not in random and arg.kind == P.Kind.REAL
            )
    return coordinates_read(added, joint.theta) & ~coordinates_read(others, joint.theta)


class Restricted(Objective):
    tolerance = Marginal.tolerance
    method = "laplace, reml"

    def __init__(self, whole: Marginal, box: Box) -> None:
        """The fixed effects are those that are free and unbounded in `box`."""
        programs, self.whole, self.size = whole.programs, whole, whole.size
        joint = programs.joint
        self.effects = np.flatnonzero(_fixed_effects(joint) & box.free & np.isinf(box.low) & np.isinf(box.high))
        if self.effects.size in (0, self.size):
            raise InputError(
                "`reml` needs fixed effects (free, unbounded parameters that are added to the hidden draws or their "
                "predictor) and other parameters to estimate"
            )
        if (key := (Restricted, self.effects.tobytes())) not in programs.kept:
            programs.kept[key] = collapsed(joint.theta, joint.written, self.effects, whole.box, programs.backend)
        self.parts: Collapsed = programs.kept[key]
        self.inner, self.others = self.parts.objective.fresh(), self.parts.kept
        self.work = 2 * self.inner.work
        draws = self.inner.programs.joint.draws
        self._rows = np.flatnonzero(np.isin(draws, list(self.parts.places)))

    def _conditional(self, x: Array) -> tuple[Array, Array, Array]:
        """For each row of the other parameters: the restricted likelihood, and the effects' mean and precision."""
        found = self.inner.expansion(x)
        units = np.zeros((self._rows.size, *found.mode.shape))
        units[np.arange(self._rows.size), :, self._rows] = 1.0
        with np.errstate(all="ignore"):
            covariance = found.factors.solve(units)[..., self._rows].transpose(1, 0, 2)
        is_valid = np.isfinite(found.value)[:, None, None]
        return (
            found.value,
            found.mode[:, self._rows],
            np.linalg.inv(np.where(is_valid, covariance, np.eye(self._rows.size))),
        )

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        found = np.empty(len(x))
        for rows in self.inner.chunks(len(x)):
            value, mean, precision = self._conditional(x[rows, self.others])
            offset = x[rows, self.effects] - mean
            found[rows] = value - np.vecdot(offset, (precision @ offset[..., None])[..., 0]) / 2
        return found

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        value, slope, bend = self.inner.derivatives(x[:, self.others])
        gradient, curvature = np.zeros(x.shape), np.zeros((*x.shape, self.size))
        for row, point in enumerate(x):
            own = self.inner.inside(point[self.others])
            steps = self.inner.steps(own, bend[row])
            _, mean, precision = self._conditional(own + np.eye(own.size + 1, own.size, -1) * steps)
            offset = point[self.effects] - mean[0]
            # The derivatives of the offset by all coordinates.
            moves = np.zeros((self.size, offset.size))
            moves[self.effects], moves[self.others] = np.eye(offset.size), (mean[0] - mean[1:]) / steps[:, None]
            value[row] -= offset @ precision[0] @ offset / 2
            gradient[row], curvature[row] = -moves @ precision[0] @ offset, moves @ precision[0] @ moves.T
            gradient[row, self.others] += slope[row] - (precision[1:] - precision[0]) @ offset @ offset / (2 * steps)
            curvature[row][np.ix_(self.others, self.others)] += bend[row]
        return Derivatives(value, gradient, curvature)

    def approach(self, box: Box, start: Array, given: Array, groups: list[Array]) -> tuple[Array, Array]:
        x, given = self.whole.approach(box, start, given, groups)
        end = climb(self.inner, x[None, self.others], part_of(box, self.others), tolerance=0.03, is_near=True)
        if end.status[0] != Status.NO_FINITE_START:
            x = x.copy()
            x[self.others], x[self.effects] = end.x[0], self._conditional(end.x)[1][0]
        return x, given

    def hints(self) -> list[Hint]:
        return self.whole.hints()

    def latents(self, x: Array, covariance: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.whole.latents(x, covariance)

    def fault(self, x: Array) -> str | None:
        return self.whole.fault(x)
