"""Where a file is: on disk, in a ZIP bundle or in the cache of URLs. A path leads from one place to another."""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from urllib.parse import urljoin, urlsplit
lazy import zipfile
lazy import zlib
lazy from urllib.request import url2pathname

from flatppl import limits
from flatppl.errors import CompilationError, MissingFile

MAIN = "main.flatppl"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):")  # one letter is a drive


def _refusal(message: str) -> CompilationError:
    return CompilationError(message, stage="load")


def _require_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise _refusal(f"`{name}` has {size:,} bytes, which is past the limit of {limit:,}")


def is_absolute(path: str) -> bool:
    return bool(PureWindowsPath(path).anchor or _SCHEME.match(path))


def leaves_root(path: str) -> bool:
    return is_absolute(path) or posixpath.normpath(path).split("/")[0] == ".."


class Place:
    """A file, which need not exist. `str` gives its name for messages."""

    def exists(self) -> bool:
        raise NotImplementedError

    def read(self, limit: int) -> bytes:
        raise NotImplementedError

    def beside(self, path: str) -> Place:
        """The place of a file path that is written in this file."""
        raise NotImplementedError

    def as_bundle(self) -> Place | None:
        """If this is a folder, its main module, from which no path leads outside."""
        return None

    def follow(self, path: str) -> Place:
        """The place of a path or a URL that is written in this file."""
        if "\0" in path:
            raise _refusal("a path cannot hold the character `\\0`")
        scheme = match[1].lower() if (match := _SCHEME.match(path)) else None
        if scheme in ("http", "https"):
            return Url(path)
        if scheme == "file":
            if not re.match(r"file:(//(localhost)?)?/(?!/)", path, re.IGNORECASE):
                raise _refusal(f"`{path}` must name an absolute path on this machine")
            return self.beside(url2pathname(urlsplit(path).path))
        if scheme is not None:
            raise _refusal(f"the URL scheme `{scheme}` is not allowed; use `file`, `http` or `https`")
        return self.beside(path)

    def module_file(self, read: Callable[[Place, int], bytes]) -> Place:
        """The file with the text of the module here, which for a bundle is inside it."""
        if (main := self.as_bundle()) is not None:
            return main
        if re.search(r"\.zip([?#][^/]*)?$", str(self), re.IGNORECASE):
            return Archive(str(self), read(self, limits.ARCHIVE_BYTES)).main()
        return self


@dataclass(frozen=True, eq=False)
class DiskFile(Place):
    #: As the user knows it.
    label: str
    #: Absolute, so that it does not move with the working directory.
    path: Path
    #: Of the bundle that it is in.
    root: Path | None = None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> DiskFile:
        return cls(os.fspath(path), Path(path).absolute())

    def __str__(self) -> str:
        return self.label

    def _identity(self) -> tuple[str, Path | None]:
        return os.path.realpath(self.path), self.root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DiskFile) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def read(self, limit: int) -> bytes:
        try:
            _require_size(self.label, self.path.stat().st_size, limit)
            if not self.path.is_file():
                raise _refusal(f"`{self}` is not a plain file")
            return self.path.read_bytes()
        except OSError as error:
            raise MissingFile(f"cannot read `{self}`: {error.strerror}") from None

    def beside(self, path: str) -> Place:
        target = self.path.parent / path
        if self.root and (is_absolute(path) or not Path(os.path.realpath(target)).is_relative_to(self.root)):
            raise _refusal(f"`{path}` is outside the bundle; paths in a bundle are relative and stay within its root")
        return DiskFile(str(Path(self.label).parent / path), target, self.root)

    def as_bundle(self) -> Place | None:
        if not os.path.isdir(self.path):
            return None
        inside = DiskFile(str(Path(self.label, MAIN)), self.path / MAIN, Path(os.path.realpath(self.path)))
        return inside.beside(MAIN)


@dataclass(frozen=True)
class Archive:
    """A ZIP bundle, which is read without unpacking it."""

    name: str
    content: bytes

    def __post_init__(self) -> None:
        _require_size(self.name, len(self.content), limits.ARCHIVE_BYTES)
        try:
            archive = zipfile.ZipFile(io.BytesIO(self.content))
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise _refusal(f"`{self.name}` is not a ZIP archive: {error}") from None
        entries = archive.infolist()
        if len(entries) > limits.ARCHIVE_ENTRIES:
            raise _refusal(f"`{self.name}` has {len(entries):,} entries; the limit is {limits.ARCHIVE_ENTRIES:,}")
        _require_size(f"{self.name}, unpacked,", sum(entry.file_size for entry in entries), limits.ARCHIVE_BYTES)
        files: dict[str, zipfile.ZipInfo] = {}
        for entry in entries:
            name = entry.filename.replace("\\", "/")
            is_link = entry.external_attr >> 28 == 0xA
            if is_absolute(name) or ".." in name.split("/") or is_link or posixpath.normpath(name) in files:
                raise _refusal(
                    f"the entry `{name}` of `{self.name}` is unsafe: absolute, with `..`, a link or repeated"
                )
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise _refusal(f"the entry `{name}` of `{self.name}` must be stored, or compressed with Deflate")
            if not name.endswith("/") and not name.startswith("__MACOSX/"):
                files[posixpath.normpath(name)] = entry
        vars(self).update(_archive=archive, _files=files)

    def __reduce__(self) -> tuple[object, ...]:
        return Archive, (self.name, self.content)

    def __contains__(self, name: str) -> bool:
        return name in vars(self)["_files"]

    def read(self, name: str, limit: int) -> bytes:
        if name not in self:
            raise MissingFile(f"`{self.name}` holds no `{name}`")
        entry = vars(self)["_files"][name]
        _require_size(f"{self.name}/{name}", entry.file_size, limit)
        try:
            with vars(self)["_archive"].open(entry) as file:
                return bytes(file.read(entry.file_size + 1))  # bounded, whatever the stream would inflate to
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise _refusal(f"cannot unpack `{name}` from `{self.name}`: {error}") from None

    def main(self) -> ArchiveFile:
        tops = {name.split("/")[0] for name in vars(self)["_files"]}
        root = "" if MAIN in self or len(tops) != 1 else tops.pop()
        if posixpath.join(root, MAIN) not in self:
            raise _refusal(f"`{self.name}` has no `{MAIN}`, either at its root or in its only folder")
        return ArchiveFile(self, root, MAIN)


@dataclass(frozen=True)
class ArchiveFile(Place):
    archive: Archive
    root: str
    #: From `root`.
    path: str

    @property
    def _entry(self) -> str:
        return posixpath.normpath(posixpath.join(self.root, self.path))

    def __str__(self) -> str:
        return f"{self.archive.name}/{self._entry}"

    def exists(self) -> bool:
        return self._entry in self.archive

    def read(self, limit: int) -> bytes:
        return self.archive.read(self._entry, limit)

    def beside(self, path: str) -> Place:
        target = posixpath.join(posixpath.dirname(self.path), path)
        if is_absolute(path) or leaves_root(target):
            raise _refusal(f"`{path}` is outside the bundle; paths in a bundle are relative and stay within its root")
        return ArchiveFile(self.archive, self.root, posixpath.normpath(target))

    def as_bundle(self) -> Place | None:
        main = ArchiveFile(self.archive, self._entry, MAIN)
        return main if main.exists() else None


def cache_folder() -> Path:
    """The cache of downloads that all FlatPPL tools share."""
    if given := os.environ.get("FLATPPL_CACHEDIR"):
        return Path(given)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local", "flatppl")
    if sys.platform == "darwin":
        return Path.home() / "Library/Caches/flatppl"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flatppl")


@dataclass(frozen=True)
class Url(Place):
    """Read from the cache only. Nothing is ever downloaded."""

    url: str

    def __str__(self) -> str:
        return self.url

    def _cached(self) -> DiskFile:
        url = self.url.partition("#")[0]
        key = hashlib.sha256(url.encode(errors="replace")).hexdigest()
        path = url.partition("?")[0].partition("//")[2].partition("/")[2]
        extension = path.rpartition("/")[2].partition(".")[2]
        name = f"{key}.{extension}" if re.fullmatch(r"[A-Za-z0-9._-]{1,32}", extension) else key
        return DiskFile.at(cache_folder() / "v1" / "objects" / key[:2] / name)

    def exists(self) -> bool:
        return self._cached().exists()

    def read(self, limit: int) -> bytes:
        if not self.exists():
            raise MissingFile(
                f"`{self}` is not in the FlatPPL cache, and nothing is downloaded; "
                f"load a local copy, or save one as `{self._cached()}`"
            )
        return self._cached().read(limit)

    def follow(self, path: str) -> Place:
        if path.lower().startswith("file:"):
            raise _refusal("a module from a URL cannot load a local file")
        return super().follow(path)

    def beside(self, path: str) -> Place:
        try:
            return Url(urljoin(self.url, path))
        except ValueError as error:
            raise _refusal(f"`{path}` is not a valid URL: {error}") from None
