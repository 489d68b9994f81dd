"""Writes FlatPPL text. Whatever comes from a file enters it as a number, an escaped string or a cleaned name."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flatppl.api.context import Context
from flatppl.api.literals import written
from flatppl.api.module import Module
from flatppl.builtins import BASE
from flatppl.importers.imported import ImportedModule, Line
from flatppl.settings import RECORD_NAME, Settings, settings_from
from flatppl.values.data import Text
from flatppl.values.functions import Function

_RESERVED = {
    "true",
    "false",
    "in",
    "all",
    "only",
    "self",
    "base",
    "inputs",
    "outputs",
    "flatppl_compat",
    "fn",
    "record",
}
_CONSTANTS = {name for name, value in BASE.items() if not isinstance(value, Function)}
_VALID = re.compile(r"[A-Za-z]\w*|_[A-Za-z](\w*[A-Za-z0-9])?|__[A-Za-z0-9]\w*", re.ASCII)
_MODULES = {"particle-physics": "hepphys", "polynomials": "poly", "special-functions": "specfun"}
_WIDTH = 110


def is_identifier(name: str) -> bool:
    return bool(_VALID.fullmatch(name)) and name not in _RESERVED and name not in _CONSTANTS


def literal(value: Any) -> str:
    """A string, a number, a boolean, a vector of these, or a record as a dict."""
    if isinstance(value, str):
        return written(Text(value.encode(errors="replace").decode()))  # JSON allows lone surrogates, and files do not
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return f"record({', '.join(f'{key} = {literal(field)}' for key, field in value.items())})"
    return repr(value).lower()  # Python spells numbers and lists as FlatPPL does, and booleans but for their case


def listed(items: Sequence[str], per_line: int | None = None) -> str:
    """Items with commas between them, on lines of their own if there are many."""
    if per_line is None:
        length = sum(map(len, items)) + 2 * len(items)
        if length < _WIDTH - 30:
            return ", ".join(items)
        per_line = max(1, len(items) * _WIDTH // length)
    return "\n" + ",\n".join(f"    {', '.join(items[at : at + per_line])}" for at in range(0, len(items), per_line))


class Writer:
    """The statements of one module, and the names that they have taken."""

    def __init__(self, origin: str) -> None:
        self._lines: list[str | Line] = [f"# Imported from {origin}.", 'flatppl_compat = "0.1"']
        self._settings: Settings | None = None
        self._taken: set[str] = set()
        self._aliases: dict[str, str] = {}

    def claim(self, wanted: str) -> str:
        """A new valid name, as close to `wanted` as can be."""
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)
        stem = stem if _VALID.fullmatch(f"{stem}_2") else f"x{stem}" if stem[:1] == "_" else f"x_{stem}"
        candidates = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        name = next(name for name in candidates if name not in self._taken and is_identifier(name))
        self._taken.add(name)
        return name

    def claim_all(self, names: Iterable[str]) -> dict[str, str]:
        """The bindings for the names of a file. Valid ones are kept, and the others changed in sorted order."""
        names = list(names)
        kept = {name for name in names if is_identifier(name)} - self._taken
        self._taken |= kept
        changed = {name: self.claim(name) for name in sorted(set(names) - kept)}
        return {name: changed.get(name, name) for name in names}

    def section(self, comment: str) -> None:
        if isinstance(last := self._lines[-1], str) and last.startswith("#"):  # nothing came of the one before
            del self._lines[-2:]
        self._lines += ["", f"# {comment}"]

    def define(self, claimed: str, expression: str) -> str:
        self._lines.append(f"{claimed} = {expression}")
        return claimed

    def bind(self, wanted: str, expression: str) -> str:
        return self.define(self.claim(wanted), expression)

    def aside(self, wanted: str, expression: str) -> None:
        """Binds what no other binding uses, and few fits do."""
        name = self.claim(wanted)
        self._lines.append(Line(name, partial(str, f"{name} = {expression}")))

    def table(self, wanted: str, values: Any) -> str:
        """Binds a vector or a matrix of finite numbers."""
        name, values = self.claim(wanted), np.asarray(values)
        elements = self.call("cartpow", "reals" if values.dtype.kind == "f" else "integers", literal([*values.shape]))
        printed = partial(_printed_table, name, values, self.builtin("array"))
        self._lines.append(Line(name, printed, f"{name} = {self.call('external', elements)}", values))
        return name

    def builtin(self, name: str) -> str:
        """A member of the base module, which a name of the file may hide."""
        return f"base.{name}" if name in self._taken else name

    def call(self, name: str, *args: str) -> str:
        return f"{self.builtin(name)}({', '.join(args)})"

    def each(self, name: str, *args: str) -> str:
        """A call for each element."""
        return f"{self.builtin(name)}.({', '.join(args)})"

    def member(self, name: str, module: str = "particle-physics") -> str:
        """A member of a standard module."""
        if module not in self._aliases:
            self._aliases[module] = self.claim(_MODULES[module])
            loaded = self.call("standard_module", literal(module), '"0.1"')
            self._lines.insert(2, f"{self._aliases[module]} = {loaded}")
        return f"{self._aliases[module]}.{name}"

    def joined(self, scalars: Sequence[str], vectors: Sequence[str]) -> str:
        """One vector of them all."""
        parts = [f"[{listed(scalars)}]"] * bool(scalars) + list(vectors)
        if len(parts) == 1:
            return parts[0]
        return self.call("cat", *parts[: bool(scalars)], listed(vectors))

    def likelihood(self, measure: str, observed: str) -> str:
        return self.call("likelihoodof", self.call("functionof", measure), observed)

    def joint(self, likelihoods: Sequence[str]) -> str:
        return likelihoods[0] if len(likelihoods) == 1 else self.call("joint_likelihood", listed(likelihoods))

    def settings(self, title: str | None, record: dict[str, Any]) -> None:
        """Binds a settings record. Fields that are None or empty are left out."""
        name = self.claim(RECORD_NAME if title is None else f"{RECORD_NAME}_{title}")
        record = {key: value for key, value in {"name": title, **record}.items() if value not in (None, {})}
        self._lines.append(Line(name, partial(_printed_settings, name, record)))
        if record["selected"]:
            self._settings = settings_from(record)

    def module(self, name: str, context: Context | None) -> Module:
        return ImportedModule(name, self._lines, self._settings, context or Context())


def _printed_table(name: str, values: np.ndarray, array: str) -> str:
    numbers = list(map(repr, values.ravel().tolist()))
    if values.ndim == 1:
        return f"{name} = [{listed(numbers)}]"
    return f"{name} = {array}([{listed(numbers, values.shape[1])}], {[*values.shape]}, [1, 2])"


def _printed_settings(name: str, record: dict[str, Any]) -> str:
    """With a line for each parameter and each channel."""

    def field(key: str, value: Any) -> str:
        if not isinstance(value, dict):
            return f"{key} = {literal(value)}"
        entries = ",".join(f"\n        {binding} = {literal(entry)}" for binding, entry in value.items())
        return f"{key} = record({entries})"

    return f"{name} = record({listed([field(key, value) for key, value in record.items()], 1)})"
