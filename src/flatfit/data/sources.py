"""The columns in whatever `data` is: mappings, data frames, files, or a list of them."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import polars

from flatfit.data.columns import Column
from flatfit.problems import InputError
from flatppl import limits
from flatppl.errors import suggestion
from flatppl.values.membership import is_frame
lazy from flatfit.data.delimited import read_delimited

#: The source of what was not read from a file.
IN_MEMORY = "the data"
_NAMED = re.compile(r"(\w+)=(.+)", re.DOTALL)
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def named_path(item: str | os.PathLike[str]) -> tuple[str | None, str]:
    """The two parts of "name=FILE"."""
    match = _NAMED.fullmatch(item) if isinstance(item, str) and not os.path.exists(item) else None
    return (match[1], match[2]) if match else (None, os.fspath(item))


def missing_file(path: str | os.PathLike[str]) -> InputError:
    folder = Path(path).parent
    near = suggestion(Path(path).name, os.listdir(folder) if folder.is_dir() and os.access(folder, os.R_OK) else ())
    return InputError(f"there is no file {os.fspath(path)}{near}")


def _within_limit(size: int) -> None:
    if size > limits.DATA_FILE_BYTES:
        raise ValueError(f"it is past the limit of {limits.DATA_FILE_BYTES:,} bytes for a data file")


def _npy(content: bytes) -> Any:
    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            return InputError("it holds pickled Python objects, which are never loaded; save numbers or strings")
        raise


def _npz(content: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        _within_limit(sum(member.file_size for member in members))
        if not members:
            raise ValueError("it is a ZIP archive without NumPy arrays")
        return {member.filename.removesuffix(".npy"): _npy(archive.read(member)) for member in members}


def _without_row_numbers(table: Any) -> Any:
    """pandas writes each column as an object from row numbers to values."""
    if not isinstance(table, dict) or not all(isinstance(column, dict) for column in table.values()):
        return table
    rows = {tuple(column) for column in table.values()}
    is_numbered = len(rows) == 1 and all(map(str.isdigit, *rows, strict=True))
    return {name: list(column.values()) for name, column in table.items()} if is_numbered else table


def _json(content: bytes) -> Any:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise ValueError(f"the name `{next(name for name in fields if names.count(name) > 1)}` occurs twice")
        return fields

    text = decoded(content)
    try:
        return _without_row_numbers(json.loads(text, object_pairs_hook=distinct))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
    return json.loads(
        "[" + re.sub(r"\}\s*[\r\n](?=\s*\{)", "},\n", text) + "]", object_pairs_hook=distinct
    )  # JSON Lines


def decoded(content: bytes) -> str:
    """Unicode in any of its encodings, or else what Windows writes."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="backslashreplace")


def _by_polars(reader: str) -> Callable[[bytes], Any]:
    def read(content: bytes) -> Any:
        try:
            return getattr(polars, reader)(io.BytesIO(content))
        except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
            raise ValueError(str(error).splitlines()[0]) from None

    return read


#: Binary formats go by their first bytes, whatever the file is called.
_BINARY = {
    b"\x93NUMPY": _npy,
    b"PK\x03\x04": _npz,
    b"PAR1": _by_polars("read_parquet"),
    b"ARROW1": _by_polars("read_ipc"),
}
_BINARY_SUFFIXES = (".npy", ".npz", ".parquet", ".arrow", ".feather", ".pkl", ".pickle", ".root", ".h5", ".hdf5")


def _read(path: str, wanted: Collection[str]) -> list[Column]:
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in _SPREADSHEETS:
        raise ValueError("it is a spreadsheet; save the sheet as CSV")
    _within_limit(os.path.getsize(path))
    content = Path(path).read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limits.DATA_FILE_BYTES + 1)
        _within_limit(len(content))
    if not content:
        raise ValueError("it is empty")
    for magic, reader in _BINARY.items():
        if content.startswith(magic) and (magic != b"PAR1" or content.endswith(magic)):
            return columns_in(reader(content), path)
    if suffix in _BINARY_SUFFIXES:
        raise ValueError("it is not a whole CSV, TSV, JSON, Parquet, Arrow, .npy or .npz file")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return columns_in(_json(content), path)
    return read_delimited(decoded(content), path, wanted)


def read_file(path: str | os.PathLike[str], wanted: Collection[str]) -> list[Column]:
    """`wanted` are the names that tell a text file's header from its title."""
    try:
        return _read(os.fspath(path), wanted)
    except InputError:
        raise
    except FileNotFoundError:
        raise missing_file(path) from None
    except (OSError, ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', None) or error}") from None


def is_table(value: Any) -> bool:
    """Whether it has named columns."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype.names)
    is_records = isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)
    return is_records or isinstance(value, Mapping) or is_frame(value)


def _frame_columns(frame: Any) -> list[tuple[Any, Any]]:
    if hasattr(frame, "iloc"):  # pandas, whose names may repeat, and whose index may be a column
        index = [(name, frame.index.get_level_values(name)) for name in frame.index.names if name and name not in frame]
        return [*frame.items(), *index]
    if hasattr(frame, "column_names"):
        return list(zip(frame.column_names, frame.columns, strict=True))
    table = frame.collect() if isinstance(frame, polars.LazyFrame) else polars.DataFrame(frame)
    return [(s.name, s.struct.unnest() if s.dtype == polars.Struct else s) for s in table.iter_columns()]


def columns_in(value: Any, source: str) -> list[Column]:
    """Of a table; anything else is one column without a name."""
    if not is_table(value):
        return [Column("", source, value)]
    pairs: Any
    if isinstance(value, Mapping):
        pairs = value.items()
    elif isinstance(value, np.ndarray):
        pairs = [(name, value[name]) for name in value.dtype.names or ()]
    elif isinstance(value, list):
        rows = [row if isinstance(row, Mapping) else {} for row in value]
        pairs = [(name, [row.get(name) for row in rows]) for name in {name: None for row in rows for name in row}]
    else:
        pairs = _frame_columns(value)
    return [Column(str(name), source, content) for name, content in pairs]


def parts_of(column: Column, wanted: Collection[str]) -> list[Column] | None:
    """The columns inside an item that is a table or a file. Only the caller can name a file, never another file."""
    content = column.content
    if isinstance(content, InputError):
        raise column.error(str(content))
    if isinstance(content, Parts):
        return content
    if column.source == IN_MEMORY and is_path(content):
        return read_file(content, wanted)
    if column.rows is None and is_table(content):
        return columns_in(content, f"`{column.name}` of {column.source}")
    return None


class Parts(list[Column]):
    """Columns that are one item together."""


def columns_of(data: Any, wanted: Collection[str], arrays: Collection[str]) -> list[Column]:
    """All that `data` names. A file without names is named after itself, or after the only one of `arrays`."""
    is_list = isinstance(data, list | tuple) and not _are_rows(data)
    columns: list[Column] = []
    for item in data if is_list else [data]:
        if not is_path(item):
            if not is_table(item):
                raise InputError(
                    f"`data` must be a dict, a data frame, a path, or a list of them, not {type(item).__name__}; "
                    'give a bare array a name, as in {"x": array}'
                )
            columns += columns_in(item, IN_MEMORY)
            continue
        name, path = named_path(item)
        if name is not None and name not in wanted:
            raise InputError(f"{item}: the model has no external `{name}`{suggestion(name, wanted)}")
        if name is not None and re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?|true|false", path):
            columns.append(Column(name, "the arguments", [path]))
            continue
        found = read_file(path, wanted)
        if name is None and not any(column.name for column in found):
            stem = Path(path).name.partition(".")[0]
            name = stem if stem in wanted else next(iter(arrays)) if len(arrays) == 1 else None
            if name is None:
                raise InputError(f"{path} has no column names; add a header, or name its external, as in x={path}")
        columns += found if name is None else [replace(found[0], name=name, content=Parts(found), rows=None)]
    return columns


def _are_rows(items: Any) -> bool:
    """Whether a list of dicts is one table, and not several sources: its rows share names."""
    return len(items) > 1 and all(isinstance(x, Mapping) for x in items[:2]) and bool(items[0].keys() & items[1].keys())
