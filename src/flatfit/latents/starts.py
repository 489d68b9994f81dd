"""A start from the data: a fit with the hidden draws at their centres, and then moments for their scales."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from flatfit.latents.joint import coordinates_read
from flatfit.latents.programs import Programs
from flatfit.objective import hints
from flatfit.objective.base import Array, Box, Hint
from flatfit.objective.staged import StagedObjective
from flatfit.solver.maximize import maximize
from flatfit.solver.newton import climb
from flatfit.solver.search import NoFiniteStart
from flatppl import program as P
from flatppl.measures.base import Term, map_terms
from flatppl.measures.conjugates import family_name
from flatppl.program import Node

#: No scale starts so small that the data outweigh the prior by less than this.
_LEAST_WEIGHT = 0.3
_LINKS = (P.exp, P.sigmoid, P.ndtr)
_LIGHT_TAILED = (
    *("Normal", "LogNormal", "Logistic", "Gamma", "Exponential", "Weibull", "Beta"),
    *("Poisson", "Bernoulli", "Binomial", "Geometric", "NegativeBinomial", "NegativeBinomial2"),
)


def _without_zero_products(node: Node) -> Node:
    is_product = node.op is P.mul or isinstance(node.op, P.Matmul)
    return P.broadcast(0.0, node.shape) if is_product and any(P.uniform_value(x) == 0 for x in node.args) else node


def _is_regression(terms: Sequence[Term], theta: Node) -> bool:
    """Whether each term is a light-tailed law whose parameters are multiples of links of linear predictors."""
    nodes = [node for term in terms for node in term.parameters]
    varying = P.dependents(nodes, [theta])
    linear, linked = {theta}, set[Node]()
    for node in varying[1:]:
        moving = [arg for arg in node.args if arg in linear or arg in linked]
        is_product = node.op in (P.mul, P.div) or isinstance(node.op, P.Matmul)
        is_scaled = is_product and len(moving) == 1 and not (node.op is P.div and node.args[1] in moving)
        if linear.issuperset(moving) and (node.op.linear or node.op in (P.add, P.sub, P.neg) or is_scaled):
            linear.add(node)
        elif (
            (node.op in _LINKS and linear.issuperset(moving))
            or node.op.moves
            or (is_product and sum(x.size > 1 and x in linear for x in moving) == 0)
        ):
            linked.add(node)
        else:
            return False
    scored = [term for term in terms if P.depends(term.log_density, [theta])]
    return all(family_name(term) in _LIGHT_TAILED for term in scored)


class _Pilot:
    """What the form of a model says about its starts."""

    def __init__(self, programs: Programs) -> None:
        self.joint, self.backend = (joint := programs.joint), programs.backend
        centres = {joint.u: P.broadcast(0.0, joint.u.shape)}
        terms = map_terms(lambda nodes: P.rewrite(P.substitute(nodes, centres), _without_zero_products), joint.observed)
        self.objective = StagedObjective(joint.theta, terms, joint.data, programs.backend)
        self.is_regression = _is_regression(terms, joint.theta)
        self.read = coordinates_read([term.log_density for term in terms], joint.theta)
        priors = [term for term in joint.written if term.latents and term.family is not None]
        #: The coordinates whose effect neither the pilot fit nor a named prior shows, such as a factor's loading.
        self.unseen = ~self.read & ~coordinates_read([term.log_density for term in priors], joint.theta)
        self.scales = programs.program(programs.hoisted([joint.scales]))

    @cached_property
    def hints(self) -> list[Hint]:
        """A chain's scale is not compared with any data, so it takes the size of the other scales."""
        found = hints.hints_of(self.joint.terms, self.joint.theta)
        of_chains = self.joint.chain_scales
        others = [hint for hint, is_read in zip(found, self.read, strict=True) if is_read and hint.sizes]
        return [others[-1] if is_chain and others else hint for hint, is_chain in zip(found, of_chains, strict=True)]


def _pilot_of(programs: Programs) -> _Pilot:
    if _Pilot not in programs.kept:
        programs.kept[_Pilot] = _Pilot(programs)
    pilot: _Pilot = programs.kept[_Pilot]
    return pilot


def hints_of(programs: Programs) -> list[Hint]:
    return _pilot_of(programs).hints


def unseen(programs: Programs) -> Array:
    return _pilot_of(programs).unseen


def _fitted(pilot: _Pilot, data: Sequence[Array], box: Box, start: Array, groups: list[Array]) -> tuple[Array, bool]:
    """The pilot's maximum, and whether it seems to be the only one."""
    objective = pilot.objective.with_data(data)
    if objective.has_one_maximum() or pilot.is_regression:
        x, is_bounded = start, np.isfinite(box.low)
        # Locations go first: a scale would otherwise grow to cover their distance, and then have to come back.
        for own in (box.holding(is_bounded), box) if len(set(is_bounded[box.free])) > 1 else (box,):
            end = climb(objective, x[None], own, tolerance=1.0, most_steps=30, is_near=True)
            x = np.where(end.moving[0] & end.converged[0], end.x[0], x)
        if end.converged[0] or objective.has_one_maximum():
            return x, True
    try:
        best = maximize(objective, box, start, ~box.free, groups, None)
    except NoFiniteStart:
        return start, False
    troubled = np.any(
        [np.zeros(start.size, bool), *(at for cause, at in best.causes.items() if cause != "twin")], axis=0
    )
    has_rival = best.others is not None and bool((best.others.value > best.value - 20 - 0.1 * abs(best.value)).any())
    return np.where(troubled, start, best.x), not has_rival


def _with_scales_matched(programs: Programs, data: Sequence[Array], x: Array, scales: Array, low: Array) -> Array:
    """Each of the coordinates `scales` is set so that the draws that it scales explain their scores.

    In units of its prior, a draw at zero has a curvature `1 + w` and a score of variance `w + r w^2`, where `r`
    is the ratio of the true prior variance to the present one. Doubling a coordinate shows which draws it scales.
    """
    points = np.tile(x, (scales.size + 1, 1))
    points[np.arange(1, len(points)), scales] += (x - low)[scales]
    lanes = [np.zeros((len(points), programs.u.size)), *(array[np.zeros(len(points), int)] for array in data)]
    _, score, matrix = programs.second_order(points, *lanes)
    (unit,) = _pilot_of(programs).scales(points, *lanes)
    weight, score = matrix[:, : programs.u.size] * np.square(unit) - 1, score[0] * unit[0]
    powers, x = np.log2(weight[1:] / weight[0]), x.copy()
    owned = (np.abs(powers) > 0.5) & np.isfinite(powers) & (weight[0] > 0)
    for index, power, own in zip(scales, powers, owned, strict=True):
        if own.any():
            w = weight[0, own]
            # Several draws can explain the same scores, so each gets only a share.
            ratio = (np.square(score[own]).sum() - w.sum()) / (w @ w) / np.sqrt(owned.any(axis=1).sum())
            x[index] = low[index] + (x[index] - low[index]) * max(ratio, _LEAST_WEIGHT / w.mean()) ** (
                1 / power[own].mean()
            )
    return x


def suggested(
    programs: Programs, data: Sequence[Array], box: Box, start: Array, given: Array, groups: list[Array]
) -> tuple[Array, Array]:
    """A start, and the coordinates of it that need no search.

    A search of the marginal is dear. It is left out if the pilot, which is cheap to search, has one maximum,
    and all other parameters belong to the priors of the draws.
    """
    if not (wanted := box.free & ~given).any():
        return start, given
    pilot, data = _pilot_of(programs), [array[:1] for array in data]
    is_scale = wanted & np.isfinite(box.low) & np.isinf(box.high)
    sizes = np.array([hint.sizes[0] if hint.sizes else np.nan for hint in pilot.hints])
    x, is_single = np.where(is_scale & np.isfinite(sizes), box.low + sizes, start), True
    with np.errstate(all="ignore"):
        if (wanted & pilot.read).any():
            x, is_single = _fitted(pilot, data, box.holding(~(wanted & pilot.read)), x, groups)
        if (scales := np.flatnonzero(is_scale & ~pilot.read)).size:
            x = _with_scales_matched(programs, programs.summarise(*data) if data else [], x, scales, box.low)
    x = np.where(box.contains(x) & np.isfinite(x), x, start)
    return x, given | (is_single and not (wanted & pilot.unseen).any())
