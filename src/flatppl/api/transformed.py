"""A function of one position, in model and in free coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from flatppl import program as P
from flatppl.api.compiled import CompiledFunction, Options
from flatppl.api.module import Module
from flatppl.api.query import Query
from flatppl.target import Space
from flatppl.values.data import Value, map_tensors, nodes_of, numbers, tensor, with_nodes


@dataclass(frozen=True)
class TransformedFunction:
    constrained: CompiledFunction
    unconstrained: CompiledFunction
    constrain: CompiledFunction
    unconstrain: CompiledFunction


def transform(
    name: str, space: Space, output: Value, options: Options, jacobian: bool, data: Mapping[P.Node, P.Node]
) -> TransformedFunction:
    """`output` is in terms of the variables of `space.position`, and of those that `data` gives values."""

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
    return TransformedFunction(
        CompiledFunction({name: space.position}, output, options, data),
        CompiledFunction({name: like_position(free)}, moved, options, data),
        CompiledFunction({name: like_position(free)}, position, options),
        CompiledFunction({name: space.position}, back, options),
    )


def transform_query(module: Module, options: Options, jacobian: bool) -> TransformedFunction:
    query = Query(module, options)
    with query.span:
        return transform(*query.space(), query.output, options, jacobian, {})
