"""Errors in a model, with the place in its source."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple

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
        lines = _LINE_BREAK.split(self.source.text[: self.start])
        return Location(self.source.name, len(lines), len(lines[-1]) + 1)

    @property
    def bytes(self) -> tuple[int, int]:
        start = len(self.source.text[: self.start].encode(errors="replace"))
        return start, start + len(self.text.encode(errors="replace"))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, CompilationError) and error.place is None:
            error.place = self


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
        return _LINE_BREAK.split(self.place.source.text)[self.place.location.line - 1] if self.place else None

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


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    known = {candidate.lower(): candidate for candidate in candidates}
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
    return f"; did you mean `{known[close[0]]}`?" if close else ""


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
