"""Evaluates the model graph to values, whose numbers are nodes of the array program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from flatppl import limits
from flatppl.builtins import access, aggregation
from flatppl.errors import CompilationError, Deferred, MissingFile, Span
from flatppl.graph import nodes as graph
from flatppl.graph.data_files import load_data
from flatppl.graph.nodes import Body, ModuleGraph, Node
from flatppl.graph.spellings import LAW_OF_MEASURE, todays_spelling
from flatppl.graph.work import Sizes, too_much_work
from flatppl.measures import law
from flatppl.measures.base import Mass, Measure, Origin, require_probability
from flatppl.measures.family import Distribution
from flatppl.measures.likelihood import Likelihood
from flatppl.values.data import Text, Tuple, Value, expect, is_data, nodes_of, tensor
from flatppl.values.functions import Function
from flatppl.values.membership import require_member, require_subset
from flatppl.values.sets import Box, Set, enclosing

_LEAVES = (graph.Parameter, graph.External, graph.Draw)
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
        self._outdated: dict[Span, str] = {}
        self._sizes = Sizes()
        self._valid: set[tuple[object, ...]] = set()
        self._depth = self._operations = 0  # of the outermost call that is running

    def __call__(self, root: Node) -> Value:
        done = self.values
        if root in done:
            return done[root]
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
        if isinstance(node, _LEAVES):
            self.sources.update(dict.fromkeys(nodes_of(value), node))
        if isinstance(value, Distribution):
            known = (value.family, *(x if x.value is not None else None for x in value.parameters))
            if known not in self._valid:  # only known parameters can be at fault, and large models repeat them
                with node.span:
                    value.refuse_if_invalid()
                self._valid.add(known)

    def check(self, module: ModuleGraph) -> None:
        """Raises the first static error in a module, and notes its older spellings.

        What only some queries would meet is left to them.
        """
        for part in module.with_loaded():
            for node in (*part.bindings.values(), *part.unnamed):
                self.try_to(node)
            for span, form, node in part.reified:
                if node.free or (value := self.try_to(node)) is None or is_data(value):
                    continue
                if form != "lawof" or not isinstance(value, Measure):
                    hint = "; for a measure use `functionof`" if isinstance(value, Measure) else ""
                    raise CompilationError(f"`{form}` takes a value, not {value.describe()}{hint}", span)
                self._outdated[span] = LAW_OF_MEASURE
            module.outdated.update(part.outdated)
        module.outdated.update(self._outdated)

    def leave_unread(self, node: graph.LoadData) -> None:
        """Makes the content of a data file variables."""
        with node.span:
            try:
                self.values[node] = self.value_set(node).template(node.name)
            except Deferred as error:
                self._failures[node] = error

    def require_files(self) -> None:
        """Raises if a data file could not be read."""
        for error in self._failures.values():
            if isinstance(error, MissingFile):
                raise error.with_traceback(None)

    def try_to(self, node: Node) -> Value | None:
        try:
            return self(node)
        except Deferred:
            return None

    def value_set(self, node: Node) -> Set:
        """The declared set of an input, the support of a draw, or a set that encloses a computed value."""
        if isinstance(node, graph.Parameter | graph.External):
            return expect(self(node.args[0]), Set, "the argument")
        if isinstance(node, graph.LoadData | graph.Substitute):
            return expect(self(node.args[1]), Set, "the declared set")
        if isinstance(node, graph.Draw):
            return expect(self(node.args[0]), Measure, "the argument of a draw").support().map_boxes(Box.widened)
        return enclosing(self(node))

    def run(
        self, body: Body, captured: Sequence[Value], inputs: Sequence[Value], on_draw: OnDraw = _as_variables
    ) -> Value:
        values = dict(zip((*body.captures, *body.inputs), (*captured, *inputs), strict=True))
        self._operations = len(body.nodes) + (self._operations if self._depth else 0)
        if self._operations > limits.EXPANDED_OPERATIONS:
            raise too_much_work()
        self._depth += 1
        try:
            for node in body.nodes:
                values[node] = self._step(node, [values[arg] for arg in node.args], on_draw)
        finally:
            self._depth -= 1
        return values[body.output]

    def _step(self, node: Node, args: list[Value], on_draw: OnDraw) -> Value:
        with node.span:
            result = self._call(node, args) if type(node) is graph.Call else self._special(node, args, on_draw)
            self._sizes.record(node, args, result)
        return result

    def _special(self, node: Node, args: list[Value], on_draw: OnDraw) -> Value:
        match node:
            case graph.Builtin():
                return expect(node.value, Value, "a built-in")
            case graph.Literal(value=content):
                if isinstance(content, Value):
                    return content
                return Text(content) if isinstance(content, str) else tensor(content)
            case graph.Parameter() | graph.External():
                return expect(args[0], Set, "the argument").template(node.name)
            case graph.Draw():
                measure = expect(args[0], Measure, "what is drawn from")
                as_written = measure.mass != Mass.NORMALIZED and node.written is not None and self.try_to(node.written)
                require_probability(as_written if isinstance(as_written, Measure) else measure, "a draw")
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
                declared = expect(args[1], Set, "the argument")
                if isinstance(node.args[0], graph.Parameter):
                    require_subset(self.value_set(node.args[0]), declared, f"`{node.name}`")
                return require_member(args[0], declared, f"`{node.name}`")
            case graph.ValueSet():
                return enclosing(args[0]) if node.free else self.value_set(node.args[0])
        raise AssertionError(f"{node.name} has no value outside its function")

    def _call(self, node: graph.Call, args: list[Value]) -> Value:
        callee, split = args[0], len(args) - len(node.keywords)
        if not isinstance(callee, Function):
            hint = "; use `logdensityof(L, point)`" if isinstance(callee, Likelihood) else ""
            raise CompilationError(f"{callee.describe()} cannot be called{hint}")
        builtin = node.builtin
        if builtin in ("get", "get0") and split > 2 and isinstance(args[1], Tuple):
            index = node.args[2]
            if not isinstance(index, graph.Literal) or index.is_named:
                raise CompilationError("the index of a tuple must be written as a literal")
        if today := todays_spelling(builtin, args[1:], node.keywords):
            self._outdated[node.span] = today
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
