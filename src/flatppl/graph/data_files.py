"""`load_data`: one value from a file, with the type and shape of a declared set."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flatppl.errors import CompilationError, quoted, suggestion
from flatppl.graph.data_formats import READERS, Column
from flatppl.values.data import Value
from flatppl.values.membership import from_python, require_member
from flatppl.values.sets import ArraySet, RecordSet, Set


def _field(content: Any, name: str, what: str, rows: int | None) -> Any:
    """One field of an object, or of each of the first `rows` in an array of objects."""
    if isinstance(content, list) and content and isinstance(content[0], Mapping):
        return [_field(row, name, f"row {index + 1} of {what}", None) for index, row in enumerate(content[:rows])]
    if not isinstance(content, Mapping) or name not in content:
        names = list(content) if isinstance(content, Mapping) else []
        present = f": it has {quoted(names[:12])}" if names else ""
        raise CompilationError(f"{what} has no field `{name}`{present}{suggestion(name, names)}")
    return content[name]


def _rows(wanted: Set) -> int | None:
    """How many entries a set asks for along its first axis."""
    if isinstance(wanted, RecordSet):
        lengths = [_rows(field) for field in wanted.fields.values()]
        return None if None in lengths else max(filter(None, lengths), default=0)
    return wanted.shape[0] if isinstance(wanted, ArraySet) and wanted.shape else None


def _select(content: Any, wanted: Set, what: str) -> Any:
    """The fields and the first entries that a set asks for."""
    if isinstance(wanted, RecordSet):
        return {
            name: _select(_field(content, name, what, _rows(part)), part, f"`{name}` of {what}")
            for name, part in wanted.fields.items()
        }
    rows = _rows(wanted)
    if isinstance(content, list) and content and isinstance(content[0], Mapping) and len(content[0]) == 1:
        content = _field(content, next(iter(content[0])), what, rows)
    if isinstance(content, Mapping):
        if len(content) != 1:
            raise CompilationError(f"{what} has the fields {quoted(content)}; name those to read with `cartprod`")
        ((name, only),) = content.items()
        return _select(only, wanted, f"`{name}` of {what}")
    if isinstance(content, Column):
        values = content.first(1 if rows is None else rows, what)
        content = values[0] if rows is None and len(values) else values
    if rows is None or not (isinstance(content, list) or np.ndim(content)):
        return content
    if len(content) < rows:
        raise CompilationError(f"{what} ends after row {len(content)}, but its set asks for {rows} rows")
    return content[:rows]


def load_data(path: str, read: Callable[[str], bytes], wanted: Set) -> Value:
    wanted.template(path)  # a set with no shape has nothing to read
    name = re.split("[?#]", path)[0] if "://" in path else path
    suffix = "." + name.rpartition(".")[2].lower()
    if suffix not in READERS:
        raise CompilationError(f"`load_data` reads {quoted(READERS)} files, not `{path}`")
    content = read(path)
    try:
        parsed = READERS[suffix](content)
    except ValueError as error:
        raise CompilationError(f"cannot read `{path}`: {error}") from None
    try:
        value = from_python(_select(parsed, wanted, f"`{path}`"), f"`{path}`")
    except (TypeError, ValueError) as error:
        raise CompilationError(str(error)) from None
    return require_member(value, wanted, f"`{path}`", whole_reals=suffix != ".safetensors")
