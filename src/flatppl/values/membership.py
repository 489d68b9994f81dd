"""Takes values from outside the model, and checks them against their declared sets."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError, quoted
from flatppl.program import Kind
from flatppl.values.data import KIND_NAMES, Fields, Items, Record, Tensor, Text, Tuple, Value, expect, tensor
from flatppl.values.sets import NAMED_SETS, ArraySet, Box, Constrained, RecordSet, Set


def is_frame(value: Any) -> bool:
    return hasattr(value, "__dataframe__") or (
        hasattr(value, "__arrow_c_stream__") and (hasattr(value, "columns") or hasattr(value, "schema"))
    )


def frame_columns(frame: Any) -> dict[str, Any]:
    """The columns of a pandas, Polars or Arrow table."""
    import narwhals

    try:
        table = narwhals.from_native(frame, eager_only=True, pass_through=True)
        if table is frame:
            table = narwhals.from_arrow(frame, backend="polars")
    except narwhals.exceptions.DuplicateError as error:
        raise ValueError(f"the table has repeated column names: {error}") from None
    for column in table.iter_columns():
        if column.null_count():
            raise ValueError(f"the column `{column.name}` has no value in row {column.is_null().arg_true()[0] + 1}")
    nested = (narwhals.List, narwhals.Array, narwhals.Struct, narwhals.Object)
    return {str(c.name): c.to_list() if c.dtype in nested else c.to_numpy() for c in table.iter_columns()}


def from_python(value: Any, what: str) -> Value:
    """A copy of a Python value as a FlatPPL value. Raises `TypeError` or `ValueError`."""
    if isinstance(value, Value):
        return value
    if isinstance(value, str):
        return Text(value)
    if isinstance(value, tuple):
        return Tuple(tuple(from_python(item, what) for item in value))
    if is_frame(value):
        value = frame_columns(value)
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        value = {key: [row[key] for row in value] for key in value[0]}
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"the keys of {what} must be strings")
        return Record({key: from_python(item, f"`{key}` of {what}") for key, item in value.items()})
    try:
        array = np.array(value)
    except ValueError:
        raise TypeError(f"the rows of {what} differ in length") from None
    if array.dtype.kind == "U" and array.ndim == 1 and all(isinstance(item, str) for item in value):
        return Items(tuple(Text(str(item)) for item in array))
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{what} must hold numbers, not values of type {array.dtype if array.ndim else type(value).__name__}"
        )
    if array.dtype.kind == "u" and array.size and array.max() >= 2**63:
        raise ValueError(f"{what} holds an integer that does not fit in 64 bits")
    if np.ma.is_masked(value) or (array.dtype.kind in "fc" and array.size and math.isnan(abs(array.min()))):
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
    if node.kind == Kind.COMPLEX and declared.kind < Kind.COMPLEX:
        raise CompilationError(f"{what} cannot be complex")
    return Tensor(P.cast(node, declared.kind), declared.levels)
