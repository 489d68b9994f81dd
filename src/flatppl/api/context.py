"""Where modules and the files that they load come from."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from flatppl import limits
from flatppl.errors import CompilationError, Source
from flatppl.graph.nodes import ModuleGraph, Node
from flatppl.graph.special_forms import build_module

if TYPE_CHECKING:
    from flatppl.api.module import Module

_MOST_NESTED_IMPORTS = 32


class Context:
    """Keeps the first content that it read of each file, so that its modules agree with one another."""

    def __init__(self) -> None:
        self._contents: dict[Path, bytes] = {}

    def read(self, path: Path) -> bytes:
        key = path.resolve()
        if key not in self._contents:
            try:
                self._contents[key] = path.read_bytes()
            except OSError as error:
                raise CompilationError(
                    f"cannot read `{path}`: {error.strerror}", stage="load", source=str(path)
                ) from None
        return self._contents[key]

    def source(self, path: Path, import_chain: tuple[str, ...] = ()) -> tuple[Source, Path]:
        """The text of a module, and the folder that its own paths start from."""
        path = path / "main.flatppl" if path.is_dir() else path
        if path.is_file() and path.stat().st_size > 4 * limits.SOURCE_CHARACTERS:
            raise CompilationError(
                f"the file is past the limit of {limits.SOURCE_CHARACTERS:,} characters", None, "load", str(path)
            )
        try:
            return Source(str(path), self.read(path).decode("utf-8-sig"), import_chain), path.parent
        except UnicodeDecodeError as error:
            raise CompilationError(
                f"the file is not UTF-8 text (byte {error.start + 1}); save it as UTF-8", None, "load", str(path)
            ) from None

    def load(self, path: str | os.PathLike[str]) -> Module:
        """The module in a `.flatppl` file, or in the `main.flatppl` of a folder."""
        from flatppl.api.module import Module

        source, folder = self.source(Path(path))
        return Module.parse(source, Imports(self, folder, (source.name,)))


@dataclass
class Imports:
    """What one module can load."""

    context: Context
    folder: Path
    chain: tuple[str, ...]
    #: Loads of one file with the same substitutions are one module.
    loaded: dict[object, ModuleGraph] = field(default_factory=dict)

    def read(self, path: str) -> bytes:
        return self.context.read(self.folder / path)

    def module(self, path: str, substitutions: Mapping[str, Node]) -> ModuleGraph:
        source, folder = self.context.source(self.folder / path, self.chain)
        place = Path(source.name).resolve()
        if place in (Path(name).resolve() for name in self.chain) or len(self.chain) > _MOST_NESTED_IMPORTS:
            raise CompilationError(f"modules load one another in a cycle: {' -> '.join((*self.chain, source.name))}")
        key = place, frozenset(substitutions.items())
        if key not in self.loaded:
            imports = Imports(self.context, folder, (*self.chain, source.name), self.loaded)
            self.loaded[key] = build_module(source, imports, substitutions)
        return self.loaded[key]
