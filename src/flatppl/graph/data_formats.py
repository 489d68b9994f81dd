"""The file formats of `load_data`. A reader gives nested dicts, lists, arrays and columns, or raises `ValueError`."""

from __future__ import annotations

import io
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
lazy import polars

from flatppl.errors import CompilationError

_TENSOR_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign.upper()}{bits}": f"<{sign}{bits // 8}" for sign in "iu" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Column:
    """A Polars series. Only the rows that a set asks for have to hold numbers."""

    series: Any

    def first(self, rows: int, what: str) -> Any:
        given = self.series.head(rows)
        values = given
        if given.dtype == polars.String:
            cells = given.str.strip_chars()
            flags = cells.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)
            readings = (cells.cast(polars.Int64, strict=False), flags, cells.cast(polars.Float64, strict=False))
            values = next((reading for reading in readings if not reading.null_count()), readings[-1])
        if values.null_count():
            row = values.is_null().arg_true()[0]
            fault = f'is "{given[row][:40]}", which is not a number,' if given[row] else "has no value"
            raise CompilationError(f"{what} {fault} in row {row + 1}")
        if values.dtype.is_decimal():
            values = values.cast(polars.Float64)
        return values.to_numpy() if values.dtype.is_numeric() else values.to_list()


def _columns(frame: Any) -> dict[str, Any]:
    return {
        series.name: _columns(series.struct.unnest()) if series.dtype == polars.Struct else Column(series)
        for series in frame.iter_columns()
    }


def _frame(read: Callable[[Any], Any]) -> Any:
    try:
        return read(polars)
    except (polars.exceptions.PolarsError, polars.exceptions.PanicException, OSError) as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the name `{name}` occurs twice")
        fields[name] = value
    return fields


def _json(content: bytes) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_distinct)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _lines(content: bytes) -> bytes:
    """Without a byte order mark, comments, or blank lines at either end."""
    text = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return (re.sub(rb"(?m)^[ \t]*#.*\n?", b"", text) if b"#" in text else text).strip()


def _delimited(text: bytes, separator: str) -> dict[str, Any]:
    text = re.sub(rb"\n\s*\n", b"\n", text)
    frame = _frame(lambda polars: polars.read_csv(text, separator=separator, has_header=False, infer_schema=False))
    named = [(series[0].strip(), Column(series[1:])) for series in frame.iter_columns() if series[0]]
    return _distinct(named)


def _csv(content: bytes) -> Any:
    text = _lines(content)
    if b"," not in text and (gap := re.search(rb"\n\s*\n", text)):  # a spreadsheet writes an empty cell like this
        raise ValueError(f"row {text.count(bytes([10]), 0, gap.start()) + 1} has no value")
    return _delimited(text, ",")


def _wsv(content: bytes) -> Any:
    rows = [row for line in _lines(content).split(b"\n") if (row := line.split())]
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {index} has {len(row)} values, but there are {len(rows[0])} columns")
    return _delimited(b"\n".join(map(b"\t".join, rows)), "\t")


def _arrow(content: bytes) -> Any:
    is_file = content.startswith(b"ARROW1")
    return _columns(
        _frame(lambda polars: (polars.read_ipc if is_file else polars.read_ipc_stream)(io.BytesIO(content)))
    )


def _tensor(key: str, entry: Any, buffer: memoryview) -> Any:
    try:
        dtype, shape, (start, end) = np.dtype(_TENSOR_TYPES[entry["dtype"]]), entry["shape"], entry["data_offsets"]
        if not 0 <= start <= end <= len(buffer) or math.prod(shape) * dtype.itemsize != end - start:
            raise ValueError
        array = np.frombuffer(buffer[start:end], dtype).reshape(shape)
    except KeyError, TypeError, ValueError:
        raise ValueError(f"the tensor `{key}` has an unknown type, or a shape that does not fit its bytes") from None
    return (array.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else array


def _safetensors(content: bytes) -> Any:
    start = 8 + int.from_bytes(content[:8], "little")
    if start > len(content) or not isinstance(header := _json(content[8:start]), dict):
        raise ValueError("it has no safetensors header")
    header.pop("__metadata__", None)
    root: dict[str, Any] = {}
    for key, entry in header.items():
        *parents, leaf = path = key.strip(".").split(".")
        level = root
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not all(path) or not isinstance(level, dict) or leaf in level:
            raise ValueError(f"the key `{key}` has an empty part, is repeated, or is both a tensor and a prefix")
        level[leaf] = _tensor(key, entry, memoryview(content)[start:])
    return root


_BY_SUFFIX = {
    ".json": _json,
    ".csv": _csv,
    ".wsv": _wsv,
    ".arrow": _arrow,
    ".arrows": _arrow,
    ".safetensors": _safetensors,
}
#: Checking a module and lowering it both read its files, so the last ones are kept.
READERS: dict[str, Callable[[bytes], Any]] = {suffix: lru_cache(2)(read) for suffix, read in _BY_SUFFIX.items()}
