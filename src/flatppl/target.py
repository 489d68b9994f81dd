"""A measure or a likelihood, lowered to a log density over one vector of coordinates.

`logdensity` is built on this, and it is the interface through which `flatfit` sees a model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.charts import Chart, chart_of
from flatppl.errors import CompilationError, Refusal, Unknown, quoted
from flatppl.graph import nodes as graph
from flatppl.graph.evaluate import Evaluator
from flatppl.measures.base import Lowering, Measure, Term
from flatppl.measures.likelihood import Likelihood
from flatppl.program import Kind, Node
from flatppl.values.data import Value, nodes_of, with_nodes
from flatppl.values.sets import ArraySet, RecordSet, Set


def named_parts(domain: Set, name: str = "") -> Iterator[tuple[str, ArraySet]]:
    """The scalars and arrays of a member, under names such as "a.b"."""
    if isinstance(domain, RecordSet):
        for key, field in domain.fields.items():
            yield from named_parts(field, f"{name}.{key}" if name else key)
    elif isinstance(domain, ArraySet):
        yield name, domain
    else:
        raise Refusal(f"`{name}` has no set of known shape, so it has no coordinates")


def flat_labels(name: str, shape: P.Shape) -> list[str]:
    """One label for each element, counted from 1: "mu", "b[2]", "m[1,3]"."""
    if not shape:
        return [name]
    return [f"{name}[{','.join(str(at + 1) for at in index)}]" for index in np.ndindex(shape)]


@dataclass(frozen=True, eq=False)
class Block:
    """One scalar or array of a position."""

    name: str
    #: Its set, whose bounds may read the variables of other blocks.
    values: ArraySet
    variable: Node
    chart: Chart


class Space:
    """The set of a position, and its coordinates."""

    def __init__(self, position: Value, domain: Set, bare_name: str = "point") -> None:
        """`domain` may depend on the variables of `position`, its member. `bare_name` names a lone array."""
        self.position = position
        self.blocks: list[Block] = []
        parts = list(named_parts(domain, "" if isinstance(domain, RecordSet) else bare_name))
        for (name, values), variable in zip(parts, nodes_of(position), strict=True):
            try:
                self.blocks.append(Block(name, values, variable, chart_of(values)))
            except Refusal as error:
                raise Refusal(f"`{name}` cannot be a continuous parameter: {error.message}") from None

    @property
    def variables(self) -> list[Node]:
        return [block.variable for block in self.blocks]

    def resolved(self, members: Sequence[Node], *others: Node) -> list[Node]:
        """`members` and `others`, in which each bound that reads another block reads that block's member."""
        nodes = [*members, *others]
        for _ in range(len(members) + 1):
            if not P.dependents(nodes, self.variables):
                return nodes
            nodes = P.substitute(nodes, dict(zip(self.variables, nodes, strict=False)))
        raise Refusal("the sets of these parameters depend on one another in a cycle")

    def from_free(self, free: Sequence[Node]) -> tuple[Value, Node]:
        """The position at free coordinates, one array for each block, and the log Jacobian."""
        members, volumes = zip(
            *(block.chart.constrain(u) for block, u in zip(self.blocks, free, strict=True)), strict=True
        )
        *members, volume = self.resolved(members, reduce(P.add, volumes))  # type: ignore[assignment]
        return with_nodes(self.position, members), volume

    def from_box(self, box: Sequence[Node]) -> tuple[Value, Node]:
        """The position at box coordinates, one array for each block, and the log Jacobian."""
        pairs = list(zip(self.blocks, box, strict=True))
        volume = reduce(P.add, [block.chart.log_volume(t) for block, t in pairs])
        *members, volume = self.resolved([block.chart.to_model(t) for block, t in pairs], volume)
        return with_nodes(self.position, members), volume

    def split(self, vector: Node) -> list[Node]:
        """The arrays of the blocks' coordinates, from one vector of them all."""
        return P.unpack(vector, [block.chart.shape for block in self.blocks])

    def ends(self, which: str) -> Any:
        """One of a chart's `low`, `high`, `open_low` and `open_high`, for the vector of all coordinates."""
        ends = [(np.asarray(getattr(block.chart, which)), block.chart.shape) for block in self.blocks]
        return np.concatenate([(x if x.shape == shape else np.broadcast_to(x, shape)).ravel() for x, shape in ends])


def as_reals(x: Node) -> Node:
    """A complex array gains a last axis for its real and imaginary parts."""
    return P.stack([P.real(x), P.imag(x)], -1) if x.kind == Kind.COMPLEX else x


class Target:
    """A binding that has a density, with the space of its parameters."""

    def __init__(self, evaluator: Evaluator, node: graph.Node, name: str, lowering: Lowering) -> None:
        self.evaluator, self.node, self.name, self.lowering = evaluator, node, name, lowering
        with lowering.applied():
            subject = evaluator(node)
        if not isinstance(subject, Measure | Likelihood):
            raise ValueError(f"`{name}` is {subject.describe()}, not a measure or a likelihood")
        self.subject = subject

    def lowered(self, build: Callable[[], Any]) -> Any:
        with self.node.span, self.lowering.applied():
            return build()

    @cached_property
    def space(self) -> Space:
        space: Space = self.lowered(self._space)
        return space

    def _space(self) -> Space:
        subject = self.subject
        if isinstance(subject, Measure):
            position = subject.support().template("")
            return Space(position, subject.support(position))
        if not subject.inputs:
            raise CompilationError(f"the likelihood `{self.name}` has no parameters")
        domains = {name: subject.domain(name) for name in subject.inputs}
        if unknown := [name for name, domain in domains.items() if domain is None]:
            raise Unknown(
                f"the set of {quoted(unknown)} is not known; declare it with `elementof` and reify with `kernelof`"
            )
        domain = RecordSet({name: values for name, values in domains.items() if values is not None})
        position = domain.template("")
        return Space(position, self._own_bounds(domain, position))

    def _own_bounds(self, domain: RecordSet, position: Value) -> Set:
        """Makes a bound that names another parameter read that parameter from the position."""
        names = dict(zip((name for name, _ in named_parts(domain)), nodes_of(position), strict=True))

        def redirect(box: Any) -> Any:
            read = {v: names[v.op.name] for v in P.variables([box.low, box.high]) if v.op.name in names}  # type: ignore[attr-defined]
            low, high = P.substitute([box.low, box.high], read)
            return replace(box, low=low, high=high) if read else box

        return domain.map_boxes(redirect)

    def terms(self, position: Value) -> list[Term]:
        terms: list[Term] = self.lowered(lambda: self.subject.terms(position))
        return terms

    def require_closed(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        require_closed(self.evaluator, outputs, inputs, f"`{self.name}`")


class UnboundExternals(Unknown):
    """A result needs data that have not been given."""


def require_closed(evaluator: Evaluator, outputs: Sequence[Node], inputs: Sequence[Node], what: str) -> None:
    """Refuses a program that reads any variable but `inputs`."""
    given = set(inputs)
    sources = list(dict.fromkeys(evaluator.sources.get(v) for v in P.variables(outputs) if v not in given))
    if externals := [node for node in sources if isinstance(node, graph.External)]:
        names = quoted(node.name for node in externals)
        raise UnboundExternals(f"{what} depends on the external {names}; bind it with Module.set", externals[0].span)
    for node in sources:
        if isinstance(node, graph.Parameter):
            raise Refusal(f"{what} depends on the parameter `{node.name}`, which is not one of its inputs", node.span)
        name, place = (f"the draw `{node.name}`", node.span) if node else ("a hidden draw", None)
        raise Refusal(f"{what} depends on {name}, which has no value; put it in the point, or use `lawof`", place)
