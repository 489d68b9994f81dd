"""`PatchSet`: the signal models of a published search, each a patch of one background workspace."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping

from flatppl.api.module import Module
from flatppl.errors import suggestion
from flatppl.importers import documents
from flatppl.importers.documents import Document, Json, JsonSource
from flatppl.importers.json_patch import patched
from flatppl.importers.pyhf_module import Packed, convert, packed
from flatppl.importers.workspace import SampleCache


class PatchSet(Mapping[str, Module]):
    """From the name of each patch to its module, which is built when it is asked for and is not kept.

    As in pyhf, the background must be the one whose digest the patch set records, unless `verify` is false.
    """

    def __init__(
        self, background: JsonSource, patchset: JsonSource, *, measurement: str | None = None, verify: bool = True
    ) -> None:
        self._background, root = documents.read(background, "pyhf"), documents.read(patchset, "pyhf")
        self._measurement = measurement
        self._cache: SampleCache = {}
        self._patches: dict[str, Json] = {}
        for patch in root["patches"].items():
            name = patch["metadata"]["name"]
            if self._patches.setdefault(name.text, patch) is not patch:
                raise name.error(f"the name `{name.text}` is already used by {self._patches[name.text].path}")
        metadata = root.get("metadata", {})
        #: The names of the axes of the signal grid.
        self.labels = tuple(label.text for label in metadata.get("labels", []))
        if verify:
            self._verify(metadata.get("digests", {}))

    def _verify(self, digests: Json) -> None:
        content = json.dumps(self._background.value, sort_keys=True, ensure_ascii=False).encode(errors="replace")
        for algorithm in ("sha256", "md5"):
            if algorithm in digests and hashlib.new(algorithm, content).hexdigest() != digests[algorithm].text:
                raise digests[algorithm].error(
                    f"these patches were made for another workspace than {self._background.document.name}; "
                    "to apply them all the same, remove the digest or pass verify=False to PatchSet"
                )

    def point(self, name: str) -> tuple[float | str, ...]:
        """The place of a patch in the signal grid: a value for each of `labels`."""
        return tuple(self._patch(name)["metadata"].get("values", []).of(list))

    def digest(self) -> str:
        """Equal for equal backgrounds, patches and measurements."""
        content = [self._background.value, [patch.value for patch in self._patches.values()], self._measurement]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def _patch(self, name: str) -> Json:
        if name not in self._patches:
            raise KeyError(f"there is no patch `{name}`{suggestion(str(name), self._patches)}")
        return self._patches[name]

    def _workspace(self, name: str) -> Json:
        workspace = patched(self._background.value, self._patch(name)["patch"])
        return Json(workspace, Document(f"{self._background.document.name} with the patch {name}", "pyhf"))

    def __getitem__(self, name: str) -> Module:
        return convert(self._workspace(name), measurement=self._measurement, cache=self._cache)

    def packed(self, name: str) -> Packed:
        """The model of a patch in a form that is quicker to build, and has no names for its parameters."""
        return packed(self._workspace(name), self._measurement, self._cache)

    def __contains__(self, name: object) -> bool:
        return name in self._patches

    def __iter__(self) -> Iterator[str]:
        return iter(self._patches)

    def __len__(self) -> int:
        return len(self._patches)
