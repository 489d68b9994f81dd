"""Errors in a model, with the place in its source."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from types import TracebackType
from typing import Any, NamedTuple
lazy import difflib

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_EXCERPT_WIDTH = 160


class Location(NamedTuple):
    """One-based, with columns counted in characters."""

    source: str
    line: int
    column: int


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str
    #: The sources that imported this one, outermost first.
    import_chain: tuple[str, ...] = ()

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_BREAK.finditer(self.text))]

    def line(self, number: int) -> str:
        starts = self.line_starts
        return self.text[starts[number - 1] : starts[number] if number < len(starts) else None].rstrip("\r\n")


class Span(NamedTuple):
    """A range of characters in a source. As a context manager it is the place of errors that have none."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def location(self) -> Location:
        line = bisect_right(self.source.line_starts, self.start)
        return Location(self.source.name, line, self.start - self.source.line_starts[line - 1] + 1)

    @property
    def bytes(self) -> tuple[int, int]:
        if self.source.text.isascii():
            return self.start, self.end
        start = len(self.source.text[: self.start].encode(errors="replace"))
        return start, start + len(self.text.encode(errors="replace"))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            return
        if isinstance(error, CompilationError) and error.place is None:
            error.place = self
        elif isinstance(error, RecursionError):
            raise CompilationError("functions or measures are nested too deeply here", self) from None
        elif isinstance(error, MemoryError):
            raise CompilationError("there is not enough memory for the arrays here", self) from None


class CompilationError(Exception):
    """A model that is not valid FlatPPL, or a query on it that cannot be answered."""

    default_stage = "infer"
    posterior_updates: tuple[()] = ()

    def __init__(self, message: str, place: Span | None = None, stage: str | None = None, source: str = "<flatppl>"):
        super().__init__(message)
        self.message, self.place, self.stage, self._source = message, place, stage or self.default_stage, source

    @property
    def source(self) -> str:
        return self.place.source.name if self.place else self._source

    @property
    def span(self) -> tuple[int, int] | None:
        return self.place.bytes if self.place else None

    @property
    def location(self) -> Location | None:
        return self.place.location if self.place else None

    @property
    def excerpt(self) -> str | None:
        return self.place.source.line(self.place.location.line) if self.place else None

    @property
    def import_chain(self) -> tuple[str, ...]:
        return self.place.source.import_chain if self.place else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.place, self.stage, self._source)

    def __str__(self) -> str:
        if self.place is None:
            return f"{self.source}: {self.stage}: {self.message}"
        _, line, column = self.place.location
        first = max(0, column - _EXCERPT_WIDTH)
        excerpt = (self.excerpt or "")[first : column + _EXCERPT_WIDTH]
        margin = re.sub(r"[^\t]", " ", excerpt[: column - 1 - first])
        carets = "^" * max(1, min(self.place.end - self.place.start, len(excerpt) - len(margin)))
        return f"{self.source}:{line}:{column}: {self.stage}: {self.message}\n    {excerpt}\n    {margin}{carets}"


class Deferred(CompilationError):
    """An error only for a query that needs the binding: the module itself is valid."""

    default_stage = "lower"


class Refusal(Deferred):
    """No rule gives what was asked for, such as the density of a singular law."""


class Unknown(Deferred):
    """A value that must be known before the program runs, such as a size, is not."""


class MissingFile(Deferred):
    """A file cannot be read. A data file is not missed until its value is needed."""

    default_stage = "load"


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    known = {candidate.lower(): candidate for candidate in candidates}
    close = difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.7)
    return f"; did you mean `{known[close[0]]}`?" if close else ""


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
