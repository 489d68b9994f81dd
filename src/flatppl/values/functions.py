"""Callables, and the language's rules for binding arguments to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from flatppl.errors import CompilationError, quoted, suggestion
from flatppl.values.data import Fields, Items, Table, Tensor, Tuple, Value, length_of
from flatppl.values.sets import Set

Arguments = Sequence[Value]
Keywords = Mapping[str, Value]


def _no_domain(name: str) -> Set | None:
    return None


@dataclass(frozen=True, eq=False)
class Function(Value):
    """A function, or a kernel if its result is a measure."""

    name: str
    inputs: tuple[str, ...]
    run: Callable[[dict[str, Value]], Value]
    #: Whether it takes positional arguments.
    ordered: bool = True
    #: How many of the last inputs may be left out.
    optional: int = 0
    #: The set that an input ranges over, where the model says.
    domain: Callable[[str], Set | None] = _no_domain
    #: For a built-in, the Python function whose annotations the reference page lists.
    implementation: Callable[..., object] | None = field(default=None, kw_only=True)

    def describe(self) -> str:
        return "a function or kernel"

    def __call__(self, /, *args: Value, **keywords: Value) -> Value:
        return self.call(args, keywords)

    def call(self, args: Arguments, keywords: Keywords) -> Value:
        if args and keywords:
            raise CompilationError(f"give {self.name} either all positional or all keyword arguments")
        if len(args) == 1 and not (self.ordered and len(self.inputs) - self.optional <= 1):
            (only,) = args
            if isinstance(only, Fields):
                args, keywords = (), only.fields
            elif isinstance(only, Tuple):
                args = only.items
        return self.run(self.bind(args, keywords))

    def call_mixed(self, args: Arguments, keywords: Keywords) -> Value:
        """For callbacks and broadcasts, where keywords may follow positional arguments."""
        return self.run(self.bind(args, keywords)) if args and keywords else self.call(args, keywords)

    def bind(self, args: Arguments, keywords: Keywords) -> dict[str, Value]:
        if args and not self.ordered:
            raise CompilationError(f"{self.name} takes only keyword arguments: {quoted(self.inputs)}")
        if len(args) > len(self.inputs):
            raise CompilationError(f"{self.name} takes {quoted(self.inputs)}, but is given {len(args)} arguments")
        bound = dict(zip(self.inputs, args, strict=False))
        accepted = set(self.inputs) if keywords else ()
        for name, value in keywords.items():
            if name not in accepted:
                hint = suggestion(name, self.inputs)
                raise CompilationError(f"{self.name} has no input `{name}`: its inputs are {quoted(self.inputs)}{hint}")
            if name in bound:
                raise CompilationError(f"`{name}` of {self.name} is given twice")
            bound[name] = value
        if missing := [name for name in self.inputs[: len(self.inputs) - self.optional] if name not in bound]:
            raise CompilationError(f"{self.name} needs {quoted(missing)} as well")
        return bound

    def then(self, after: Callable[[Value], Value]) -> Function:
        """A callable with the same inputs, whose result passes through `after`."""
        return Function(
            self.name, self.inputs, lambda bound: after(self.run(bound)), self.ordered, self.optional, self.domain
        )


@dataclass(frozen=True, eq=False)
class Operation(Function):
    """A built-in with its own rules for arguments: variadic, or positional only."""

    apply: Callable[[Arguments, Keywords], Value] | None = None

    def call(self, args: Arguments, keywords: Keywords) -> Value:
        assert self.apply is not None
        return self.apply(args, keywords)

    def call_mixed(self, args: Arguments, keywords: Keywords) -> Value:
        return self.call(args, keywords)


def operation(name: str, apply: Callable[[Arguments, Keywords], Value]) -> Operation:
    return Operation(name, (), lambda bound: apply((), bound), apply=apply)


@dataclass(frozen=True)
class Callback:
    """A function with the extra arguments that its caller hands on after its own."""

    function: Function
    args: Arguments
    keywords: Keywords

    def __call__(self, *own: Value) -> Value:
        function, args, keywords = self.function, self.args, self.keywords
        if len(args) == 1 and not keywords and isinstance(args[0], Fields) and len(function.inputs) - len(own) > 1:
            keywords, args = args[0].fields, ()
        return function.call_mixed([*own, *args], keywords)

    def refuse_if_ambiguous(self, sequence: Value, operation: str) -> None:
        """Revisions of the language either pass a vector whole or step through it; we do not guess."""
        for extra in (*self.args, *self.keywords.values()):
            steps = isinstance(extra, Table | Items) or (isinstance(extra, Tensor) and extra.levels[:1] == (1,))
            if steps and length_of(extra) in (1, length_of(sequence)):
                raise CompilationError(
                    f"the extra argument of `{operation}` is as long as the sequence, so it is ambiguous. To pass it "
                    "whole, wrap it: `record(p = p)`. To step through it, make both columns of one `table`"
                )
