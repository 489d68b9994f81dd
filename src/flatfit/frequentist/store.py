"""The file of a resumable run: an SQLite database of finished pieces, each written whole or not at all.

`run` holds one digest of all that the outcomes depend on. `pieces` holds each outcome as NumPy's `.npz`, without
pickles, so reading a store runs no code from it.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from flatfit.problems import InputError
from flatppl import Module
from flatppl.api.module import unit_of

#: A change of the tables, of the outcomes' fields or of the random numbers needs a new version.
FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"flft")
_NAME_IN_FOLDER = "flatfit-run.sqlite"


def digest(value: Any) -> str:
    if isinstance(value, Module):
        return unit_of(value).digest
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, tuple | list):
        content = " ".join(map(digest, value)).encode()
    elif isinstance(value, np.ndarray):
        content = f"{value.dtype}{value.shape}".encode() + value.tobytes()
    else:
        content = repr(value).encode(errors="replace")
    return hashlib.sha256(content).hexdigest()


class Store:
    def __init__(self, path: str | os.PathLike[str], identity: Any) -> None:
        self.path = Path(path) / _NAME_IN_FOLDER if Path(path).is_dir() else Path(path)
        with self._explained():
            self._database = sqlite3.connect(self.path, isolation_level=None)
            try:
                self._claim(digest(identity))
            except BaseException:
                self.close()
                raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, BadZipFile, EOFError) as error:
            raise InputError(f"cannot use {self.path} to resume a run: {error}") from None

    def _one(self, query: str, *arguments: Any) -> Any:
        row = self._database.execute(query, arguments).fetchone()
        return row and row[0]

    def _claim(self, identity: str) -> None:
        self._one("BEGIN IMMEDIATE")
        if not self._one("SELECT count(*) FROM sqlite_master"):
            self._one(f"PRAGMA application_id = {_APPLICATION}")
            self._one(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._one("CREATE TABLE run (identity TEXT)")
            self._one("CREATE TABLE pieces (key TEXT PRIMARY KEY, outcome BLOB)")
            self._one("INSERT INTO run VALUES (?)", identity)
        self._one("COMMIT")
        if self._one("PRAGMA application_id") != _APPLICATION:
            raise InputError(f"{self.path} is not the file of a flatfit run; name a new file")
        if (version := self._one("PRAGMA user_version")) != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this flatfit reads {FORMAT_VERSION}; name a new file"
            )
        if self._one("SELECT identity FROM run") != identity:
            raise InputError(
                f"{self.path} belongs to a run with another model, other data, another seed or other settings; "
                "repeat that call, or name a new file"
            )

    def get(self, key: str) -> dict[str, Any] | None:
        with self._explained():
            content = self._one("SELECT outcome FROM pieces WHERE key = ?", key)
            if content is None:
                return None
            return {name: array[()] for name, array in np.lib.npyio.NpzFile(io.BytesIO(content)).items()}

    def put(self, key: str, outcome: Mapping[str, Any]) -> None:
        content = io.BytesIO()
        np.savez(content, **outcome)
        with self._explained():
            self._one("INSERT OR REPLACE INTO pieces VALUES (?, ?)", key, content.getvalue())

    def close(self) -> None:
        self._database.close()
