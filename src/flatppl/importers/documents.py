"""Reads JSON files, and checks their parts with errors that give the JSON path."""

from __future__ import annotations

import gc
import gzip
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from flatppl import limits
from flatppl.errors import CompilationError

#: JSON text, a path, or an open stream.
JsonSource = str | os.PathLike[str] | IO[str] | IO[bytes]
_MOST_BYTES = 16 * limits.SOURCE_CHARACTERS
_WORDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}


class Document(NamedTuple):
    name: str
    #: The stage of its errors.
    format: str


@dataclass(slots=True)
class Json:
    """A part of a document, and the way to it."""

    value: Any
    document: Document
    parent: Json | None = None
    key: str | int = ""

    @property
    def path(self) -> str:
        if self.parent is None:
            return "$"
        plain = isinstance(self.key, str) and self.key.isidentifier()
        return self.parent.path + (f".{self.key}" if plain else f"[{json.dumps(self.key)}]")

    def error(self, message: str) -> CompilationError:
        return CompilationError(f"{self.path}: {message}", stage=self.document.format, source=self.document.name)

    def expected(self, what: str) -> CompilationError:
        found = _WORDS[type(self.value)] if isinstance(self.value, dict | list) else json.dumps(self.value)[:40]
        return self.error(f"expected {what}, found {found}")

    def of(self, kind: type) -> Any:
        if type(self.value) is not kind:
            raise self.expected(_WORDS[kind])
        return self.value

    def __contains__(self, key: str) -> bool:
        return key in self.of(dict)

    def __getitem__(self, key: str | int) -> Json:
        if isinstance(key, str) and key not in self:
            raise self.error(f"the field `{key}` is missing")
        return Json(self.value[key], self.document, self, key)

    def get(self, key: str, default: Any) -> Json:
        return Json(self.of(dict).get(key, default), self.document, self, key)

    def first_of(self, *keys: str) -> Json:
        """A field that has several spellings."""
        return self[next((key for key in keys if key in self), keys[0])]

    def __iter__(self) -> Iterator[Json]:
        return (Json(item, self.document, self, index) for index, item in enumerate(self.of(list)))

    def items(self, length: int | None = None) -> list[Json]:
        """The elements of a list that is not empty."""
        if length is not None and len(self.of(list)) != length:
            raise self.error(f"expected {length} {'value' if length == 1 else 'values'}, found {len(self.value)}")
        if not self.of(list):
            raise self.error("this list is empty")
        return list(self)

    def by_name(self) -> dict[str, Json]:
        named: dict[str, Json] = {}
        for item in self:
            if named.setdefault(name := item["name"].text, item) is not item:
                raise item.error(f"the name `{name}` is already used by {named[name].path}")
        return named

    @property
    def text(self) -> str:
        text: str = self.of(str)
        return text

    @property
    def number(self) -> float:
        if type(self.value) not in (int, float) or not abs(self.value) < 1e308:
            raise self.expected("a finite number")
        return float(self.value)

    @property
    def bound(self) -> float:
        """A number, which may be infinite."""
        return float(self.value) if type(self.value) is float and not math.isnan(self.value) else self.number

    def numbers(self, length: int | None = None) -> np.ndarray:
        shape = (len(self.of(list)) if length is None else length,)
        return as_array(self.value or None, shape, lambda: [item.number for item in self.items(length)])

    def require(self, holds: Any, what: str) -> None:
        """Refuses this number, or the first element of this list, for which `holds` is false."""
        if not np.all(holds):
            raise (self[int(np.argmin(holds))] if isinstance(self.value, list) else self).expected(what)


def as_array(values: Any, shape: tuple[int, ...], one_by_one: Callable[[], Sequence[Any]]) -> np.ndarray:
    """Finite numbers of a known shape, checked at once. If that fails, `one_by_one` finds the fault."""
    try:
        array = np.array(values)
        if array.shape == shape and array.dtype.kind in "if" and np.isfinite(array).all():
            return array.astype(float, copy=False)
    except ValueError:  # ragged
        pass
    return np.array(one_by_one(), float).reshape(shape)


def read(source: JsonSource, format: str, name: str | None = None) -> Json:
    """The document in JSON text, a file or a stream; the last two may be gzipped."""
    is_text = isinstance(source, str) and source.lstrip("\ufeff \t\r\n")[:1] in ("{", "[")
    is_path = not is_text and isinstance(source, str | os.PathLike)
    if not (is_text or is_path or hasattr(source, "read")):
        hint = "; pass json.dumps(spec)" if isinstance(source, dict) else ""
        raise TypeError(f"source must be JSON text, a path or an open stream, not {type(source).__name__}{hint}")
    given: Any = source
    label = os.fspath(given) if is_path else getattr(source, "name", None)
    document = Document(name or (label if isinstance(label, str) and label else f"<{format}>"), format)
    try:
        return Json(_parsed(_decoded(given if is_text else _content(given, is_path))), document)
    except json.JSONDecodeError as error:
        message = f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
    except UnicodeDecodeError as error:
        message = f"the file is not UTF-8 text (byte {error.start + 1})"
    except RecursionError:
        message = "the JSON is nested too deeply"
    except (OSError, EOFError, ValueError, zlib.error) as error:
        message = f"cannot read the file: {getattr(error, 'strerror', None) or error}"
    raise CompilationError(message, stage=format, source=document.name)


def _parsed(text: str) -> Any:
    was_enabled = gc.isenabled()
    gc.disable()  # JSON has no cycles, and looking for them doubles the time
    try:
        return json.loads(text)
    finally:
        if was_enabled:
            gc.enable()


def _content(source: Any, is_path: bool) -> str | bytes:
    if is_path and Path(source).stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is past the limit of {_MOST_BYTES:,} bytes")
    content: str | bytes = Path(source).read_bytes() if is_path else source.read()
    if isinstance(content, bytes) and content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it is past the limit of {_MOST_BYTES:,} bytes")
    return content


def _decoded(content: str | bytes) -> str:
    return content.decode("utf-8-sig") if isinstance(content, bytes) else content.removeprefix("\ufeff")
