"""Complex arithmetic as pairs of real expressions, which the stages can differentiate."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flatppl.program import elementwise as ew
from flatppl.program.linear import Matmul, matmul
from flatppl.program.node import Kind, Node, NotStaged, constant, dependents
from flatppl.program.ranges import uniform_value
from flatppl.program.shaping import broadcast, cast

Pair = tuple[Node, Node]
_ZERO = constant(0.0)


def _times(a: Node, b: Node) -> Node:
    """A part that is known to be 0 stays so: a real number times a complex one takes two products, not four."""
    return _ZERO if uniform_value(a) == 0 or uniform_value(b) == 0 else a * b


def _product(z: Pair, w: Pair, times: Callable[[Node, Node], Node] = _times) -> Pair:
    return times(z[0], w[0]) - times(z[1], w[1]), times(z[0], w[1]) + times(z[1], w[0])


def _norm(z: Pair) -> Node:
    return ew.square(z[0]) + ew.square(z[1])


def _quotient(z: Pair, w: Pair) -> Pair:
    if uniform_value(w[1]) == 0:
        return z[0] / w[0], z[1] / w[0]
    inverse = 1 / _norm(w)
    real, imaginary = _product(z, (w[0], -w[1]))
    return real * inverse, imaginary * inverse


def _exp(z: Pair) -> Pair:
    return ew.exp(z[0]) * ew.cos(z[1]), ew.exp(z[0]) * ew.sin(z[1])


def _log(z: Pair) -> Pair:
    return ew.log(_norm(z)) / 2, ew.atan2(z[1], z[0])


def _sqrt(z: Pair) -> Pair:
    larger = ew.sqrt((ew.sqrt(_norm(z)) + ew.absolute(z[0])) / 2)
    smaller, sign = z[1] / (2 * larger), ew.where(z[1] < 0, -1.0, 1.0)
    return ew.where(z[0] >= 0, larger, sign * smaller), ew.where(z[0] >= 0, smaller, sign * larger)


_FORMULAS: dict[ew.Elementwise, Callable[..., Pair | Node]] = {
    ew.add: lambda z, w: (z[0] + w[0], z[1] + w[1]),
    ew.sub: lambda z, w: (z[0] - w[0], z[1] - w[1]),
    ew.neg: lambda z: (-z[0], -z[1]),
    ew.mul: _product,
    ew.div: _quotient,
    ew.square: lambda z: _product(z, z),
    ew.power: lambda z, w: _exp(_product(w, _log(z))),
    ew.exp: _exp,
    ew.log: _log,
    ew.sqrt: _sqrt,
    ew.conj: lambda z: (z[0], -z[1]),
    ew.real: lambda z: z[0],
    ew.imag: lambda z: z[1],
    ew.modulus: lambda z: ew.sqrt(_norm(z)),
    ew.CASTS[Kind.COMPLEX]: lambda z: z,
    ew.CASTS[Kind.REAL]: lambda z: z[0],
}


def in_real_parts(outputs: Sequence[Node], parameters: Node) -> list[Node]:
    """Real `outputs` with no derivative through a complex node. Raises `NotStaged` if there is no formula."""
    nodes = dependents(outputs, [parameters])
    if all(node.kind != Kind.COMPLEX for node in nodes):
        return list(outputs)
    new: dict[Node, Node] = {parameters: parameters}
    pairs: dict[Node, Pair] = {}

    def pair(x: Node) -> Pair:
        if x in pairs:
            return pairs[x]
        parts = (ew.real(x), ew.imag(x)) if x.kind == Kind.COMPLEX else (cast(new.get(x, x), Kind.REAL), _ZERO)
        return broadcast(parts[0], x.shape), broadcast(parts[1], x.shape)

    for node in nodes[1:]:
        op, result = node.op, None
        if op is ew.frozen and node.kind == Kind.COMPLEX:
            result = node
        elif node.kind != Kind.COMPLEX and not any(x in pairs for x in node.args):
            result = op.rebuild(node, [new.get(arg, arg) for arg in node.args])
        elif op is ew.where or op.linear:
            given = [pair(x) if x.kind == Kind.COMPLEX else (new.get(x, x),) * 2 for x in node.args]
            pairs[node] = op.rebuild(node, [x[0] for x in given]), op.rebuild(node, [x[1] for x in given])
        elif isinstance(op, Matmul):
            pairs[node] = _product(pair(node.args[0]), pair(node.args[1]), matmul)
        elif isinstance(op, ew.Elementwise) and op in _FORMULAS:
            found = _FORMULAS[op](*map(pair, node.args))
            if isinstance(found, Node):
                result = found
            else:
                pairs[node] = broadcast(found[0], node.shape), broadcast(found[1], node.shape)
        else:
            raise NotStaged(f"`{getattr(op, 'name', type(op).__name__)}` of complex numbers")
        if result is not None:
            new[node] = broadcast(result, node.shape)
    return [new.get(node, node) for node in outputs]
