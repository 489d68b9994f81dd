"""Version ranges, as in `flatppl_compat = "0.1, 3"`."""

from __future__ import annotations

import re

from flatppl.errors import CompilationError

LANGUAGE_VERSION = (0, 1, 0)


def require_version(ranges: str, version: tuple[int, int, int], what: str) -> None:
    """A range runs from its version up to the next change in its first part that is not zero."""
    for text in ranges.split(","):
        if not re.fullmatch(r"\s*\^?\d{1,9}(\.\d{1,9}){0,2}\s*", text):
            raise CompilationError(f'"{ranges}" is not a list of version ranges such as "0.1"')
        least = tuple(int(part) for part in text.strip().lstrip("^").split("."))
        same = next((index + 1 for index, part in enumerate(least) if part), len(least))
        if version[:same] == least[:same] and version >= least:
            return
    raise CompilationError(f'{what} has version {version[0]}.{version[1]}, which is outside "{ranges}"')
