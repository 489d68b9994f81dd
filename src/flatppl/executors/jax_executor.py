"""Runs a program with JAX, so that `jit`, `grad`, `vmap` and accelerators work on it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from flatppl import program as P
from flatppl.program import Kind, Node
from flatppl.program.branches import with_gates
from flatppl.program.interpreter import Interpreter

DTYPES: dict[str, tuple[Any, ...]] = {
    "float32": (np.bool_, np.int32, np.float32, np.complex64),
    "float64": (np.bool_, np.int64, np.float64, np.complex128),
}
#: Larger constants are passed as arguments: XLA compiles faster, and other data reuse the compilation.
_LARGEST_EMBEDDED = 8
_MOST_CACHED = 128
_compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()


@cache
def _with_our_derivative(op: P.Elementwise, kinds: tuple[Kind, ...], precision: str) -> Callable[..., Any]:
    function = jax.custom_jvp(op.function(jnp))
    args = [P.variable("argument", (), kind) for kind in kinds]
    result = P.variable("result", (), max(kinds))
    assert op.partials is not None
    partials: list[Any] = list(op.partials(*args, result))

    def differentiate(primals: Any, tangents: Any) -> tuple[Any, Any]:
        value = function(*primals)
        moving = [
            i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero) and partials[i] is not None
        ]
        slopes = tracer([*args, result], [P.cast(partials[i], result.kind) for i in moving], precision)(*primals, value)
        change = sum((slope * tangents[i] for i, slope in zip(moving, slopes, strict=True)), jnp.zeros_like(value))
        return value, change

    function.defjvp(differentiate, symbolic_zeros=True)
    return function


def _kernel(precision: str, node: Node) -> Callable[..., Any]:
    op, dtype = node.op, DTYPES[precision][node.kind]
    function: Callable[..., Any]
    if op in P.CASTS:
        return lambda x: (x if node.kind == Kind.COMPLEX else jnp.real(x)).astype(dtype)
    if isinstance(op, P.Nested):
        function = partial(op.loop, jnp, tracer(op.body.inputs, op.body.outputs, precision))
    elif isinstance(op, P.Elementwise) and op.derivative == "ours" and node.kind == Kind.REAL:
        function = _with_our_derivative(op, tuple(arg.kind for arg in node.args), precision)
    else:
        function = op.jax(node)
    return lambda *args: jnp.asarray(function(*args), dtype)


def as_precision(value: Any, kind: Kind, precision: str) -> Any:
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(DTYPES[precision][kind], copy=False)


def tracer(
    inputs: Sequence[Node], outputs: Sequence[Node], precision: str, gates: bool = True
) -> Callable[..., list[Any]]:
    """`outputs` as a JAX function of `inputs`, not compiled. Without `gates` it is not safe to differentiate."""

    def load(node: Node) -> Any:
        return as_precision(node.value, node.kind, precision)

    return Interpreter(inputs, with_gates(outputs) if gates else outputs, partial(_kernel, precision), load).run


def _fingerprint(inputs: Sequence[Node], outputs: Sequence[Node]) -> Hashable:
    """Equal for programs that differ only in the values of `inputs`."""
    number = {node: index for index, node in enumerate(inputs)}
    key: list[Hashable] = [(node.shape, node.kind) for node in inputs]
    pending = list(outputs)
    while pending:  # depth first, since the order in which equal programs were built may differ
        node = pending[-1]
        if node not in number and (unseen := [arg for arg in node.args if arg not in number]):
            pending.extend(unseen)
            continue
        pending.pop()
        if node not in number:
            number[node] = len(number)
            key.append((_signature(node), node.shape, node.kind, *(number[arg] for arg in node.args)))
    return (*key, *(number[node] for node in outputs))


def _signature(node: Node) -> Hashable:
    op = node.op
    if isinstance(op, P.Constant):
        return bytes(node.value.tobytes())
    if isinstance(op, P.Take | P.ScatterAdd):
        return op, repr(P.as_slice(node.args[1].value))
    if isinstance(op, P.Nested):
        return type(op), _fingerprint(op.body.inputs, op.body.outputs), *(v for k, v in vars(op).items() if k != "body")
    return op


class JaxProgram:
    """A compiled program. `transform` may turn its JAX function into another, such as its gradient.

    Programs of the same structure share one compilation, whatever their data.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        precision: str = "float64",
        transform: Callable[[Callable[..., list[Any]]], Callable[..., Any]] = jax.jit,
        differentiable: bool = True,
    ) -> None:
        self.precision, outputs = precision, with_gates(outputs) if differentiable else outputs
        constants = [node for node in _in_order_of_use(outputs) if isinstance(node.op, P.Constant)]
        self._data = [node for node in constants if node.size > _LARGEST_EMBEDDED and node not in inputs]
        everything = [*inputs, *self._data]
        key = (_fingerprint(everything, outputs), precision, transform)
        if key not in _compiled:
            _compiled[key] = transform(tracer(everything, outputs, precision, gates=False))
            if len(_compiled) > _MOST_CACHED:
                _compiled.popitem(last=False)
        _compiled.move_to_end(key)
        self._function = _compiled[key]

    @cached_property
    def _arrays(self) -> list[Any]:
        with jax.ensure_compile_time_eval():
            return [jnp.asarray(as_precision(node.value, node.kind, self.precision)) for node in self._data]

    def __call__(self, *inputs: Any) -> Any:
        return self._function(*inputs, *self._arrays)


def _in_order_of_use(outputs: Sequence[Node]) -> list[Node]:
    seen = dict.fromkeys(outputs)
    pending = list(seen)
    while pending:
        unseen = [arg for arg in dict.fromkeys(pending.pop().args) if arg not in seen]
        seen.update(dict.fromkeys(unseen))
        pending.extend(unseen)
    return list(seen)
