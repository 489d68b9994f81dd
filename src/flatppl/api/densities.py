"""What `Module.logdensity` lowers: a log density, the space of its position, and its data as variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.api.bindings import reached
from flatppl.api.compiled import Options
from flatppl.api.module import Module, evaluator_of, externals_of, graph_of, settings_of, target_of, unit_of
from flatppl.api.query import Query, input_nodes
from flatppl.errors import CompilationError, Unknown, quoted, suggestion
from flatppl.graph import nodes as graph
from flatppl.measures.base import summed
from flatppl.measures.likelihood import Likelihood
from flatppl.program import Kind, Node
from flatppl.settings import ParameterSettings
from flatppl.target import Block, Space
from flatppl.values.data import Fields, Record, Table, Value, nodes_of, numbers, stand_in, tensor, with_nodes
from flatppl.values.sets import Box, RecordSet, Set

Given = Mapping[graph.Node, Value]


@dataclass
class Density:
    #: What the position is called as an argument.
    argument: str
    space: Space
    #: The log density at `space.position`, with some externals given other values than the module's.
    lower: Callable[[Given], Node]
    #: Model values by block, where the settings give them.
    starts: dict[str, Any] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)


def boxes_of(space: Space) -> list[Box]:
    return [part for block in space.blocks for part in block.values.parts() if isinstance(part, Box)]


def is_finite(value: Value) -> bool:
    return all(np.isfinite(node.value).all() for node in nodes_of(value))


def _per_element(block: Block, values: Any, default: Any) -> Any:
    try:
        return np.broadcast_to(default if values is None else values, block.values.shape)
    except ValueError:
        raise ValueError(f"the settings of `{block.name}` do not have its shape, {block.values.shape}") from None


def _bounded(block: Block, entry: ParameterSettings) -> Set:
    box = block.values
    if not isinstance(box, Box) or box.kind != Kind.REAL or len(box.shape) > 1 or entry.lo is entry.hi is None:
        return box
    low, high = _per_element(block, entry.lo, -np.inf), _per_element(block, entry.hi, np.inf)
    return replace(box, low=P.maximum(box.low, low), high=P.minimum(box.high, high))


def _free_part(box: Box, free: Any) -> Box:
    low, high = (P.take(P.flatten(P.broadcast(end, box.shape)), np.flatnonzero(free)) for end in (box.low, box.high))
    return Box(low, high, np.broadcast_to(box.open_low, box.shape)[free], shape=low.shape, levels=(1,))


def _set_of(member: Value, blocks: Iterator[Block]) -> Set:
    if not isinstance(member, Fields):
        return next(blocks).values
    fields = {name: _set_of(part, blocks) for name, part in member.fields.items()}
    return RecordSet(fields, member.rows if isinstance(member, Table) else None)


def _with_settings(module: Module, name: str, whole: Space, bounds: bool, density: Density) -> Value:
    """Narrows the space of a likelihood to what its settings leave free. Gives the whole point in terms of that."""
    settings, blocks = settings_of(module), {block.name: block for block in whole.blocks}
    assert isinstance(whole.position, Record)
    declared = _set_of(whole.position, iter(whole.blocks))
    assert isinstance(declared, RecordSet)
    sets, position = dict(declared.fields), dict(whole.position.fields)
    held: dict[Node, Node] = {}
    for key in declared.fields:
        block, density.fixed[key] = blocks.get(key), False
        if block is None or key not in module.bindings or module.bindings[key].kind != "parameter":
            continue
        entry = (settings.parameters.get(key) if settings else None) or ParameterSettings(key)
        fixed = np.array(_per_element(block, entry.fixed, False))
        density.fixed[key] = fixed if fixed.shape else bool(fixed)
        sets[key] = values = _bounded(block, entry) if bounds else block.values
        if entry.init is not None:
            density.starts[key] = start = _per_element(block, entry.init, None)
        elif fixed.any():
            raise ValueError(f"`{key}` is fixed, but its settings have no `init`")
        if fixed.all():
            held[block.variable] = P.cast(start, block.variable.kind)
            del sets[key], position[key]
        elif fixed.any():
            if not isinstance(values, Box):
                raise ValueError(f"the entries of `{key}` are tied together, so they cannot be fixed one by one")
            sets[key] = _free_part(values, ~fixed)
            position[key], density.starts[key] = sets[key].template(key), start[~fixed]
            places = np.maximum(np.cumsum(~fixed) - 1, 0).reshape(fixed.shape)
            held[block.variable] = P.where(fixed, start, P.take(nodes_of(position[key])[0], places))
    if not sets:
        raise ValueError(f"every input of `{name}` is fixed")

    def reading_held(box: Box) -> Box:
        low, high = P.substitute([box.low, box.high], held)
        return replace(box, low=low, high=high)

    density.space = Space(Record(position), RecordSet(sets).map_boxes(reading_held))
    return with_nodes(whole.position, P.substitute(whole.variables, held))


def _of_binding(module: Module, name: str, options: Options, bounds: bool) -> Density:
    try:
        own = target_of(module, name, options.lowering)
    except ValueError:
        raise ValueError(f"`{name}` is {module.bindings[name].value_type}, not a measure or a likelihood") from None
    subject = own.subject
    if isinstance(subject, Likelihood) and not subject.inputs:
        raise ValueError(f"the likelihood `{name}` has no inputs")

    def lower(given: Given) -> Node:
        target = target_of(module, name, options.lowering, given) if given else own
        total: Node = target.lowered(lambda: summed(target.terms(point)))
        ends = [end for box in boxes_of(density.space) for end in (box.low, box.high)]
        target.require_closed([total, *ends], [*density.space.variables, *_variables(given)])
        return total

    density, point = Density("point", own.space, lower), own.space.position
    if isinstance(subject, Likelihood):
        point = own.lowered(lambda: _with_settings(module, name, own.space, bounds, density))
    return density


def _variables(given: Given) -> list[Node]:
    return [variable for value in given.values() for variable in P.variables(nodes_of(value))]


def _of_query(module: Module, options: Options) -> Density:
    if module._gradient:
        raise ValueError("a query with gradient=True is no log density; its `grad` gives the gradient")
    if not input_nodes(module):
        raise ValueError("this module has no `inputs`; name a measure or a likelihood")
    own = Query(module, options)
    name, space = own.space()

    def lower(given: Given) -> Node:
        query = Query(module, options, {**given, own.nodes[name]: space.position}) if given else own
        with query.span:
            return numbers(query.output, "the output of a log density", 0, Kind.REAL)

    return Density(name, space, lower)


def density_of(module: Module, name: str | None, options: Options, bounds: bool) -> tuple[Density, Node]:
    """With the log density for the module's own data."""
    if name is not None and name not in module.bindings:
        raise ValueError(f"no public binding named `{name}`{suggestion(str(name), module.bindings)}")
    try:
        density = _of_query(module, options) if name is None else _of_binding(module, name, options, bounds)
        return density, density.lower({})
    except Unknown as error:
        externals = externals_of(module)
        if unbound := [used for used in reached(module, [name or "outputs"]) if used in externals]:
            message = f"`{name or 'outputs'}` depends on the external {quoted(unbound)}; bind it with Module.set"
            raise ValueError(message) from None
        raise ValueError(error.message) from None


def _is_nonnegative(values: Set) -> bool:
    return isinstance(values, Box) and values.kind in (Kind.INT, Kind.REAL) and P.value_range(values.low)[0] >= 0


def with_data_as_variables(module: Module, density: Density, total: Node) -> tuple[Value, dict[str, list[Node]]]:
    """The log density with as many bound externals as possible left as variables, and those variables.

    The others set its structure, as a size does, or hold an infinity.
    """
    bindings, constants = graph_of(module).bindings, unit_of(module).constants
    variables = {
        name: nodes_of(stand_in(value, name))
        for name, value in constants.items()
        if nodes_of(value) and is_finite(value)
    }
    data = {node for nodes in variables.values() for node in nodes}

    def stand_for(name: str) -> Value:
        # The sign is all that rewrites ask of data, and only an expression can tell it to them.
        parts, nodes = evaluator_of(module).value_set(bindings[name]).parts(), variables[name]
        if len(parts) == len(nodes):
            nodes = [P.absolute(x) if _is_nonnegative(part) else x for x, part in zip(nodes, parts, strict=True)]
        return with_nodes(constants[name], nodes)

    def decided(node: Node) -> Node:
        """These data are finite, and a mask that tests them would keep sums over them from being summarised."""
        if node.op in (P.isinf, P.isfinite):
            tested = node.args[0]
            while tested.op is P.absolute or tested.op in P.CASTS:
                tested = tested.args[0]
            return P.broadcast(node.op is P.isfinite, node.shape) if tested in data else node
        return node

    def attempt(names: list[str]) -> Node | None:
        try:
            return P.rewrite([density.lower({bindings[name]: stand_for(name) for name in names})], decided)[0]
        except CompilationError:
            return None

    if variables and (general := attempt(list(variables))) is not None:
        return tensor(general), variables
    chosen: list[str] = []
    for name in variables if len(variables) > 1 else ():
        if (general := attempt([*chosen, name])) is not None:
            total, chosen = general, [*chosen, name]
    return tensor(total), {name: variables[name] for name in chosen}
