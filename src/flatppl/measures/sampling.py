"""Draws from measures. Every measure is drawn from as if it were normalised."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import singledispatch

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError, Refusal, Unknown
from flatppl.measures import scalar_sampling, variates
from flatppl.measures.base import Lowering, Mass, Measure, log_mass_in
from flatppl.measures.binned import BinnedPoissonProcess
from flatppl.measures.chains import MarkovChain
from flatppl.measures.conditioning import Pinned
from flatppl.measures.continuous import Normal
from flatppl.measures.family import Distribution
from flatppl.measures.fundamental import Dirac, Flat
from flatppl.measures.law import Draw, Law
from flatppl.measures.maps import Pushforward, Relabelled
from flatppl.measures.products import Joint, PoissonProcess, Product, joined
from flatppl.measures.sums import Choice, KernelSuperposition, Superposition
from flatppl.measures.weights import LogScaled, Normalized, Scaled, Tilted, Truncated
from flatppl.program import Kind, Node
from flatppl.program.random import Key
from flatppl.values.cells import Cells
from flatppl.values.data import (
    Record,
    Tensor,
    Value,
    element,
    expect,
    nodes_of,
    relabelled,
    same_fields,
    stacked,
    stand_in,
    tensor,
    tensors,
    with_nodes,
)
from flatppl.values.sets import ArraySet, Box, Constrained, Joined, RecordSet, Set, intersection, type_of


@dataclass(frozen=True)
class Sampling:
    """What may be drawn beyond the rules of `rand`."""

    #: A scalar measure that is weighted by a function, by inversion on a grid; and independent parts in a box.
    densities: bool = False
    #: `ContinuedPoisson`, as `Poisson`.
    continued: bool = False
    #: A `PoissonProcess`, as `PaddedEvents`.
    padded: bool = False
    #: The length that events are padded to. By default, one that the count passes less than once in 10^12.
    capacity: int | None = None


_RANDOM_LENGTH = "the number of events is random, so nothing can be computed from them in advance"
_NOT_SCALAR = "there is no rule for draws from this multivariate truncation; use an inference method"
STRICT = Sampling()
TOYS = Sampling(densities=True, continued=True, padded=True)


class PaddedEvents(Record):
    """The first `count` of `events` are the draw, and the rest are valid filler. `count` may pass the capacity."""


class Flags(Tensor):
    """Draws that a model may use as booleans, and that leave it as the integers 0 and 1."""


def as_returned(value: Value) -> list[Node]:
    """The nodes of a result as a caller gets them."""

    def as_integers(flags: Node) -> Node:
        # The integers that they were made from still show a failed check.
        return P.cast(flags.args[0] if flags.op is P.CASTS[Kind.BOOL] else flags, Kind.INT)

    return [as_integers(leaf.node) if isinstance(leaf, Flags) else leaf.node for leaf in tensors(value)]


def sample(measure: Measure, key: Key, rules: Sampling = STRICT) -> Value:
    """One draw. An invalid parameter gives NaN, or an integer that is marked by `P.checked`."""
    if measure.mass in (Mass.NULL, Mass.LOCALLY_FINITE):
        raise Refusal(f"{measure.name} has {'infinite' if measure.mass else 'zero'} mass, so it cannot be drawn from")
    return _draw(measure, key, rules)


@singledispatch
def _draw(measure: Measure, key: Key, rules: Sampling) -> Value:
    return _by_density(measure, measure.support(), key, rules)


@singledispatch
def _draw_within(measure: Measure, region: Set, key: Key, rules: Sampling) -> Value:
    """A draw from the part of a measure that lies in `region`."""
    box = intersection(measure.support(), region)
    if isinstance(box, Box) and _is_interval(box) and measure.reference() == ("lebesgue",):
        with suppress(Refusal), Lowering().applied():
            return _member(scalar_sampling.by_tails(measure, box, key.uniform()), box)
    return _by_density(measure, box, key, rules)


def _is_interval(values: Set) -> bool:
    return isinstance(values, Box) and not values.shape and values.kind != Kind.COMPLEX


def _member(x: Node, values: ArraySet) -> Tensor:
    """A draw with the type of its set. NaN stays a failed check."""
    if values.kind < Kind.REAL and x.kind == Kind.REAL:
        fits = P.absolute(x) < 2.0**63
        x = P.valid_if(fits, P.cast(P.where(fits, x, 0.0), Kind.INT))
    return Flags(P.cast(x, Kind.BOOL), values.levels) if values.kind == Kind.BOOL else Tensor(x, values.levels)


def _by_density(measure: Measure, values: Set, key: Key, rules: Sampling) -> Value:
    if not _is_interval(values):
        raise Refusal(f"{measure.name} has no rule for independent draws; use an inference method")
    if not rules.densities:
        raise Refusal(f"`rand` cannot draw from {measure.name}; `Module.sample` can")
    box = expect(values, Box, "the support")
    return _member(scalar_sampling.by_density(measure, box, key.uniform()), box)


def _valid_if(ok: Node, x: Value) -> Value:
    return with_nodes(x, [P.valid_if(ok, node) for node in nodes_of(x)])


@_draw.register
def _(measure: Distribution, key: Key, rules: Sampling) -> Value:
    family, support = measure.family, measure.support()
    if family.mass != Mass.NORMALIZED and not (rules.continued and family.sample is not None):
        raise Refusal(f"{measure.name} is not a probability measure, so it cannot be drawn from")
    if family.sample is not None:
        x = family.sample(key, *measure.parameters)
    elif family.quantile is not None:
        x = family.quantile(key.uniform(), *measure.parameters)
    elif family.tail_point is not None:
        x = family.tail_point(P.log(key.uniform()), P.constant(True), *measure.parameters)
    else:
        return _draw_within(measure, support, key, rules)
    return _member(measure.guarded(x), support)


@_draw_within.register
def _(measure: Distribution, region: Set, key: Key, rules: Sampling) -> Value:
    if not _is_interval(measure.support()) or not _is_interval(region):
        raise Refusal(_NOT_SCALAR)
    box = expect(intersection(measure.support(), region), Box, "the region")
    return _member(
        scalar_sampling.inversion_for(measure, box, rules.densities)(measure, measure.closed(box), key.uniform()), box
    )


def _uniform_in(region: Set, key: Key) -> Value:
    if isinstance(region, RecordSet):
        return region.container({name: _uniform_in(part, key.branch(name)) for name, part in region.fields.items()})
    if isinstance(region, Joined):
        parts = [nodes_of(_uniform_in(piece, key.branch(index)))[0] for index, piece in enumerate(region.pieces)]
        return Tensor(
            P.concatenate([x if x.ndim == len(region.shape) else P.expand(x) for x in parts], -1), region.levels
        )
    if isinstance(region, Constrained) and region.constraint == "stdsimplex":
        weights = key.over(region.shape).exponential()
        return Tensor(weights / P.expand(P.total(weights, -1)), region.levels)
    if not isinstance(region, Box) or region.kind == Kind.COMPLEX:
        raise Refusal("there is no rule for uniform draws from this set")
    u, (first, last) = key.over(region.shape).uniform(), region.whole_ends()
    x = P.where(
        region.is_discrete, first + P.floor(u * (last - first + 1)), region.low + u * (region.high - region.low)
    )
    return _member(x, region)


@_draw.register
def _(measure: Flat, key: Key, rules: Sampling) -> Value:
    return _uniform_in(measure.region, key)


@_draw_within.register
def _(measure: Flat, region: Set, key: Key, rules: Sampling) -> Value:
    if not all(isinstance(part, Box) for part in (*measure.region.parts(), *region.parts())):
        raise Refusal("only a box can be drawn from uniformly after truncation")
    return _uniform_in(intersection(measure.region, region), key)


@_draw.register
def _(measure: Dirac, key: Key, rules: Sampling) -> Value:
    return measure.value


@_draw_within.register
def _(measure: Dirac, region: Set, key: Key, rules: Sampling) -> Value:
    return _valid_if(region.contains(measure.value), measure.value)


def _part(measure: Measure, region: Set | None, key: Key, rules: Sampling) -> Value:
    return _draw(measure, key, rules) if region is None else _draw_within(measure, region, key, rules)


def _log_mass(measure: Measure, region: Set | None) -> Node:
    return measure.log_mass() if region is None else log_mass_in(measure, region)


def _of_base(measure: Scaled | LogScaled | Normalized | Pinned, region: Set | None, key: Key, rules: Sampling) -> Value:
    x = _part(measure.base, region, key, rules)
    return _valid_if(P.at_least(measure.weight, 0), x) if isinstance(measure, Scaled) else x


def _of_truncated(measure: Truncated, region: Set | None, key: Key, rules: Sampling) -> Value:
    return _draw_within(
        measure.base, measure.region if region is None else intersection(measure.region, region), key, rules
    )


def _select(condition: Node, a: Value, b: Value) -> Value:
    """`a` where the condition holds, else `b`."""
    if isinstance(a, PaddedEvents):
        raise Unknown("the length of a draw from one of several point processes is random")
    pairs = zip(nodes_of(a), nodes_of(type_of(a).conform(b, "the variate of each component")), strict=True)
    same_kinds = [x.kind for x in nodes_of(a)] == [x.kind for x in nodes_of(b)]
    plain = a if same_kinds else type_of(a).template("")
    return with_nodes(plain, [P.where(condition, x, y) for x, y in pairs])


def _relative(log_masses: Node) -> Node:
    return P.exp(log_masses - P.largest(log_masses))


def _of_superposition(measure: Superposition, region: Set | None, key: Key, rules: Sampling) -> Value:
    components = [component for component in measure.components if component.mass != Mass.NULL]
    sums = P.cumsum(_relative(P.stack([_log_mass(component, region) for component in components])))
    total = P.take(sums, sums.size - 1)
    level = key.uniform()
    # Only one component is used, so all can share one key and its work.
    draws = [_part(component, region, key.branch("component"), rules) for component in components]
    x = draws[-1]
    for index in reversed(range(len(draws) - 1)):
        x = _select(level < P.take(sums, index) / total, draws[index], x)
    return _valid_if(total > 0, x)


def _of_kernel_superposition(measure: KernelSuperposition, region: Set | None, key: Key, rules: Sampling) -> Value:
    cells = measure.cells
    masses = _relative(P.flatten(cells.lift_nodes([P.log(measure.weight) + _log_mass(measure.component, region)])[0]))
    chosen = variates.categorical(key, masses)
    x = _part(measure.component, region, key.branch("component"), rules)
    # Pick the component's parameters, so that it alone is drawn.
    read = P.variables(nodes_of(x))
    picked = {
        node: P.take(P.reshape(every, (masses.size, *node.shape)), chosen)
        for node, every in zip(read, cells.lift_nodes(read), strict=True)
    }
    return _valid_if(P.total(masses) > 0, with_nodes(x, P.substitute(nodes_of(x), picked)))


def _of_choice(measure: Choice, region: Set | None, key: Key, rules: Sampling) -> Value:
    return _select(measure.condition, *(_part(m, region, key, rules) for m in (measure.chosen, measure.otherwise)))


# These pass a truncation on to their parts.
for _kind, _rule in (
    (Scaled | LogScaled | Normalized | Pinned, _of_base),
    (Truncated, _of_truncated),
    (Superposition, _of_superposition),
    (KernelSuperposition, _of_kernel_superposition),
    (Choice, _of_choice),
):
    _draw_within.register(_kind, _rule)
    _draw.register(_kind, lambda measure, key, rules: _draw_within.dispatch(type(measure))(measure, None, key, rules))


@_draw.register
def _(measure: Joint, key: Key, rules: Sampling) -> Value:
    return joined(
        [_draw(part, key.branch(index), rules) for index, part in enumerate(measure.components)], measure.names
    )


@_draw_within.register
def _(measure: Joint, region: Set, key: Key, rules: Sampling) -> Value:
    if not rules.densities or not isinstance(region, RecordSet) or measure.names is None:
        raise Refusal(_NOT_SCALAR)
    same_fields(region.fields, measure.names, "the region")
    parts = tuple(map(Truncated, measure.components, (region.fields[name] for name in measure.names), strict=True))
    return _draw(Joint(parts, measure.names), key, rules)


@_draw.register
def _(measure: Product, key: Key, rules: Sampling) -> Value:
    cells, key = variates.cell_key(measure.cells, key)
    each = _draw(measure.each, key, rules)
    if isinstance(each, PaddedEvents):
        raise Refusal("an array of point processes cannot be drawn, since their lengths differ")
    lifted = cells.lift(each)
    return Flags(lifted.node, lifted.levels) if isinstance(each, Flags) and isinstance(lifted, Tensor) else lifted


@_draw_within.register
def _(measure: Product, region: Set, key: Key, rules: Sampling) -> Value:
    if not rules.densities or not isinstance(region, Box):
        raise Refusal(_NOT_SCALAR)
    region.conform(measure.support().template(""), "the variate")
    if np.any(region.whole) or "mixed" in measure.reference():
        raise Refusal(_NOT_SCALAR)
    cells, rank = measure.cells.copy(), len(measure.cells.shape)
    is_whole = all(part.kind < Kind.REAL for part in measure.support().parts())
    ends = region.whole_ends() if is_whole else (region.low, region.high)
    low, high = (cells.enter_node(P.broadcast(end, region.shape)) for end in ends)
    one = Box(low, high, shape=region.shape[rank:], levels=region.levels[1:], kind=region.kind)
    return _draw(Product(cells, Truncated(measure.each, one)), key, rules)


@_draw.register
def _(measure: Tilted, key: Key, rules: Sampling) -> Value:
    density, region = measure.density, measure.base.region if isinstance(measure.base, Flat) else None
    if isinstance(region, Box) and measure.base.reference() == density.reference():
        return _draw_within(density, region, key, rules)
    if (
        isinstance(region, Constrained)
        and isinstance(density, Product)
        and len(density.cells.shape) == len(region.shape) == 1
    ):
        each = density.each
        read = P.variables([each.log_density(tensor(P.variable("the variate")))])
        is_iid = all(
            P.unbroadcast(lifted).size == x.size for x, lifted in zip(read, density.cells.lift_nodes(read), strict=True)
        )
        if is_iid and region.constraint == "ordered":
            return tensor(P.sort(nodes_of(_draw(density, key, rules))[0]))
        if is_iid and region.constraint == "zerosum" and isinstance(each, Distribution) and each.family is Normal:
            (x,) = nodes_of(_draw(density, key, rules))
            return tensor(x - P.total(x) / x.size)
    return _by_density(measure, measure.support(), key, rules)


@_draw.register
def _(measure: PoissonProcess, key: Key, rules: Sampling) -> Value:
    mean = measure.intensity.total_mass()
    count = _member(
        variates.poisson(key.branch("count"), P.valid_if(P.at_least(mean, 0), mean)), ArraySet(kind=Kind.INT)
    )
    if not rules.padded:
        if count.node.value is None:
            raise Unknown("the length of a draw from a `PoissonProcess` is random; use `Module.sample`")
        length = max(0, int(count.node.value))
    elif rules.capacity is not None:
        length = rules.capacity
    elif mean.value is not None and 0 <= mean.value < math.inf:
        length = math.ceil(mean.value + 7.2 * math.sqrt(mean.value) + 15)
    else:
        raise Unknown("the expected number of events is not known in advance")
    intensity = measure.intensity
    if mean.value is not None and mean.value == 0:  # it has no shape to draw filler from
        intensity = intensity.summands()[0].split_weight()[1]
    events = _draw(Product(Cells((length,)), intensity), key, rules)
    return PaddedEvents({"count": count, "events": events}) if rules.padded else events


@_draw.register
def _(measure: BinnedPoissonProcess, key: Key, rules: Sampling) -> Value:
    return _draw(measure.counts(), key, rules)


@_draw.register
def _(measure: Pushforward, key: Key, rules: Sampling) -> Value:
    x = _draw(measure.base, key, rules)
    if isinstance(x, PaddedEvents):
        raise Unknown(_RANDOM_LENGTH)
    return measure.function(x)


@_draw.register
def _(measure: Relabelled, key: Key, rules: Sampling) -> Value:
    return relabelled(_draw(measure.base, key, rules), measure.names)


@_draw.register
def _(measure: Law, key: Key, rules: Sampling) -> Value:
    """Draws are keyed by name, so two laws of one model agree on the draws that they share."""
    if measure.mass == Mass.UNKNOWN:  # the mass of a later step weights the earlier ones
        return _by_density(measure, measure.support(), key, rules)
    seen: Counter[str] = Counter()
    drawn: list[Value] = []

    def on_draw(draw: Draw, own: Measure) -> Value:
        name = draw.origin.name
        seen[name] += 1
        drawn.append(_draw(own, key.branch(name).branch(seen[name]), rules))
        return drawn[-1]

    try:
        return measure.expression.run(on_draw)
    except CompilationError:
        if any(isinstance(x, PaddedEvents) for x in drawn):
            raise Unknown(_RANDOM_LENGTH) from None
        raise


@_draw.register
def _(measure: MarkovChain, key: Key, rules: Sampling) -> Value:
    index, first = P.variable("the step", (), Kind.INT), measure.first
    extra = [] if measure.sequence is None else [element(measure.sequence, index)]
    widest = type_of(first).map_boxes(lambda box: replace(box, kind=Kind.COMPLEX))
    while True:  # an integer first state, such as 0, may become real
        state = stand_in(first, "the state")
        step = expect(measure.kernel(state, *extra), Measure, "the result of the chain's kernel")
        if step.mass != Mass.NORMALIZED:
            raise CompilationError("to draw from a chain, each step must be a probability measure")
        drawn = nodes_of(widest.conform(_draw(step, key.at(index), rules), "each step, like the first state,"))
        kinds = [max(old.kind, new.kind) for old, new in zip(nodes_of(first), drawn, strict=True)]
        if kinds == [node.kind for node in nodes_of(first)]:
            break
        first = with_nodes(first, map(P.cast, nodes_of(first), kinds, strict=True))
    steps = P.constant(np.arange(measure.length))
    return stacked(
        first, P.scan(nodes_of(state), [index], list(map(P.cast, drawn, kinds, strict=True)), nodes_of(first), [steps])
    )
