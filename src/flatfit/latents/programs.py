"""The programs that Laplace's method needs of a joint density. Each reads `theta`, `u` and summaries of the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from flatfit.latents.joint import Joint
from flatfit.objective.base import Array
from flatfit.objective.batched import Batched
from flatfit.objective.sparse.assembly import pattern_of, stored
from flatfit.objective.sparse.factorisation import Factorisation, Sparse
from flatfit.objective.staged import total_of
from flatppl import program as P
from flatppl.executors.numpy_executor import Backend, work_of
from flatppl.program import Node
from flatppl.program.gradient import gradient
from flatppl.program.hessian import Curvature, derivatives, with_elementwise_products
from flatppl.program.optimize import optimize

Run = Callable[..., list[Array]]
_POLYNOMIAL = (P.add, P.sub, P.neg, P.mul, P.div, P.square)
_KINKS = (P.absolute, P.maximum, P.minimum)


class Programs:
    """Each program is built when first needed. Its arguments have a leading axis of lanes, and end with the data."""

    def __init__(self, joint: Joint, backend: Backend) -> None:
        self.joint, self.theta, self.u, self.backend = joint, joint.theta, joint.u, backend or "numpy"
        (total,) = optimize([total_of(joint.terms)], [self.theta, self.u])
        read = [total, *(term.log_density for term in joint.terms), *joint.members, joint.scales]
        summaries = (
            list(dict.fromkeys(map(P.unbroadcast, P.frontier(read, [self.theta, self.u])))) if joint.data else []
        )
        self._stand_ins = {node: P.variable("summary", node.shape, node.kind) for node in summaries}
        self.summarise = Batched(joint.data, summaries, "numpy")
        self.total, *self.members = self.hoisted([total, *joint.members])
        self.weights = [P.variable("weights", member.shape) for member in self.members]
        #: What only one fit of a model would otherwise build again, by a key of the caller's.
        self.kept: dict[Any, Any] = {}

    def hoisted(self, nodes: Sequence[Node]) -> list[Node]:
        """Nodes of the joint density, made to read the summaries in the place of the data."""
        return P.substitute(nodes, self._stand_ins)

    def inputs(self, *more: Node) -> list[Node]:
        return [self.theta, self.u, *more, *self._stand_ins.values()]

    def program(self, outputs: Sequence[Node], *more: Node) -> Batched:
        return Batched(self.inputs(*more), outputs, self.backend)

    def gradients(self, scalar: Node, by: Sequence[Node], *more: Node) -> Run:
        try:
            return self.program(gradient(scalar, by), *more)
        except P.NotStaged:
            from flatfit.latents.traced import traced_gradients

            return traced_gradients(self.inputs(*more), scalar, by)

    @cached_property
    def value(self) -> Run:
        return self.program([self.total])

    @cached_property
    def in_model(self) -> Run:
        """Each draw in model coordinates."""
        return self.program(self.members)

    @cached_property
    def slopes(self) -> Run:
        """The gradients by `theta` and by `u`."""
        return self.gradients(self.total, [self.theta, self.u])

    @cached_property
    def is_polynomial(self) -> bool:
        """Whether the density is made from `u` by sums and products alone."""
        moving = P.dependents([self.total], [self.u])
        return all(not x.args or x.op.linear or x.op in _POLYNOMIAL or isinstance(x.op, P.Matmul) for x in moving)

    @cached_property
    def has_kinks(self) -> bool:
        return any(node.op in _KINKS for node in P.dependents([self.total], [self.u]))

    # What follows depends on who takes the second derivatives.

    structure: Sparse
    #: Whether the draws are exactly Gaussian given the data, so that Laplace's method is exact.
    is_gaussian = False
    #: The cost of one point, as `Objective.work` counts, apart from the overhead of calls.
    work: float
    #: `(theta, u)`: the log density, its gradient by `u`, and minus its Hessian `H` by `u`.
    second_order: Run
    #: `(theta, u, W)`: the gradient of the log density less `trace(W H) / 2`, by `theta` and, unless Gaussian, by `u`.
    with_trace: Run
    #: `(theta, u, v)`: the gradient by `theta` of the slope along `v`.
    mixed: Run

    def variances(self, x: Array, u: Array, factors: Factorisation, data: Sequence[Array]) -> list[Array]:
        """Of each draw in model coordinates, by the delta method, for one lane."""
        raise NotImplementedError


class StagedPrograms(Programs):
    def __init__(self, joint: Joint, backend: Backend) -> None:
        """Raises `NotStaged` if only JAX has the second derivatives by the draws."""
        super().__init__(joint, backend)
        self._slope, hessian = derivatives(self.total, self.u)
        members = with_elementwise_products(self.members, self.u)
        spread = Curvature(members, self.u)
        for member, weights in zip(members, self.weights, strict=True):
            spread.add(member, None, weights, member.shape)
        parts, self._spread_parts = hessian.entries(), spread.entries()
        self.pattern, slots = pattern_of(self.u.size, [*parts, *self._spread_parts])
        self._matrix, self._spread_slots = stored(self.pattern, parts, slots[: len(parts)], -1.0), slots[len(parts) :]
        self._inverse = P.variable("inverse", self._matrix.shape)
        self.structure = Sparse(self.pattern, joint.draws)
        self.is_gaussian = self.is_polynomial and not P.depends(self._matrix, [self.u])
        self.second_order = self.program([self.total, self._slope, self._matrix])
        steps = 1 if self.is_gaussian else 3
        self.work = (steps + 2) * work_of([self.total, self._slope, self._matrix], 0) + steps * self.structure.work

    def _trace(self, matrix: Node, times: float) -> Node:
        counts = np.where(np.arange(self.pattern.slots) < self.pattern.size, times, 2 * times)
        return P.total((counts * self._inverse) * matrix)

    @cached_property
    def with_trace(self) -> Run:  # type: ignore[override]
        by = [self.theta] if self.is_gaussian else [self.theta, self.u]
        return self.gradients(self.total + self._trace(self._matrix, -0.5), by, self._inverse)

    @cached_property
    def mixed(self) -> Run:  # type: ignore[override]
        v = P.variable("direction", self.u.shape)
        return self.gradients(P.total(v * self._slope), [self.theta], v)

    @cached_property
    def _variances(self) -> Run:
        trace = self._trace(stored(self.pattern, self._spread_parts, self._spread_slots, 1.0), 1.0)
        ones = {weights: P.broadcast(1.0, weights.shape) for weights in self.weights}
        return self.program(P.substitute(gradient(trace, self.weights), ones), self._inverse)

    def variances(self, x: Array, u: Array, factors: Factorisation, data: Sequence[Array]) -> list[Array]:
        return self._variances(x, u, factors.inverse, *data)
