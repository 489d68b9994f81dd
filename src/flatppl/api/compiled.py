"""`CompiledFunction`: a program as a JAX function of Python values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flatppl.errors import CompilationError, Refusal
from flatppl.executors.jax_executor import DTYPES, JaxProgram
from flatppl.measures.base import Integration, Lowering
from flatppl.program import Kind, Node
from flatppl.program.optimize import optimize
from flatppl.values.data import Fields, Table, Tensor, Tuple, Value, nodes_of
from flatppl.values.membership import frame_columns, is_frame


@dataclass(frozen=True)
class Options:
    precision: str
    autodiff: bool
    lowering: Lowering
    checks: str
    sufficient_statistics: bool

    @classmethod
    def checked(
        cls, dtype: Any, autodiff: bool, integration: Any, target: str | None, checks: str, sufficient_statistics: bool
    ) -> Options:
        try:
            precision = None if dtype is None else jnp.dtype(dtype).name
        except TypeError:
            precision = None
        if precision not in DTYPES:
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')
        if checks not in ("nan", "raise"):
            raise ValueError(f'checks must be "nan" or "raise", not {checks!r}')
        if target not in (None, "cpu", "gpu"):
            raise ValueError(f'target must be "cpu", "gpu" or None, not {target!r}')
        if integration is not None:
            if not isinstance(integration, Integration):
                raise TypeError("integration must be an Integration or None")
            tolerances = (integration.rtol, integration.atol)
            if (
                not all(0 <= value < math.inf for value in tolerances)
                or not any(tolerances)
                or integration.max_intervals < 2
            ):
                raise CompilationError(
                    "Integration needs finite tolerances, at least 0 and not both 0, and max_intervals >= 2"
                )
        options = cls(str(precision), autodiff, Lowering(integration), checks, sufficient_statistics)
        options.require_x64()
        return options

    def require_x64(self) -> None:
        if self.precision == "float64" and not jax.config.read("jax_enable_x64"):
            raise ValueError('float64 needs 64-bit JAX: call jax.config.update("jax_enable_x64", True) first')


def _array(given: Any, slot: Node, precision: str, what: str) -> Any:
    dtype = np.dtype(DTYPES[precision][slot.kind])
    if isinstance(given, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given)):
        given = jnp.asarray(given)
    on_host = not isinstance(given, jax.Array)
    array: Any = np.asarray(given) if on_host else given
    accepted = {Kind.BOOL: "b", Kind.INT: "iu", Kind.REAL: "biuf", Kind.COMPLEX: "biufc"}[slot.kind]
    exact = slot.kind == Kind.INT and not on_host
    fits = array.dtype == dtype if exact else array.dtype.kind in accepted or jnp.issubdtype(array.dtype, jnp.bfloat16)
    if not fits and array.size:
        raise TypeError(f"{what} must hold {dtype.name} values, not {array.dtype.name}")
    if array.shape != slot.shape:
        raise ValueError(f"{what} must have shape {slot.shape}, not {array.shape}")
    narrowed = slot.kind == Kind.INT and on_host and array.size
    if narrowed and (array.min() < np.iinfo(dtype).min or array.max() > np.iinfo(dtype).max):
        raise ValueError(f"{what} does not fit in {dtype.name}")
    with np.errstate(over="ignore"):
        return array.astype(dtype) if on_host or array.dtype != dtype or array.weak_type else array


def _arrays(given: Any, slot: Value, precision: str, what: str) -> Iterator[Any]:
    if isinstance(slot, Tensor):
        yield _array(given, slot.node, precision, what)
    elif isinstance(slot, Fields):
        given = frame_columns(given) if isinstance(slot, Table) and is_frame(given) else given
        if not isinstance(given, Mapping) or set(given) != set(slot.fields):
            raise TypeError(f"{what} must be a mapping with exactly the fields {list(slot.fields)}")
        for name, field in slot.fields.items():
            yield from _arrays(given[name], field, precision, f"{what}[{name!r}]")
    elif isinstance(slot, Tuple):
        if not isinstance(given, tuple | list) or len(given) != len(slot.items):
            raise TypeError(f"{what} must be a tuple of {len(slot.items)} items")
        for index, item in enumerate(slot.items):
            yield from _arrays(given[index], item, precision, f"{what}[{index}]")


def to_python(value: Value, arrays: Iterator[Any]) -> Any:
    """Dicts and tuples with the structure of `value`, which hold `arrays`."""
    if isinstance(value, Fields):
        return {name: to_python(field, arrays) for name, field in value.fields.items()}
    return tuple(to_python(item, arrays) for item in value.items) if isinstance(value, Tuple) else next(arrays)


def _require_numeric(value: Value, what: str) -> None:
    if isinstance(value, Fields | Tuple):
        for item in value.fields.values() if isinstance(value, Fields) else value.items:
            _require_numeric(item, what)
    elif not isinstance(value, Tensor):
        raise Refusal(f"{what} must be numbers, arrays, records or tables, not {value.describe()}")


@jax.custom_jvp
def _values_only(arrays: Sequence[Any]) -> Sequence[Any]:
    return arrays


@_values_only.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError("this function was compiled with autodiff=False, so it cannot be differentiated")


class CompiledFunction:
    """A function of JAX arrays, for `jit`, `grad`, `vmap` and the like."""

    def __init__(self, inputs: Mapping[str, Value], output: Value, options: Options) -> None:
        for name, value in inputs.items():
            _require_numeric(value, f"the input `{name}`")
        _require_numeric(output, "an output")
        self._inputs, self._output, self._options = dict(inputs), output, options
        self._variables = [node for value in inputs.values() for node in nodes_of(value)]
        self._program: JaxProgram | None = None

    def _compiled(self) -> JaxProgram:
        if self._program is None:
            outputs = optimize(nodes_of(self._output), self._variables, self._options.sufficient_statistics)
            self._program = JaxProgram(self._variables, outputs, self._options.precision)
        return self._program

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        self._options.require_x64()
        given = dict(zip(self._inputs, args, strict=False))
        if (
            len(args) > len(self._inputs)
            or given.keys() & keywords.keys()
            or given.keys() | keywords.keys() != self._inputs.keys()
        ):
            raise TypeError(
                f"expected the arguments {list(self._inputs)}, each once, not {len(args)} and {list(keywords)}"
            )
        given.update(keywords)
        precision = self._options.precision
        arrays = [array for name, slot in self._inputs.items() for array in _arrays(given[name], slot, precision, name)]
        results = self._compiled()(*(arrays if self._options.autodiff else _values_only(arrays)))
        return to_python(self._output, iter(results))

    def example_input(self, fill: float = 0.0) -> dict[str, Any]:
        """Arguments of the right types and shapes, all equal to `fill`."""
        dtypes = DTYPES[self._options.precision]
        arrays = (jnp.full(node.shape, fill, dtypes[node.kind]) for node in self._variables)
        return {name: to_python(value, arrays) for name, value in self._inputs.items()}

    def _type_text(self, value: Value) -> str:
        if isinstance(value, Tensor):
            name = np.dtype(DTYPES[self._options.precision][value.node.kind]).name
            return f"{name}[{','.join(map(str, value.node.shape))}]"
        if isinstance(value, Fields):
            fields = ", ".join(f"{name}: {self._type_text(field)}" for name, field in value.fields.items())
            return f"{f'table[{value.rows}]' if isinstance(value, Table) else ''}{{{fields}}}"
        return f"({', '.join(map(self._type_text, getattr(value, 'items', ())))})"

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {self._type_text(value)}" for name, value in self._inputs.items())
        return f"<CompiledFunction ({inputs}) -> {self._type_text(self._output)}>"
