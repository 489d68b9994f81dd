"""The six primitives that evaluate a kernel at an input: its density, its draws and its transports."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flatppl import program as P
from flatppl.builtins.random import draw_with
from flatppl.builtins.registry import BASE, builtin
from flatppl.errors import CompilationError
from flatppl.measures import transports
from flatppl.measures.base import Measure, require_probability
from flatppl.measures.products import Product
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells
from flatppl.values.data import Record, Tensor, Value, checked_shape, expect, known_integer, numbers, tensor
from flatppl.values.functions import Function
from flatppl.values.requirements import require
from flatppl.values.sets import ArraySet


def _applied(name: str, kernel: Value, rest: Sequence[Value]) -> tuple[Measure, Sequence[Value]]:
    """The measure that the first arguments stand for, and the arguments after them. A measure takes no input."""
    if isinstance(kernel, Function) and rest:
        given, *rest = rest
        by_name = isinstance(given, Record) and set(given.fields) == set(kernel.inputs)
        kernel = kernel.run(dict(given.fields)) if by_name and isinstance(given, Record) else kernel(given)
    return expect(kernel, Measure, f"the kernel of `{name}`", "a measure, or a kernel followed by its input"), rest


@builtin
def builtin_sample(rngstate: Value, kernel: Value, /, *rest: Value) -> Value:
    measure, sizes = _applied("builtin_sample", kernel, rest)
    shape = tuple(known_integer(size, "a size of `builtin_sample`") for size in sizes)
    if min(shape, default=0) < 0:
        raise CompilationError(f"the sizes of `builtin_sample` cannot be {list(shape)}")
    return draw_with(Product(Cells(checked_shape(shape)), measure) if shape else measure, rngstate, "builtin_sample")


def _add(name: str, last: str, evaluate: Callable[[Measure, Value], Value]) -> None:
    """A primitive of `kernel`, `kernel_input` and one more argument."""
    inputs = ("kernel", "kernel_input", last)

    def run(bound: dict[str, Value]) -> Value:
        measure, rest = _applied(name, bound["kernel"], [bound[key] for key in inputs[1:] if key in bound])
        if len(rest) != 1:
            raise CompilationError(f"`{name}` takes a kernel, its input and `{last}`, or a measure and `{last}`")
        return evaluate(measure, rest[0])

    BASE[name] = Function(f"`{name}`", inputs, run, optional=2)


def _to(coordinate: Callable[[Node, Node], Node]) -> Callable[[Measure, Value], Value]:
    def transport(measure: Measure, x: Value) -> Value:
        require_probability(measure, "a transport")
        point = P.cast(numbers(measure.support().conform(x, "the point"), "the point", kind=Kind.REAL), Kind.REAL)
        result = coordinate(*transports.to_tails(measure, point))
        return Tensor(result, x.levels) if isinstance(x, Tensor) and result.ndim == point.ndim else tensor(result)

    return transport


def _from(tails: Callable[[Node], tuple[Node, Node]]) -> Callable[[Measure, Value], Value]:
    def transport(measure: Measure, given: Value) -> Value:
        require_probability(measure, "a transport")
        coordinates = P.cast(numbers(given, "the coordinates of a transport", kind=Kind.REAL), Kind.REAL)
        x = transports.from_tails(measure, *tails(coordinates))
        return Tensor(x, expect(measure.support(), ArraySet, "the support").levels)

    return transport


def _tails_of_uniform(u: Node) -> tuple[Node, Node]:
    u = require(P.at_least(u, 0) & P.at_least(1, u), u, "a uniform variate is outside [0, 1]")
    return P.log(u), P.log1p(-u)


_add("builtin_logdensityof", "x", lambda measure, x: tensor(measure.log_density(x)))
_add("builtin_touniform", "x", _to(lambda below, above: P.exp(below)))
_add("builtin_tonormal", "x", _to(transports.normal_of_tails))
_add("builtin_fromuniform", "u", _from(_tails_of_uniform))
_add("builtin_fromnormal", "z", _from(transports.tails_of_normal))
