"""Reification: surgery on the model graph that turns a part of it into a function or a law."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from flatppl.errors import CompilationError, Span, quoted
from flatppl.graph.nodes import Body, Draw, External, Function, Input, Law, Node, Parameter, Phase, ancestors


def body_of(output: Node, inputs: Sequence[Node], inside: Callable[[Node], bool]) -> Body:
    reached = ancestors([output], lambda node: node.args if inside(node) else ())
    nodes = tuple(node for node in reached if inside(node) and not isinstance(node, Input))
    return Body(tuple(inputs), nodes, tuple(node for node in reached if not inside(node)), output)


def function_body(output: Node, inputs: Sequence[Input]) -> Body:
    own = {node.scope for node in inputs}
    return body_of(output, inputs, lambda node: not own.isdisjoint(node.free))


def law_of(span: Span, x: Node, name: str) -> Law:
    body = body_of(x, (), lambda node: node.phase == Phase.STOCHASTIC)
    return Law(span, body.captures, body, name=name)


def _seen_through(node: Node) -> Sequence[Node]:
    """What a boundary can cut off: it reaches into a law, but not into the set of an input."""
    if isinstance(node, Law):
        return [node.body.output]
    return () if isinstance(node, Parameter | External) else node.args


def with_boundaries(output: Node, inputs: Mapping[Node, Input]) -> Node:
    """A copy of `output` in which all boundary nodes are replaced at once, and what lay behind them is cut off."""
    new: dict[Node, Node] = dict(inputs)
    oldest = min((node.serial for node in inputs), default=output.serial)
    for node in ancestors([output], lambda node: () if node in inputs or node.serial < oldest else _seen_through(node)):
        if node not in new and any(parent in new for parent in _seen_through(node)):
            if isinstance(node, Law):
                new[node] = law_of(node.span, new[node.body.output], node.name)
            else:
                new[node] = replace(node, args=tuple(new.get(arg, arg) for arg in node.args))
    return new.get(output, output)


def parameters_of(output: Node, own: Container[Node]) -> list[Node]:
    """The `elementof` leaves behind a node, which are its inputs if no boundary is listed.

    `own` has what stands for the parameters of this module, which a module that loads it may have replaced.
    """

    def is_leaf(node: Node) -> bool:
        return isinstance(node, Parameter) or node in own

    reached = ancestors([output], lambda node: () if is_leaf(node) or node.phase == Phase.FIXED else node.args)
    return list(filter(is_leaf, reached))


def function_of(span: Span, output: Node, inputs: Mapping[str, Input], name: str, ordered: bool = True) -> Function:
    body = function_body(output, list(inputs.values()))
    if any(capture.free for capture in body.captures):
        outer = {node.name for node in ancestors(body.captures) if isinstance(node, Input)}
        raise CompilationError(
            f"a function cannot read {quoted(sorted(outer))} of the function around it; pass it as an argument"
        )
    if draws := [node.name for node in body.nodes if isinstance(node, Draw)]:
        raise CompilationError(
            f"the result depends on the draw `{draws[0]}`; use `kernelof` for its law, or make it an input"
        )
    return Function(span, body.captures, body, tuple(inputs), ordered, name=name)
