"""What a result was made from, so that its report can say how to repeat it.

A call that gives a result is marked `@recorded`. While it runs, the model is noted with its data, and every
`Result` that is made keeps that record.
"""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, TypeVar, cast

Call = TypeVar("Call", bound=Callable[..., Any])
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxdict = _short.maxlist = _short.maxtuple = 40


@dataclass
class Provenance:
    #: The command line, or Python such as "fit(model, start={'a': 1}).interval('a')".
    call: str = ""
    seed: int | None = None
    #: With its data bound. A function has none.
    module: Any = None
    codings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: By label, what gives the SHA-256 of any input besides the module. Only a report calls them.
    checksums: Mapping[str, Callable[[], str]] = field(default_factory=dict)


_current: ContextVar[Provenance | None] = ContextVar("provenance", default=None)


def _shown(value: Any) -> str:
    """Plain settings as they were written; a model, data or an executor only by its type."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, dict) and len(value) <= _short.maxdict:
        return "{" + ", ".join(f"{name!r}: {_shown(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple) and len(value) <= _short.maxlist:
        return "[" + ", ".join(map(_shown, value)) + "]"
    if hasattr(type(value), "tolist") and getattr(value, "size", _short.maxlist) < _short.maxlist:
        return _shown(value.tolist())
    return _short.repr(value) if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"


@contextmanager
def recording(record: Provenance) -> Iterator[None]:
    token = _current.set(record)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Provenance | None:
    return _current.get()


def _begun(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Provenance:
    earlier = getattr(args[0], "_provenance", None) if args else None
    given = [*map(_shown, args[bool(earlier) :]), *(f"{name}={_shown(value)}" for name, value in keywords.items())]
    call = f"{function.__name__}({', '.join(given)})"
    return replace(earlier, call=f"{earlier.call}.{call}") if earlier else Provenance(call)


def recorded[Call: Callable[..., Any]](function: Call) -> Call:
    """For a function that gives a result, or a method that gives one result from another."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        record = current() or _begun(function, args, keywords)
        if record.seed is None:
            record.seed = keywords.get("seed", (function.__kwdefaults__ or {}).get("seed"))
        with recording(record):
            return function(*args, **keywords)

    return cast(Call, call)


def note_checksum(label: str, checksum: Callable[[], str]) -> None:
    if (record := current()) is not None:
        record.checksums = {**record.checksums, label: checksum}


def note_model(module: Any, codings: Mapping[str, tuple[str, ...]], before: Any = None) -> None:
    """The first model of a call is the user's own. `before` is the same model before its data were bound."""
    if (record := current()) is not None:
        record.codings = {**codings, **record.codings}
        if record.module is None or record.module is before:
            record.module = module
