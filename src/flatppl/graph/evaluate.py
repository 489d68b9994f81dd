"""Evaluates the model graph to values, whose numbers are nodes of the array program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from flatppl.builtins import access, aggregation
from flatppl.errors import CompilationError, Deferred
from flatppl.graph import nodes as graph
from flatppl.graph.data_files import load_data
from flatppl.graph.nodes import Body, ModuleGraph, Node
from flatppl.measures import law
from flatppl.measures.base import Measure, Origin, require_probability
from flatppl.measures.family import Distribution
from flatppl.measures.likelihood import Likelihood
from flatppl.values.data import Text, Value, expect, is_data, nodes_of, tensor
from flatppl.values.functions import Function
from flatppl.values.membership import require_member
from flatppl.values.sets import Box, Set, enclosing

OnDraw = Callable[[law.Draw, Measure], Value]


def _draw(node: Node) -> law.Draw:
    return law.Draw(node, Origin(node.name, node.span))


def _as_variables(draw: law.Draw, measure: Measure) -> Value:
    return measure.support().template(draw.origin.name)


class Evaluator:
    """The values of one module's nodes. An input or a draw that `given` has no value for becomes variables."""

    def __init__(self, given: Mapping[Node, Value] | None = None) -> None:
        self.values: dict[Node, Value] = dict(given or {})
        self._failures: dict[Node, Deferred] = {}
        #: The input or draw that each variable of the program stands for.
        self.sources: dict[object, Node] = {}

    def __call__(self, root: Node) -> Value:
        done = self.values
        for node in graph.ancestors([root], lambda node: () if node in done or node in self._failures else node.args):
            if node not in done and node not in self._failures:
                self._settle(node)
        if root in self._failures:
            raise self._failures[root].with_traceback(None)
        return done[root]

    def _settle(self, node: Node) -> None:
        if self._failures and (failed := [arg for arg in node.args if arg in self._failures]):
            self._failures[node] = self._failures[failed[0]]
            return
        try:
            value = self.values[node] = self._step(node, [self.values[arg] for arg in node.args], _as_variables)
        except Deferred as error:
            self._failures[node] = error
            return
        except RecursionError:
            raise CompilationError("functions or measures are nested too deeply here", node.span) from None
        if isinstance(node, graph.Parameter | graph.External | graph.Draw):
            self.sources.update(dict.fromkeys(nodes_of(value), node))
        if isinstance(value, Distribution):
            with node.span:
                value.refuse_if_invalid()

    def check(self, module: ModuleGraph) -> None:
        """Raises the first static error in a module. What only some queries would meet is left to them."""
        for loaded in module.loaded:
            self.check(loaded)
        for node in (*module.bindings.values(), *module.unnamed):
            self.try_to(node)
        for span, node in module.reified:
            if not node.free and (value := self.try_to(node)) is not None and not is_data(value):
                raise CompilationError(
                    f"`kernelof` takes a value, not {value.describe()}; for a measure use `functionof`", span
                )

    def try_to(self, node: Node) -> Value | None:
        try:
            return self(node)
        except Deferred:
            return None

    def value_set(self, node: Node) -> Set:
        """The declared set of an input, the support of a draw, or a set that encloses a computed value."""
        if isinstance(node, graph.Parameter | graph.External):
            return expect(self(node.args[0]), Set, "the argument")
        if isinstance(node, graph.LoadData):
            return expect(self(node.args[1]), Set, "`valueset` of `load_data`")
        if isinstance(node, graph.Draw):
            return expect(self(node.args[0]), Measure, "the argument of a draw").support().map_boxes(Box.widened)
        return enclosing(self(node))

    def run(
        self, body: Body, captured: Sequence[Value], inputs: Sequence[Value], on_draw: OnDraw = _as_variables
    ) -> Value:
        values = dict(zip((*body.captures, *body.inputs), (*captured, *inputs), strict=True))
        for node in body.nodes:
            values[node] = self._step(node, [values[arg] for arg in node.args], on_draw)
        return values[body.output]

    def _step(self, node: Node, args: list[Value], on_draw: OnDraw) -> Value:
        with node.span:
            match node:
                case graph.Builtin():
                    return expect(node.value, Value, "a built-in")
                case graph.Call():
                    return self._call(node, args)
                case graph.Literal():
                    return Text(node.value) if isinstance(node.value, str) else tensor(node.value)
                case graph.Parameter() | graph.External():
                    return expect(args[0], Set, "the argument").template(node.name)
                case graph.Draw():
                    measure = expect(args[0], Measure, "what is drawn from")
                    require_probability(measure, "a draw")
                    return on_draw(_draw(node), measure)
                case graph.Function():
                    return self._function(node, args)
                case graph.Law():
                    return self._law(node, args)
                case graph.Aggregation():
                    operation = aggregation.metricsum if node.is_metric else aggregation.aggregate
                    return operation(args[0], node.axes, node.kept, lambda axes: self.run(node.body, args[1:], axes))
                case graph.Component():
                    return access.component(args[0], node.index, node.count)
                case graph.LoadData():
                    path = expect(args[0], Text, "`source` of `load_data`", "a string").text
                    return load_data(path, node.read, expect(args[1], Set, "`valueset` of `load_data`"))
                case graph.Substitute():
                    return require_member(args[0], expect(args[1], Set, "the argument"), f"`{node.name}`")
                case graph.ValueSet():
                    return enclosing(args[0]) if node.free else self.value_set(node.args[0])
        raise AssertionError(f"{node.name} has no value outside its function")

    def _call(self, node: graph.Call, args: list[Value]) -> Value:
        callee, split = args[0], len(args) - len(node.keywords)
        if not isinstance(callee, Function):
            hint = "; use `logdensityof(L, point)`" if isinstance(callee, Likelihood) else ""
            raise CompilationError(f"{callee.describe()} cannot be called{hint}")
        result = callee.call(args[1:split], dict(zip(node.keywords, args[split:], strict=True)))
        for made in (
            result.observations if isinstance(result, Likelihood) else [result] if isinstance(result, Measure) else []
        ):
            made.origin = made.origin or Origin(node.name, node.span)
        return result

    def _function(self, node: graph.Function, captured: list[Value]) -> Value:
        inputs = dict(zip(node.inputs, node.body.inputs, strict=True))

        def domain(name: str) -> Set | None:
            boundary = getattr(inputs[name], "stands_for", None)
            return None if boundary is None or boundary.free else self.value_set(boundary)

        def run(bound: dict[str, Value]) -> Value:
            return self.run(node.body, captured, [bound[name] for name in node.inputs])

        return Function(
            f"`{node.name}`" if node.is_named else "this function", node.inputs, run, node.ordered, domain=domain
        )

    def _law(self, node: graph.Law, captured: list[Value]) -> Value:
        if not node.body.nodes and isinstance(measure := captured[0], Measure):  # the older `lawof(M)`
            require_probability(measure, "`lawof`")
            return measure
        return law.Law(_Randomness(self, node.body, captured))


@dataclass
class _Randomness:
    evaluator: Evaluator
    body: Body
    captured: list[Value]

    @cached_property
    def pattern(self) -> law.Pattern:
        inside = set(self.body.nodes)

        def of(node: Node) -> law.Pattern:
            if node in inside and isinstance(node, graph.Draw):
                return _draw(node)
            if node in inside and isinstance(node, graph.Call) and node.builtin == "record" and node.keywords:
                return {name: of(field) for name, field in zip(node.keywords, node.args[1:], strict=True)}
            return None

        return of(self.body.output)

    def run(self, on_draw: OnDraw) -> Value:
        result = self.evaluator.run(self.body, self.captured, (), on_draw)
        if isinstance(result, Measure):  # the older `lawof(M)`, for a measure that reads draws
            require_probability(result, "`lawof`")
            return on_draw(_draw(self.body.output), result)
        return result
