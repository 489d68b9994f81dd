"""Writes a module, with all that it loads, as a ZIP bundle."""

from __future__ import annotations

import hashlib
import io
import json
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
lazy import zipfile

from flatppl import limits
from flatppl.api.places import MAIN, ArchiveFile, Place, is_absolute, leaves_root
from flatppl.api.units import Unit
from flatppl.errors import CompilationError, Source, Span
from flatppl.graph.nodes import Load

#: Maps the names of a context's registry to files of the bundle.
_NAME_MAP = "flatppl-context.json"


class _Bundle:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {_NAME_MAP: b""}
        self._paths: dict[str, str] = {}  # by digest

    def _claim(self, digest: str, folder: str, written: str) -> str:
        """A file keeps its path where that is free and inside the bundle."""
        path = posixpath.normpath(posixpath.join(folder, written))
        if is_absolute(written) or leaves_root(path) or path in self.files or "\\" in path:
            name = re.sub(r"[^\w.-]", "_", posixpath.basename(re.split("[?#]", written)[0]))
            path = f"_files/{digest[:16]}/{name}"
        self._paths[digest], self.files[path] = path, b""
        return path

    def add_data(self, content: bytes, folder: str, written: str) -> str:
        suffix = posixpath.splitext(written)[1].encode(errors="replace")  # it says how the content is read
        digest = hashlib.sha256(suffix + content).hexdigest()
        if digest not in self._paths:
            self.files[self._claim(digest, folder, written)] = content
        return self._paths[digest]

    def add_module(self, unit: Unit, folder: str, written: str) -> str:
        if unit.digest in self._paths:
            return self._paths[unit.digest]
        path = self._claim(unit.digest, folder, written if written.endswith(".flatppl") else f"{written}.flatppl")
        own_folder = posixpath.dirname(path)

        def new_path(load: Load) -> str:
            with Span(Source(unit.name, unit.text), load.start, load.end):
                if load.path is None:
                    raise CompilationError("a bundle needs this path as a string literal", stage="pack")
                if load.is_module:
                    target = self.add_module(unit.modules[load.path], own_folder, load.path)
                else:
                    target = self.add_data(unit.read(load.path), own_folder, load.path)
            return posixpath.relpath(f"/{target}", f"/{own_folder}")

        self.files[path] = unit.rewritten(new_path).encode(errors="replace")
        return path


def pack(unit: Unit, registry: Mapping[str, Unit]) -> bytes:
    bundle = _Bundle()
    bundle.add_module(unit, "", MAIN)
    if names := {name: bundle.add_module(registered, "", name) for name, registered in registry.items()}:
        bundle.files[_NAME_MAP] = json.dumps(names, indent=1).encode()
    else:
        del bundle.files[_NAME_MAP]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in bundle.files.items():
            entry = zipfile.ZipInfo(path)  # with no date, so that equal modules give equal bytes
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def registered_in(main: Place) -> dict[str, Place]:
    """The registry that the bundle of this main module was packed with."""
    if not isinstance(main, ArchiveFile) or not (file := main.beside(_NAME_MAP)).exists():
        return {}
    try:
        names = json.loads(file.read(limits.SOURCE_CHARACTERS))
    except ValueError, RecursionError:
        names = None
    if not isinstance(names, dict) or not all(isinstance(path, str) for path in names.values()):
        raise CompilationError(f"`{file}` must be a JSON object that maps names to paths", stage="load")
    return {name: main.beside(path) for name, path in names.items()}


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Writes a file whole or not at all."""
    partial = Path(path).with_name(f".{Path(path).name}.{os.getpid()}.part")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
