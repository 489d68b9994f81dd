"""`Unit`: all that a module is made from. It is what a registry holds, a bundle stores and a pickle carries."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from flatppl import limits
from flatppl.api.literals import written
from flatppl.api.places import Place
from flatppl.errors import MissingFile
from flatppl.graph.nodes import Load
from flatppl.values.data import Text, Value


class Signature(NamedTuple):
    """The range of the `inputs` statement, and for each name in it, the binding that declares that input."""

    start: int
    end: int
    declared_as: dict[str, str]


@dataclass(eq=False)
class Unit:
    name: str
    text: str
    #: Where its relative paths start from.
    place: Place
    #: The folder of the registry that its relative paths start from.
    registry_folder: str = ""
    #: The values that `Module.set` gave its externals.
    constants: Mapping[str, Value] = field(default_factory=dict)
    #: What its paths have led to so far.
    modules: dict[str, Unit] = field(default_factory=dict)
    data: dict[str, bytes] = field(default_factory=dict)
    #: These are known once it has been built. `externals` has the range of text that declares each.
    loads: list[Load] = field(default_factory=list)
    externals: dict[str, tuple[int, int]] = field(default_factory=dict)
    signature: Signature | None = None

    def read(self, path: str, read: Callable[[Place, int], bytes] = lambda place, limit: place.read(limit)) -> bytes:
        """The content of a data file."""
        if path not in self.data:
            self.data[path] = read(self.place.follow(path), limits.DATA_FILE_BYTES)
        return self.data[path]

    def rewritten(self, new_path: Callable[[Load], str | None]) -> str:
        """The text with the bound values written in, and with each path for which there is a new one replaced."""
        edits = {self.externals[name]: written(value) for name, value in self.constants.items()}
        if self.signature is not None:
            start, end, declared_as = self.signature
            left = [name for name, declared in declared_as.items() if declared not in self.constants]
            if len(left) < len(declared_as):  # with none left, a discard keeps any doc comment attached
                edits[start, end] = f"inputs = ({', '.join(left)})" if left else "_ = 0"
        for load in self.loads:
            if (path := new_path(load)) not in (None, load.path):
                edits[load.start, load.end] = written(Text(str(path)))
        pieces, done = [], 0
        for (start, end), new in sorted(edits.items()):
            if start >= done:  # otherwise it is part of a declaration that has been replaced
                pieces += [self.text[done:start], new]
                done = end
        return "".join([*pieces, self.text[done:]])

    @cached_property
    def digest(self) -> str:
        """Equal for equal content, wherever the files are."""

        def content_of(load: Load) -> str | None:
            if load.path is None:
                return None
            if load.is_module:
                return self.modules[load.path].digest
            try:
                return _digest(self.read(load.path))
            except MissingFile:
                return None

        text = self.rewritten(content_of)
        if any(load.path is None for load in self.loads):
            text += "".join(_digest(content) for _, content in sorted(self.data.items()))
        return _digest(text.encode(errors="surrogatepass"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
