"""JSON Patch (RFC 6902) that copies only the containers on the way to a change, so that results share the rest."""

from __future__ import annotations

import copy
import re
from typing import Any

from flatppl.importers.documents import Json

_OPERATIONS = ("add", "remove", "replace", "move", "copy", "test")


def patched(document: Any, patch: Json) -> Any:
    """`document` itself is left as it is."""
    for step in patch:
        operation, path = step["op"].text, step["path"]
        if operation not in _OPERATIONS:
            raise step["op"].expected(f"one of {', '.join(_OPERATIONS)}")
        if operation == "test":
            if _found(document, path) != step["value"].value:
                raise step.error(f"the value at `{path.text}` is not the one that this test asks for")
        elif operation in ("move", "copy"):
            value = _found(document, step["from"])
            document = _changed(document, step["from"], "remove") if operation == "move" else document
            document = _changed(document, path, "add", value)
        else:
            document = _changed(document, path, operation, None if operation == "remove" else step["value"].value)
    return document


def _tokens(pointer: Json) -> list[str]:
    if pointer.text[:1] not in ("", "/"):
        raise pointer.expected("a JSON pointer, which starts with `/`")
    return [token.replace("~1", "/").replace("~0", "~") for token in pointer.text.split("/")[1:]]


def _key(container: Any, token: str, pointer: Json, adding: bool = False) -> Any:
    if isinstance(container, dict) and (adding or token in container):
        return token
    if isinstance(container, list):
        index = len(container) if token == "-" else int(token) if re.fullmatch("0|[1-9][0-9]{0,17}", token) else None
        if index is not None and index < len(container) + adding:
            return index
    raise pointer.error(f"the document has no `{token}` on the way to `{pointer.text}`")


def _found(document: Any, pointer: Json) -> Any:
    for token in _tokens(pointer):
        document = document[_key(document, token, pointer)]
    return document


def _changed(document: Any, pointer: Json, operation: str, value: Any = None) -> Any:
    if not (tokens := _tokens(pointer)):
        return value
    container = document = copy.copy(document)
    for token in tokens[:-1]:
        key = _key(container, token, pointer)
        container[key] = copy.copy(container[key])
        container = container[key]
    key = _key(container, tokens[-1], pointer, operation == "add")
    if operation == "remove":
        del container[key]
    elif operation == "add" and isinstance(container, list):
        container.insert(key, value)
    else:
        container[key] = value
    return document
