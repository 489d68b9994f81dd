"""Proofs, from the form of a log density, that it has only one maximum. A search for others is then needless."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from flatppl import program as P
from flatppl.measures import continuous
from flatppl.measures.base import Term
from flatppl.program import Kind, Node


class Bend(enum.Flag):
    UNKNOWN = 0
    CONVEX = 1
    CONCAVE = 2
    AFFINE = 3

    def times(self, factor: Node) -> Bend:
        low, high = P.value_range(factor)
        if low >= 0 or self in (Bend.AFFINE, Bend.UNKNOWN):
            return self
        return ~self if high <= 0 else Bend.UNKNOWN


_MINUS = P.constant(-1.0)
#: How each function bends, and whether it rises.
_FUNCTIONS = {
    P.exp: (Bend.CONVEX, True),
    P.square: (Bend.CONVEX, False),
    P.absolute: (Bend.CONVEX, False),
    P.log: (Bend.CONCAVE, True),
    P.log1p: (Bend.CONCAVE, True),
    P.sqrt: (Bend.CONCAVE, True),
    P.log_sigmoid: (Bend.CONCAVE, True),
    P.log_ndtr: (Bend.CONCAVE, True),
}
#: Families that are log-concave in the logarithm of their variate.
_SCALE_PRIORS = (continuous.Gamma, continuous.InverseGamma, continuous.LogNormal, continuous.Exponential)


class _Bends:
    """The rules of disciplined convex programming, over the primitives."""

    def __init__(self, outputs: Sequence[Node], theta: Node) -> None:
        self.varying = {theta: Bend.AFFINE}
        for node in P.dependents(outputs, [theta]):
            if node is not theta:
                self.varying[node] = self._of(node)

    def __call__(self, node: Node) -> Bend:
        return self.varying.get(node, Bend.AFFINE)

    def _of(self, node: Node) -> Bend:
        op, args, fixed = node.op, node.args, [arg not in self.varying for arg in node.args]
        if node.kind != Kind.REAL:
            return Bend.UNKNOWN
        if op.linear or op is P.add:
            return self._all(args)
        if op is P.sub:
            return self(args[0]) & self(args[1]).times(_MINUS)
        if op is P.neg:
            return self(args[0]).times(_MINUS)
        if (op in (P.mul, P.times_log) or isinstance(op, P.Matmul)) and any(fixed):
            inner, factor = args[fixed[0]], args[fixed[1]]
            return self(inner) if self(inner) == Bend.AFFINE else self(inner).times(factor)
        if op is P.div and fixed[1]:
            return self(args[0]).times(args[1])
        if op is P.where:
            return self._all(args[1:]) if fixed[0] or self._is_wall(node) else Bend.UNKNOWN
        if op in (P.xlogy, P.xlog1py) and fixed[0]:
            return Bend.CONCAVE.times(args[0]) if self(args[1]) == Bend.AFFINE else Bend.UNKNOWN
        if op is P.deviance and fixed[0]:
            return Bend.CONVEX if self(args[1]) == Bend.AFFINE else Bend.UNKNOWN
        if isinstance(op, P.Elementwise) and op in _FUNCTIONS:
            bend, rises = _FUNCTIONS[op]
            return bend if self(args[0]) == Bend.AFFINE or (rises and bend in self(args[0])) else Bend.UNKNOWN
        return Bend.UNKNOWN

    def _all(self, nodes: Sequence[Node]) -> Bend:
        result = Bend.AFFINE
        for node in nodes:
            result &= self(node)
        return result

    def _is_wall(self, node: Node) -> bool:
        """Whether a `where` only marks a convex region outside which there is no density."""
        outside = node.args[2].value
        if outside is None or outside.shape or -P.INF < outside <= P.INF:
            return False
        tests = P.ancestors(node.args[:1], lambda test: test.kind != Kind.BOOL)
        return all(
            test.op is not P.logical_or and (test.kind == Kind.BOOL or self(test) == Bend.AFFINE) for test in tests
        )


def _as_power(node: Node) -> tuple[Node, float]:
    """`node` as a constant times a power of some base: the base and the exponent."""
    exponent = 1.0
    while True:
        op, known = node.op, [arg.value is not None for arg in node.args]
        if op in (P.sqrt, P.square):
            exponent, node = exponent * (0.5 if op is P.sqrt else 2), node.args[0]
        elif op in (P.mul, P.div) and any(known):
            exponent, node = -exponent if op is P.div and known[0] else exponent, node.args[known[0]]
        elif isinstance(op, P.Broadcast):
            node = node.args[0]
        else:
            return node, exponent


def has_one_maximum(terms: Sequence[Term], theta: Node) -> bool:
    """True for a concave log density, and for a linear Gaussian or Laplace model with one common scale.

    In the second the best locations do not depend on the scale, and what is left is concave in its logarithm.
    """
    bends = _Bends([node for term in terms for node in term.nodes], theta)
    if all(Bend.CONCAVE in bends(term.log_density) for term in terms):
        return True
    varying = [term for term in terms if term.log_density in bends.varying]
    located = [term for term in varying if term.family in (continuous.Normal, continuous.LogNormal)]
    located = located or [term for term in varying if term.family is continuous.Laplace]
    scales = {_as_power(term.parameters[1]) for term in located if term.parameters[1] in bends.varying}
    if len(scales) != 1 or (scale := next(iter(scales))[0]).shape or P.gathered(scale) is None:
        return False

    def is_scaled_residual(term: Term) -> bool:
        assert term.point is not None
        places = [term.point, term.parameters[0]]
        is_linear = all(bends(place) == Bend.AFFINE and not P.depends(place, [scale]) for place in places)
        is_direct = term.family is not continuous.LogNormal or term.point not in bends.varying
        return is_linear and is_direct and term.parameters[1] in bends.varying

    def is_scale_prior(term: Term) -> bool:
        return term.family in _SCALE_PRIORS and term.point is scale and bends.varying.keys().isdisjoint(term.parameters)

    return all(is_scale_prior(term) or (term in located and is_scaled_residual(term)) for term in varying)
