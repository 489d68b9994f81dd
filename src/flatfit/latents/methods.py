"""What `integrate` and `reml` mean for a fit."""

from __future__ import annotations

from flatfit.latents import accuracy
from flatfit.latents.marginal import Marginal
from flatfit.latents.restricted import Restricted
from flatfit.objective.base import Box, Objective
from flatfit.problems import InputError
from flatfit.solver.diagnosis import Maximum


def chosen(objective: Objective, box: Box, integrate: str, reml: bool) -> Objective:
    """`objective`, which uses Laplace's method if it has hidden draws, as the user asked for it."""
    if not isinstance(objective, Marginal):
        if reml:
            raise InputError("`reml` is for models with hidden draws, and this one has none to integrate out")
        return objective
    if reml and integrate == "quadrature":
        raise InputError('`reml` ties all hidden draws together, so it cannot be used with `integrate="quadrature"`')
    if reml:
        return Restricted(objective, box)
    return accuracy.by_quadrature(objective) if integrate == "quadrature" else objective


def confirmed(
    objective: Objective, box: Box, maximum: Maximum, integrate: str, labels: accuracy.Labels
) -> tuple[Objective, Maximum]:
    """The maximum once the error of the integral has been looked at, and the objective that it belongs to."""
    if isinstance(objective, Restricted) and integrate == "auto":
        return objective, accuracy.checked(objective.whole, box, maximum, labels, may_refine=False)[1]
    if not isinstance(objective, Marginal) or integrate == "laplace":
        return objective, maximum
    if integrate == "quadrature":
        return accuracy.refined(objective, box, maximum, labels)
    return accuracy.checked(objective, box, maximum, labels, may_refine=True)
