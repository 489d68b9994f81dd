"""Tells a pyhf file from an HS3 file."""

from __future__ import annotations

from flatppl.api.context import Context
from flatppl.api.module import Module
from flatppl.importers import documents, pyhf_module
from flatppl.importers.documents import Json, JsonSource
lazy from flatppl.importers.hs3 import module as hs3


def from_json(source: JsonSource, *, context: Context | None = None, measurement: str | None = None) -> Module:
    """The module of a pyhf or an HS3 file. `measurement` names a pyhf measurement or an HS3 analysis."""
    root = documents.read(source, "load")
    if "channels" in root:
        return pyhf_module.convert(Json(root.value, root.document._replace(format="pyhf")), context, measurement)
    if "patches" in root:
        raise root.error("this is a pyhf patch set, not a model; it needs its background workspace")
    if "metadata" not in root:
        raise root.error("this is neither a pyhf file, which has `channels`, nor an HS3 file, which has `metadata`")
    return hs3.convert(Json(root.value, root.document._replace(format="hs3")), context, measurement)
