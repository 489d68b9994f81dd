"""`load_data`: one value from a file, with the type and shape of a declared set."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from flatppl.errors import CompilationError, quoted, suggestion
from flatppl.values.data import Value
from flatppl.values.membership import from_python, require_member
from flatppl.values.sets import ArraySet, RecordSet, Set

_READERS: dict[str, Callable[[bytes], Any]] = {".json": json.loads}


def _select(content: Any, wanted: Set, what: str) -> Any:
    """The fields and the first entries that a set asks for."""
    if isinstance(content, list) and content and all(isinstance(row, Mapping) for row in content):
        content = {key: [row.get(key) for row in content] for key in content[0]}
    if isinstance(wanted, RecordSet):
        for name in wanted.fields:
            if not isinstance(content, Mapping) or name not in content:
                raise CompilationError(
                    f"{what} has no field `{name}`{suggestion(name, content if isinstance(content, Mapping) else ())}"
                )
        return {name: _select(content[name], part, f"`{name}` of {what}") for name, part in wanted.fields.items()}
    if isinstance(content, Mapping) and len(content) == 1:
        (content,) = content.values()
    if isinstance(wanted, ArraySet) and wanted.shape and isinstance(content, list | np.ndarray):
        return content[: wanted.shape[0]]
    return content


def load_data(path: str, read: Callable[[str], bytes], wanted: Set) -> Value:
    wanted.template(path)
    suffix = PurePosixPath(path).suffix.lower()
    if suffix not in _READERS:
        raise CompilationError(f"`load_data` reads {quoted(_READERS)} files, not `{path}`")
    try:
        value = from_python(_select(_READERS[suffix](read(path)), wanted, f"`{path}`"), f"`{path}`")
    except (TypeError, ValueError) as error:
        raise CompilationError(f"cannot read `{path}`: {error}") from None
    return require_member(value, wanted, f"`{path}`", whole_reals=True)
