"""The objective of a FlatPPL model: its terms, differentiated stage by stage."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np

from flatfit.objective import analysis, faults, hints, variants
from flatfit.objective.base import Array, Derivatives, Hint, Objective, Smoothing
from flatfit.objective.batched import Batched
from flatfit.objective.powers import with_finite_slopes
from flatfit.objective.structure import DENSE, Structure
from flatppl import program as P
from flatppl.executors.numpy_executor import Backend
from flatppl.measures.base import Term, map_terms
from flatppl.program import Kind, Node
from flatppl.program.expansions import as_stages, at_the_centre, gaussian_change
from flatppl.program.gradient import Adjoints
from flatppl.program.hessian import Curvature, derivatives, with_elementwise_products
from flatppl.program.optimize import optimize
lazy from flatfit.objective.sparse.assembly import pattern_of, stored
lazy from flatfit.objective.sparse.factorisation import Sparse
lazy from flatfit.objective.traced import ProgramDerivatives

Run = Callable[..., list[Array]]
_MOST_ALWAYS_DENSE, _LARGEST_SPARSE_SHARE = 400, 0.03


def total_of(terms: Sequence[Term]) -> Node:
    return reduce(P.add, [P.cast(P.total(term.log_density), Kind.REAL) for term in terms], P.constant(0.0))


def _with_gaussian_series(term: Term, theta: Node) -> Term:
    """A multivariate Gaussian whose cells share one covariance, in the form that is cheapest to differentiate twice."""
    if term.family is None or term.family.__name__ != "MvNormal" or term.point is None:
        return term
    mean, covariance = term.parameters[0], P.compact(term.parameters[1])
    if covariance.size != mean.shape[-1] ** 2 or not P.depends(covariance, [theta]):
        return term
    change = gaussian_change(term.point - mean, P.reshape(covariance, covariance.shape[-2:]))
    return Term(P.frozen(P.total(term.log_density)) + change)


class Programs:
    """The programs of one density, each built when first needed. They read `theta`, then the variables `data`."""

    def __init__(
        self, theta: Node, terms: Sequence[Term], data: Sequence[Node], backend: Backend, most_dense: int | None = None
    ) -> None:
        """With more than `most_dense` coordinates the curvature may be sparse. By default, never with `data`."""
        self.theta, self.terms, self.data, self.backend = theta, with_finite_slopes(terms), list(data), backend
        is_large = theta.size > (_MOST_ALWAYS_DENSE if most_dense is None else most_dense)
        self.may_be_sparse = is_large and (most_dense is not None or not self.data)

    @cached_property
    def total(self) -> Node:
        return optimize([total_of(self.terms)], [self.theta])[0]

    @cached_property
    def values(self) -> Hoisted:
        return Hoisted(self, [self.total])

    @cached_property
    def derivatives(self) -> Hoisted:
        try:
            gradient, hessian = derivatives(self.staged_total, self.theta)
            structure, curvature = self._stored(hessian)
            outputs = [self.staged_total, gradient, curvature]
            is_series = self.staged_total is not self.total
            return Hoisted(self, at_the_centre(outputs) if is_series else outputs, structure=structure)
        except P.NotStaged as reason:
            return Hoisted(self, [self.total], str(reason))

    def _stored(self, hessian: Curvature) -> tuple[Structure, Node]:
        if self.may_be_sparse:
            parts, size = hessian.entries(), self.theta.size
            pattern, slots = pattern_of(size, parts)
            if pattern.slots < _LARGEST_SPARSE_SHARE * size**2:
                return Sparse(pattern, np.zeros(size, int)), stored(pattern, parts, slots, -1.0)
        return DENSE, -hessian.dense()

    @property
    def structure(self) -> Structure:
        return self.derivatives.structure if self.may_be_sparse else DENSE

    @cached_property
    def staged_total(self) -> Node:
        terms = [_with_gaussian_series(term, self.theta) for term in self.terms]
        total = self.total if terms == self.terms else optimize([total_of(terms)], [self.theta])[0]
        return as_stages(total, self.theta)

    @cached_property
    def slopes(self) -> Hoisted:
        return Hoisted(self, self.derivatives.outputs[:2])

    @cached_property
    def information(self) -> Hoisted | None:
        """Fisher's, for the terms that score data under a family that has it; for the others, minus the Hessian."""
        varying = set(P.dependents([node for term in self.terms for node in term.nodes], [self.theta]))
        known = [t for t in self.terms if t.family and t.family.information and t.point not in varying]
        known = [term for term in known if not varying.isdisjoint(term.parameters)]
        if not known or self.derivatives.left_to_jax or self.structure is not DENSE:
            return None
        rest = optimize([total_of([term for term in self.terms if term not in known])], [self.theta])
        nodes = [as_stages(node, self.theta) for node in (*rest, *(node for term in known for node in term.parameters))]
        nodes = with_elementwise_products(nodes, self.theta)
        curvature, supply = Curvature(nodes, self.theta), iter(nodes[1:])
        curvature.add_hessian(Adjoints(nodes[0], [self.theta]), -1.0)
        for term in known:
            assert term.family is not None and term.family.information is not None
            given = [P.unbroadcast(next(supply)) for _ in term.parameters]
            for (i, j), weight in term.family.information(*given).items():
                curvature.add(given[i], None if i == j else given[j], weight, term.log_density.shape)
        return Hoisted(self, at_the_centre([curvature.dense()]))

    @cached_property
    def has_one_maximum(self) -> bool:
        return analysis.has_one_maximum(
            map_terms(lambda nodes: P.rewrite(nodes, P.without_proven_checks), self.terms), self.theta
        )

    @cached_property
    def has_kinks(self) -> bool:
        return variants.has_kinks(self.total, self.theta)

    @cached_property
    def thinned(self) -> Objective | None:
        worth = not self.data and self.derivatives.work > 4e6 and self.structure is DENSE
        total = variants.thinned(total_of(self.terms), self.theta) if worth else None
        return None if total is None else StagedObjective(self.theta, [Term(total)], backend=self.backend)

    @cached_property
    def hints(self) -> list[Hint]:
        return hints.hints_of(self.terms, self.theta)


class Hoisted:
    """A program in two parts: `prepare` runs once for each data set, and `run` for each point."""

    def __init__(
        self, programs: Programs, outputs: Sequence[Node], left_to_jax: str | None = None, structure: Structure = DENSE
    ) -> None:
        #: Why JAX differentiates the one output, if it does.
        self.left_to_jax = left_to_jax
        self.outputs, self.structure = outputs, structure
        summaries = P.frontier(outputs, [programs.theta]) if programs.data else []
        summaries = list(dict.fromkeys(map(P.unbroadcast, summaries)))
        stand_ins = {node: P.variable("summary", node.shape, node.kind) for node in summaries}
        inputs, outputs = [programs.theta, *stand_ins.values()], P.substitute(outputs, stand_ins)
        self.prepare = Batched(programs.data, summaries, "numpy") if summaries else None
        self.batched = Batched(inputs, outputs, programs.backend)
        self.run: Run = self.batched
        self.work = self.batched.work
        if left_to_jax is not None:
            self.run = ProgramDerivatives(inputs, outputs[0])
            self.work = 1e5 + (self.batched.arithmetic + self.work / 100) * programs.theta.size


class StagedObjective(Objective):
    def __init__(
        self,
        theta: Node,
        terms: Sequence[Term],
        data: Sequence[Node] = (),
        backend: Backend = None,
        most_dense: int | None = None,
    ) -> None:
        """If `terms` read variables besides `theta`, those are `data`, and `with_data` gives them values."""
        self.programs, self.size = Programs(theta, terms, data, backend, most_dense), theta.size
        self._data: Sequence[Array] = ()
        self._summaries: dict[Hoisted, list[Array]] = {}

    def with_data(self, arrays: Sequence[Array]) -> StagedObjective:
        """The same programs for other data sets. Each array has a leading axis of lanes."""
        other = copy.copy(self)
        other._data, other._summaries = arrays, {}
        return other

    def _run(self, program: Hoisted, x: Array, lanes: Array | None) -> list[Array]:
        if program.prepare is None:
            return program.run(x)
        if program not in self._summaries:
            self._summaries[program] = program.prepare(*self._data)
        if len(x) == len(self._data[0]) == 1:
            return program.run(x, *self._summaries[program])
        lanes = np.zeros(len(x), int) if lanes is None or len(self._data[0]) == 1 else lanes
        is_all = len(lanes) == len(self._data[0]) and np.array_equal(lanes, np.arange(len(lanes)))
        return program.run(x, *(summary if is_all else summary[lanes] for summary in self._summaries[program]))

    @property
    def work(self) -> float:  # type: ignore[override]
        return self.programs.derivatives.work

    @property
    def structure(self) -> Structure:  # type: ignore[override]
        return self.programs.structure

    def values(self, x: Array, lanes: Array | None = None) -> Array:
        return self._run(self.programs.values, x, lanes)[0]

    def derivatives(self, x: Array, lanes: Array | None = None) -> Derivatives:
        return Derivatives(*self._run(self.programs.derivatives, x, lanes))

    @property
    def has_slopes(self) -> bool:  # type: ignore[override]
        return self.programs.derivatives.left_to_jax is None

    def slopes(self, x: Array, lanes: Array | None = None) -> tuple[Array, Array]:
        if not self.has_slopes:
            return super().slopes(x, lanes)
        value, gradient = self._run(self.programs.slopes, x, lanes)
        return value, gradient

    def information(self, x: Array, lanes: Array | None = None) -> Array | None:
        program = self.programs.information
        return None if program is None else self._run(program, x, lanes)[0]

    def has_one_maximum(self) -> bool:
        return self.programs.has_one_maximum

    def has_kinks(self) -> bool:
        return self.programs.has_kinks

    def thinned(self) -> Objective | None:
        return self.programs.thinned

    def hints(self) -> list[Hint]:
        return self.programs.hints

    def _bound(self, nodes: Sequence[Node]) -> list[Node]:
        """`nodes` for the first data set."""
        return P.substitute(
            nodes, {node: P.constant(array[0]) for node, array in zip(self.programs.data, self._data, strict=True)}
        )

    def smoothed(self, x: Array, rounds: bool) -> Smoothing | None:
        softness, theta = P.variable("softness"), self.programs.theta
        total = variants.smoothed(self._bound([total_of(self.programs.terms)])[0], theta, x, softness, rounds)
        return (
            None
            if total is None
            else _Smoothing(StagedObjective(theta, [Term(total)], [softness], self.programs.backend))
        )

    def in_basis(self, origin: Array, basis: Array) -> Objective:
        u = P.variable("u", basis.shape[1:])
        moved = {self.programs.theta: origin + P.matmul(P.constant(basis), u)}
        return StagedObjective(u, [Term(P.substitute(self._bound([total_of(self.programs.terms)]), moved)[0])])

    def fault(self, x: Array) -> str | None:
        return faults.explain(map_terms(self._bound, self.programs.terms), self.programs.theta, x)


class _Smoothing(Smoothing):
    def __init__(self, objective: StagedObjective) -> None:
        self.objective, objective.programs.has_kinks = objective, False

    def __call__(self, softness: float) -> Objective:
        return self.objective.with_data([np.array([softness])])
