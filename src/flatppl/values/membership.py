"""Takes values from outside the model, and checks them against their declared sets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import narwhals
lazy import polars

from flatppl import limits
from flatppl import program as P
from flatppl.errors import CompilationError, quoted
from flatppl.program import Kind
from flatppl.values.data import (
    KIND_NAMES,
    Fields,
    Items,
    Record,
    Table,
    Tensor,
    Text,
    Tuple,
    Value,
    expect,
    length_of,
    tensor,
)
from flatppl.values.sets import NAMED_SETS, ArraySet, Box, Constrained, RecordSet, Set


def is_frame(value: Any) -> bool:
    kind = type(value)
    is_arrow = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    return hasattr(kind, "__dataframe__") or (is_arrow and not hasattr(kind, "__array__")) or hasattr(kind, "columns")


def _through_protocol(frame: Any) -> Any:
    """A Polars table from any producer of Arrow's C interface, or of the interchange protocol."""
    try:
        if hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "__arrow_c_array__"):
            return polars.DataFrame(frame)
        from pyarrow.interchange import from_dataframe

        return polars.DataFrame(from_dataframe(frame))
    except polars.exceptions.DuplicateError as error:
        raise ValueError(f"the table has repeated column names: {error}") from None


def frame_columns(frame: Any) -> dict[str, Any]:
    """The columns of a pandas, Polars or Arrow table."""
    try:
        table = narwhals.from_native(frame, eager_only=True, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise ValueError(f"the table has repeated column names: {error}") from None
    if table is frame:
        table = narwhals.from_native(_through_protocol(frame), eager_only=True)
    for column in table.iter_columns():
        if column.null_count():
            raise ValueError(f"the column `{column.name}` has no value in row {column.is_null().arg_true()[0] + 1}")
    nested = (narwhals.List, narwhals.Array, narwhals.Struct, narwhals.Object)
    return {str(c.name): c.to_list() if c.dtype in nested else c.to_numpy() for c in table.iter_columns()}


def _as_table(columns: Value) -> Value:
    return (
        Table({name: _as_table(part) for name, part in columns.fields.items()})
        if isinstance(columns, Fields)
        else columns
    )


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float | complex | np.number | np.bool_)


def _array(value: Any, what: str) -> Any:
    try:
        array = np.array(value)
    except ValueError:
        raise TypeError(f"the rows of {what} differ in length or are nested too deeply") from None
    if array.dtype.name == "bfloat16":
        return array.astype(float)
    if array.dtype.kind in "biufc":
        return array
    items = np.array(value, object)
    if array.dtype.kind == "O" and all(map(_is_number, items.flat)):
        array = np.array(items.tolist())
        if array.dtype.kind == "O":
            raise ValueError(f"{what} holds an integer that does not fit in 64 bits")
        return array
    if items.ndim == 1 and items.size and all(isinstance(item, str) for item in items):
        return items
    wrong = np.array([not _is_number(item) or array.dtype.kind in "mM" for item in items.flat]).reshape(items.shape)
    found = f"{items[wrong].flat[0]!r:.40}{position(wrong)}" if wrong.any() else f"values of type {array.dtype}"
    raise TypeError(f"{what} must hold numbers, not {found}")


def from_python(value: Any, what: str, depth: int = 0) -> Value:
    """A copy of a Python value as a FlatPPL value. Raises `TypeError` or `ValueError`."""
    if isinstance(value, Value):
        return value
    if depth > limits.NESTING_DEPTH:
        raise ValueError(f"a value is nested more than {limits.NESTING_DEPTH} deep, which is the limit")
    if isinstance(value, str):
        return Text(str(value))
    if isinstance(value, tuple):
        return Tuple(tuple(from_python(item, what, depth + 1) for item in value))
    if is_frame(value):
        return _as_table(from_python(frame_columns(value), what, depth + 1))
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        if odd := next((index for index, row in enumerate(value) if row.keys() != value[0].keys()), 0):
            raise TypeError(f"row {odd + 1} of {what} has other fields than row 1")
        return _as_table(from_python({key: [row[key] for row in value] for key in value[0]}, what, depth + 1))
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"the keys of {what} must be strings")
        return Record({key: from_python(item, f"`{key}` of {what}", depth + 1) for key, item in value.items()})
    array = _array(value, what)
    if array.dtype.kind == "O":
        return Items(tuple(Text(str(item)) for item in array))
    if array.dtype.kind == "u" and array.size and array.max() >= 2**63:
        raise ValueError(f"{what} holds an integer that does not fit in 64 bits")
    if np.ma.is_masked(value) or (array.dtype.kind in "fc" and np.isnan(array).any()):
        missing = np.ma.getmaskarray(value) | np.isnan(array)
        raise ValueError(f"{what} is NaN or missing{position(missing)}")
    return tensor(array)


def position(wrong: Any) -> str:
    """Where the first true element is, counted from 1."""
    index = [int(at) + 1 for at in np.argwhere(wrong)[0]]
    return "" if not index else f" in row {index[0]}" if len(index) == 1 else f" at {index}"


def set_text(values: ArraySet) -> str:
    """The set of one element, or of one constrained vector, as a model would write it."""
    if isinstance(values, Constrained):
        return f"{values.constraint}({values.shape[-1]})"
    if (
        not isinstance(values, Box)
        or values.low.value is None
        or values.high.value is None
        or values.low.shape
        or values.high.shape
    ):
        return "its declared set"
    for name, named in NAMED_SETS.items():
        if (named.low, named.high, named.kind, named.open_low) == (
            values.low,
            values.high,
            values.kind,
            np.all(values.open_low),
        ):
            return name
    return f"interval({values.low.value:g}, {values.high.value:g})"


def require_member(value: Value, declared: Set, what: str, whole_reals: bool = False) -> Value:
    """`value` with the type of `declared`. If its numbers are known, they must lie in that set.

    With `whole_reals`, as for data files, 3.0 counts as an integer and 0 and 1 as booleans.
    """
    if isinstance(declared, RecordSet):
        given = expect(value, Fields, what, "a record or a table")
        if set(given.fields) != set(declared.fields):
            raise CompilationError(f"{what} must have the fields {quoted(declared.fields)}, not {quoted(given.fields)}")
        fields = declared.fields.items()
        return declared.container(
            {key: require_member(given[key], part, f"`{key}` of {what}", whole_reals) for key, part in fields}
        )
    if not isinstance(declared, ArraySet):
        return value
    if declared.shape and isinstance(value, Items) and isinstance(value.items[0], Text):
        raise CompilationError(f'{what} must hold numbers, not text such as "{value.items[0].text[:40]}" in row 1')
    if isinstance(value, Tensor) and value.node.ndim == len(declared.shape) == 1 and value.node.shape != declared.shape:
        raise CompilationError(f"{what} has {length_of(value)} rows, but its set asks for {declared.shape[0]}")
    if isinstance(value, Tensor) and value.node.shape == (0,) and declared.shape[:1] == (0,):
        value = tensor(np.zeros(declared.shape))  # an empty list has no inner shape
    node = declared.conform(value, what).node
    if node.kind > declared.kind and node.size and not whole_reals:
        raise CompilationError(f"{what} must be {KIND_NAMES[declared.kind]}, but is {KIND_NAMES[node.kind]}")
    if node.value is not None:
        inside = declared.inside(node)
        if inside.value is not None and P.uniform_value(P.unbroadcast(inside)) != 1 and not inside.value.all():
            wrong = ~inside.value
            raise CompilationError(
                f"{what} is {node.value[wrong].flat[0]}{position(wrong)}, which is not in {set_text(declared)}"
            )
        if isinstance(declared, Constrained) and declared.constraint in ("stdsimplex", "zerosum"):
            wanted = float(declared.constraint == "stdsimplex")
            if (abs(node.value.sum(-1) - wanted) > 1e-6 * np.maximum(1, abs(node.value).sum(-1))).any():
                raise CompilationError(f"{what} must sum to {wanted:g}")
        if declared.kind == Kind.INT < node.kind and (wide := abs(node.value) >= 2.0**63).any():
            raise CompilationError(f"{what} does not fit in a 64-bit integer{position(wide)}")
    if node.kind == Kind.COMPLEX and declared.kind < Kind.COMPLEX:
        raise CompilationError(f"{what} cannot be complex")
    return Tensor(P.cast(node, declared.kind), declared.levels)


def require_subset(given: Set, declared: Set, what: str) -> None:
    """Refuses a set that is provably wider than the declared one."""
    for part, allowed in zip(given.parts(), declared.parts(), strict=False):
        is_comparable = isinstance(given, ArraySet) and part.shape == allowed.shape
        if is_comparable and isinstance(part, Box) and isinstance(allowed, Box):
            wider = P.any_of((part.low < allowed.low) | (part.high > allowed.high))
            if wider.value is not None and wider.value:
                raise CompilationError(
                    f"{what} is in {set_text(allowed)}, and cannot take a parameter in {set_text(part)}"
                )
