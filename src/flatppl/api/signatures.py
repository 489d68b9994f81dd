"""The arguments and results of a compiled function: Python values to arrays and back, and their description."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flatppl.api.bindings import value_type
from flatppl.errors import Refusal
from flatppl.executors.jax_executor import DTYPES
from flatppl.program import Kind, Shape
from flatppl.values.data import Fields, Table, Tensor, Tuple, Value, nodes_of
from flatppl.values.membership import frame_columns, is_frame
from flatppl.values.states import is_state

_BYTE_SHIFTS = np.arange(0, 64, 8, dtype=np.uint64)


def leaves_of(value: Value, what: str) -> Iterator[Value]:
    """The parts that are one array each in Python: numbers, and RNG states."""
    if isinstance(value, Tensor) or is_state(value):
        yield value
    elif isinstance(value, Fields | Tuple):
        for item in value.fields.values() if isinstance(value, Fields) else value.items:
            yield from leaves_of(item, what)
    else:
        raise Refusal(f"{what} must be numbers, arrays, records or tables, not {value.describe()}")


def array_type(leaf: Value, precision: str) -> tuple[Shape, np.dtype[Any]]:
    (node,) = nodes_of(leaf)
    if is_state(leaf):
        return (*node.shape[:-1], 2), np.dtype(np.uint64)
    return node.shape, np.dtype(DTYPES[precision][node.kind])


def _state_bytes(words: Any, precision: str) -> Any:
    octets = (words[..., None] >> _BYTE_SHIFTS) & np.uint64(255)
    return octets.reshape(*words.shape[:-1], 16).astype(DTYPES[precision][Kind.INT])


@jax.jit
def _state_words(octets: Any) -> Any:
    return (octets.astype(np.uint64).reshape(*octets.shape[:-1], 2, 8) << _BYTE_SHIFTS).sum(-1)


def _host_array(given: Any, dtype: np.dtype[Any], what: str) -> Any:
    array = np.asarray(given)
    if not isinstance(given, np.ndarray | np.generic) and array.dtype.kind in "fO" and array.size:
        exact = np.asarray(given, object) if dtype.kind in "iu" else array
        if exact.dtype.kind == "O" and all(type(item) is int for item in exact.flat):  # too wide for one NumPy type
            try:
                return exact.astype(dtype)
            except OverflowError:
                raise ValueError(f"{what} does not fit in {dtype.name}") from None
    return array


def _array(given: Any, shape: Shape, dtype: np.dtype[Any], what: str) -> Any:
    if isinstance(given, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given)):
        given = jnp.asarray(given)
    on_host = not isinstance(given, jax.Array)
    array: Any = _host_array(given, dtype, what) if on_host else given
    kind = "f" if array.dtype.name == "bfloat16" else getattr(array.dtype, "kind", "?")
    accepted = {"b": "b", "i": "iu", "u": "iu", "f": "biuf", "c": "biufc"}[dtype.kind]
    fits = array.dtype == dtype if dtype.kind in "iu" and not on_host else kind in accepted
    if not fits and array.size:
        raise TypeError(f"{what} must hold {dtype.name} values, not {array.dtype.name}")
    if array.shape != shape:
        raise ValueError(f"{what} must have shape {shape}, not {array.shape}")
    narrowed = dtype.kind in "iu" and on_host and array.size
    if narrowed and (int(array.min()) < np.iinfo(dtype).min or int(array.max()) > np.iinfo(dtype).max):
        raise ValueError(f"{what} does not fit in {dtype.name}")
    with np.errstate(over="ignore"):
        return array.astype(dtype) if on_host or array.dtype != dtype or array.weak_type else array


def to_arrays(given: Any, slot: Value, precision: str, what: str) -> Iterator[Any]:
    """One array for each node of `slot`."""
    if isinstance(slot, Tensor) or is_state(slot):
        array = _array(given, *array_type(slot, precision), what)
        yield _state_bytes(array, precision) if is_state(slot) else array
    elif isinstance(slot, Fields):
        given = frame_columns(given) if isinstance(slot, Table) and is_frame(given) else given
        if isinstance(given, list) and isinstance(slot, Table) and given and isinstance(given[0], Mapping):
            given = {name: [row[name] for row in given] for name in given[0]}  # a nested column of a data frame
        if not isinstance(given, Mapping) or set(given) != set(slot.fields):
            raise TypeError(f"{what} must be a mapping with exactly the fields {list(slot.fields)}")
        for name, field in slot.fields.items():
            yield from to_arrays(given[name], field, precision, f"{what}[{name!r}]")
    elif isinstance(slot, Tuple):
        if not isinstance(given, tuple | list) or len(given) != len(slot.items):
            raise TypeError(f"{what} must be a tuple of {len(slot.items)} items")
        for index, item in enumerate(slot.items):
            yield from to_arrays(given[index], item, precision, f"{what}[{index}]")


def to_python(value: Value, arrays: Iterator[Any]) -> Any:
    """Dicts and tuples with the structure of `value`, which hold `arrays`, one for each of its nodes."""
    if is_state(value):
        return _state_words(next(arrays))
    if isinstance(value, Fields):
        return {name: to_python(field, arrays) for name, field in value.fields.items()}
    return tuple(to_python(item, arrays) for item in value.items) if isinstance(value, Tuple) else next(arrays)


def schema_of(value: Value, precision: str, indices: Iterator[int] | None = None) -> Mapping[str, Any]:
    indices = indices or itertools.count()
    entries: dict[str, Any]
    if isinstance(value, Tensor) or is_state(value):
        shape, dtype = array_type(value, precision)
        entries = {"kind": "tensor", "index": next(indices), "dtype": dtype.name, "shape": shape}
        entries["value_type"] = value_type(value)
    elif isinstance(value, Fields):
        entries = {"kind": "record", "fields": named_schemas(value.fields, precision, indices)}
        entries |= {"kind": "table", "rows": value.rows} if isinstance(value, Table) else {}
    else:
        assert isinstance(value, Tuple)
        entries = {"kind": "tuple", "items": tuple(schema_of(item, precision, indices) for item in value.items)}
    return MappingProxyType(entries)


def named_schemas(values: Mapping[str, Value], precision: str, indices: Iterator[int]) -> tuple[Mapping[str, Any], ...]:
    return tuple(
        MappingProxyType({"name": name, "value": schema_of(value, precision, indices)})
        for name, value in values.items()
    )


def schema_text(schema: Mapping[str, Any]) -> str:
    if schema["kind"] == "tensor":
        return f"{schema['dtype']}[{','.join(map(str, schema['shape']))}]"
    if schema["kind"] == "tuple":
        return f"({', '.join(map(schema_text, schema['items']))})"
    prefix = f"table[{schema['rows']}]" if schema["kind"] == "table" else ""
    return f"{prefix}{{{fields_text(schema['fields'])}}}"


def fields_text(fields: tuple[Mapping[str, Any], ...]) -> str:
    return ", ".join(f"{field['name']}: {schema_text(field['value'])}" for field in fields)
