"""Hidden draws that have no exact marginal: made parameters of a joint density, or left to `flatfit.latents`."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

import numpy as np

from flatfit.arguments import Choices, Setup, placed
from flatfit.bayesian.free import FreeDensity
from flatfit.objective.base import Array, Objective
from flatfit.objective.density import ModelDensity, kept_with
from flatfit.problems import Problem
from flatppl import program as P
from flatppl.measures.base import Term, map_terms
from flatppl.target import Space, Target
from flatppl.values.data import Record, Tensor, Value, nodes_of
from flatppl.values.sets import ArraySet, RecordSet
lazy from flatfit.latents.accuracy import next_term, rules_for
lazy from flatfit.latents.marginal import Marginal

#: With more hidden numbers, an exact marginal is far cheaper than the joint density; past the second, any marginal is.
_ALWAYS_JOINED, _MOST_JOINED = 250, 2000
#: The draws at which the error of a marginal is estimated.
_CHECKED = 16


class JointTarget(Target):
    """A target whose position goes on with its hidden draws."""

    def __init__(self, target: Target) -> None:
        vars(self).update(vars(target))
        own = target.space
        terms = target.terms(own.position)
        assert isinstance(own.position, Record)
        fields = dict(own.position.fields)
        sets = {block.name: block.values for block in own.blocks}
        for latent in (latent for term in terms for latent in term.latents):
            name = latent.name
            while name in fields:
                name += "_"
            assert isinstance(latent.support, ArraySet)
            fields[name], sets[name] = Tensor(latent.variable, latent.support.levels), latent.support
        self.own_names, self._terms = tuple(own.position.fields), [replace(term, latents=()) for term in terms]
        self.space = Space(Record(fields), RecordSet(dict(sets)))

    def terms(self, position: Value) -> list[Term]:
        values = dict(zip(self.space.variables, nodes_of(position), strict=True))
        return map_terms(lambda nodes: P.substitute(nodes, values), self._terms)


def own_position(density: ModelDensity) -> Value:
    """The position without any hidden draws."""
    position, target = density.coordinates.position, density.target
    if not isinstance(target, JointTarget):
        return position
    assert isinstance(position, Record)
    return Record({name: position[name] for name in target.own_names})


def _is_approximate(objective: Objective) -> TypeGuard[Marginal]:
    return isinstance(objective, Marginal) and not objective.programs.is_gaussian


def _joint(setup: Setup) -> Setup | None:
    model, choices = setup.density, setup.choices
    assert isinstance(model, ModelDensity)
    latents = [latent for term in model.terms for latent in term.latents]
    is_plain = isinstance(model.coordinates.position, Record) and all(isinstance(x.support, ArraySet) for x in latents)
    most = _MOST_JOINED if _is_approximate(setup.objective) else _ALWAYS_JOINED
    if choices.integrate != "auto" or not is_plain or sum(x.variable.size for x in latents) > most:
        return None
    joint = kept_with(model, "joint", lambda: ModelDensity(JointTarget(model.target), model.shown, model.backend))
    nothing = np.full(len(joint.coordinates.labels) - choices.start.size, np.nan)
    columns = (
        np.concatenate([column, nothing]) for column in (choices.start, choices.fixed, choices.low, choices.high)
    )
    start, fixed, low, high = columns
    return replace(placed(joint, Choices(start, fixed, low, high)), module=setup.module, codings=setup.codings)


def free_density(setup: Setup, search: bool | None, may_join: bool = False) -> FreeDensity:
    """The joint density where it may be, since sampling that is exact. Otherwise the marginal, checked by a fit."""
    if not setup.density.has_latents:
        return FreeDensity(setup)
    if may_join and (joint := _joint(setup)) is not None:
        return FreeDensity(joint)
    setup, maximum = setup.solve(search)
    marginal, error = setup.objective, 0.0
    if _is_approximate(marginal):
        with np.errstate(all="ignore"):
            error = 2 * abs(float(next_term(marginal, marginal.inside(maximum.x)[None], probes=8)[0]))
    return FreeDensity(
        replace(setup, start=maximum.x, given=setup.box.free), np.nan_to_num(error, nan=np.inf), maximum.problems
    )


def marginal_problems(density: FreeDensity, points: Array, wanted: float) -> tuple[Problem, ...]:
    """Whether integrating hidden draws out has moved the posterior by more than two Monte Carlo errors.

    No mean moves by more standard deviations than the error of the log density varies over the posterior.
    """
    if not density.setup.density.has_latents or not _is_approximate(marginal := density.setup.objective):
        return ()
    x = marginal.inside(density.to_box(points[:: len(points) // _CHECKED]))
    with np.errstate(all="ignore"):
        if rules := rules_for(marginal):
            errors = marginal.by(rules[-1]()).values(x) - marginal.values(x)
        else:
            errors = np.concatenate([next_term(marginal, x[rows], 8) for rows in marginal.chunks(len(x), 8)])
            errors += np.nan if marginal.programs.has_kinks else 0.0  # the series knows nothing of kinks
        shift = errors.std(ddof=1)
    if shift <= 2 / np.sqrt(wanted):
        return ()
    amount = f"about {shift:.2g} standard deviations" if np.isfinite(shift) else "an unknown amount"
    message = (
        f"the hidden draws are integrated out approximately, which may move the posterior by {amount}, more than its "
        "Monte Carlo error. To sample them too, make them inputs of the kernel and put them in the prior"
        + (', or try `integrate="quadrature"`.' if rules and marginal.method != "quadrature" else ".")
    )
    return (Problem("poor_approximation", density.labels(), message),)
