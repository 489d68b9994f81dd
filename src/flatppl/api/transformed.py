"""A function of one position, in model and in free coordinates."""

from __future__ import annotations

from dataclasses import dataclass

from flatppl import program as P
from flatppl.api.compiled import CompiledFunction, Options
from flatppl.api.module import Module
from flatppl.api.query import Query
from flatppl.errors import Refusal
from flatppl.graph import nodes as graph
from flatppl.target import Space
from flatppl.values.data import Value, map_tensors, nodes_of, numbers, tensor, with_nodes


@dataclass(frozen=True)
class TransformedFunction:
    constrained: CompiledFunction
    unconstrained: CompiledFunction
    constrain: CompiledFunction
    unconstrain: CompiledFunction


def transform(name: str, space: Space, output: Value, options: Options, jacobian: bool) -> TransformedFunction:
    """`output` is in terms of the variables of `space.position`."""

    def like_position(nodes: list[P.Node]) -> Value:
        supply = iter(nodes)
        return map_tensors(lambda _: tensor(next(supply)), space.position)

    free = [P.variable(block.name, block.chart.shape) for block in space.blocks]
    position, log_volume = space.from_free(free)
    moved = with_nodes(
        output, P.substitute(nodes_of(output), dict(zip(space.variables, nodes_of(position), strict=True)))
    )
    if jacobian:
        moved = tensor(numbers(moved, "the output of a log density", 0, P.Kind.REAL) + log_volume)
    back = like_position([block.chart.free_of(block.variable) for block in space.blocks])
    pairs = [
        (space.position, output),
        (like_position(free), moved),
        (like_position(free), position),
        (space.position, back),
    ]
    return TransformedFunction(*(CompiledFunction({name: given}, result, options) for given, result in pairs))


def transform_query(module: Module, options: Options, jacobian: bool) -> tuple[TransformedFunction, Space]:
    query = Query(module, options)
    with query.span:
        if len(query.nodes) != 1 or not all(isinstance(node, graph.Parameter) for node in query.nodes.values()):
            raise Refusal("coordinates need a query whose only input is an `elementof`")
        ((name, position),) = query.inputs.items()
        space = Space(position, query.evaluator.value_set(query.nodes[name]), name)
        return transform(name, space, query.output, options, jacobian), space
