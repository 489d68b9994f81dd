"""The one way in which output files are written."""

from __future__ import annotations

import os
from pathlib import Path

from flatfit.problems import InputError
from flatppl.api import bundles


def require_writable(path: str | os.PathLike[str]) -> None:
    """Lets a long run fail before its work, not after it."""
    path = Path(path)
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device, not a file")


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Writes all of `content`, or leaves `path` as it was."""
    try:
        require_writable(path)
        bundles.write_whole(os.path.realpath(path), content)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
