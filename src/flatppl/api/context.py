"""Where modules and the files that they load come from."""

from __future__ import annotations

import codecs
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from flatppl import limits
from flatppl.api.places import Archive, ArchiveFile, DiskFile, Place
from flatppl.api.units import Signature, Unit
from flatppl.errors import CompilationError, Source
from flatppl.graph.nodes import ModuleGraph, Substitution
from flatppl.graph.special_forms import build_module
from flatppl.values.data import Value
lazy from flatppl.api.bundles import registered_in
lazy from flatppl.api.module import Module, unit_of


class Context:
    """Holds registered modules, and the first content that it read of each file, so that its modules agree."""

    def __init__(self) -> None:
        self._contents: dict[Place, bytes] = {}
        self._units: dict[Place, Unit] = {}
        self._registry: dict[str, Unit] = {}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Context):
            return NotImplemented
        return self._registry.keys() == other._registry.keys() and all(
            unit.digest == other._registry[name].digest for name, unit in self._registry.items()
        )

    def __repr__(self) -> str:
        return f"<Context: {len(self._registry)} registered modules>"

    def load(self, path: str | os.PathLike[str]) -> Module:
        """The module in a file, a folder, a ZIP bundle, or at a URL that is in the FlatPPL cache."""
        name = os.fspath(path)
        with _loading(name):
            is_url = isinstance(path, str) and "://" in name
            return self._open((DiskFile.at("-").follow(name) if is_url else DiskFile.at(name)).module_file(self._read))

    def load_bundle(self, name: str, data: bytes) -> Module:
        """The module in the bytes of a ZIP bundle. `name` is its label in messages."""
        with _loading(name):
            return self._open(Archive(name, bytes(data)).main())

    def register(self, name: str, module: Module) -> None:
        """Lets `load_module(name)` find `module`, with the values that have been bound in it."""
        if not isinstance(module, Module):
            raise TypeError(f"only a Module can be registered, not {type(module).__name__}")
        if (key := posixpath.normpath(name)) in self._registry:
            raise CompilationError(f"`{name}` is already registered", stage="load", source=name)
        self._registry[key] = unit_of(module)

    def _open(self, place: Place) -> Module:
        module = Module._parse(self._unit(place), self)
        for name, file in registered_in(place).items():
            unit = self._unit(file)
            build(unit, self)
            if self._registry.setdefault(name, unit).digest != unit.digest:
                raise CompilationError(f"the bundle registers `{name}`, which is another module here", stage="load")
        return module

    def _read(self, place: Place, limit: int) -> bytes:
        if place not in self._contents:
            self._contents[place] = place.read(limit)
        return self._contents[place]

    def _unit(self, place: Place) -> Unit:
        if place not in self._units:
            content = self._read(place, 4 * limits.SOURCE_CHARACTERS)
            is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            try:
                self._units[place] = Unit(str(place), content.decode("utf-16" if is_wide else "utf-8-sig"), place)
            except UnicodeDecodeError as error:
                line = content.count(b"\n", 0, error.start) + 1
                raise CompilationError(
                    f"line {line} of `{place}` is not UTF-8 text; save it as UTF-8", stage="load"
                ) from None
        return self._units[place]

    def _find(self, path: str, importer: Unit) -> Unit:
        """The module that a path names: a file, or an entry of the registry."""
        registered = self._registry.get(posixpath.normpath(posixpath.join(importer.registry_folder, path)))
        place = importer.place.follow(path)
        if registered is not None and not place.exists():
            return registered
        found = self._unit(place.module_file(self._read))
        if registered is None or isinstance(place, ArchiveFile):  # an archive is complete in itself
            return found
        if registered.text != found.text or registered.constants:
            raise CompilationError(f"`{path}` is ambiguous: it is a registered module and another file", stage="load")
        return registered


def registry_of(context: Context) -> dict[str, Unit]:
    return context._registry


def registered_for_queries(context: Context, unit: Unit) -> str:
    """The name under which generated queries load a model."""
    number = 1
    while context._registry.setdefault(name := f"flatppl-query/model-{number}.flatppl", unit) is not unit:
        number += 1
    return name


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Names the file in errors that have no place in a source."""
    try:
        yield
    except CompilationError as error:
        if error.place is not None:
            raise
        raise CompilationError(error.message, stage=error.stage, source=name) from None


@dataclass
class _Loaded:
    """What has been loaded on behalf of one module. Loads of one file with the same substitutions are one module."""

    graphs: dict[object, ModuleGraph] = field(default_factory=dict)
    characters: int = 0


@dataclass
class _Imports:
    """What the last module of `chain` can load."""

    context: Context
    chain: tuple[Unit, ...]
    loaded: _Loaded

    def build(self, substitutions: Mapping[str, Substitution], constants: Mapping[str, Value]) -> ModuleGraph:
        unit = self.chain[-1]
        source = Source(unit.name, unit.text, tuple(importer.name for importer in self.chain[:-1]))
        graph = build_module(source, self, substitutions, constants)
        unit.loads, unit.externals, unit.signature = graph.loads, graph.externals, None
        if inputs := graph.statements.get("inputs"):
            declared_as = {use.name: graph.bindings[use.name].name for use in inputs.uses if use.name in graph.bindings}
            unit.signature = Signature(inputs.span.start, inputs.span.end, declared_as)
        return graph

    def read(self, path: str) -> bytes:
        return self.chain[-1].read(path, self.context._read)

    def module(self, path: str, substitutions: Mapping[str, Substitution]) -> ModuleGraph:
        importer, loaded = self.chain[-1], self.loaded
        try:
            unit = importer.modules.get(path) or self.context._find(path, importer)
        except CompilationError as error:  # unlike a data file, a module that is missing cannot wait
            raise CompilationError(error.message, stage="load") from None
        if unit in self.chain:
            names = " -> ".join(link.name for link in (*self.chain, unit))
            raise CompilationError(f"modules load one another in a cycle: {names}", stage="load")
        key = unit, frozenset((name, given.node) for name, given in substitutions.items())
        if key not in loaded.graphs:
            loaded.characters += len(unit.text)
            for count, limit, what in (
                (len(self.chain), limits.IMPORT_DEPTH, "levels of modules that load one another"),
                (len(loaded.graphs) + 1, limits.LOADED_MODULES, "loaded modules"),
                (loaded.characters, limits.SOURCE_CHARACTERS, "characters in all loaded modules"),
            ):
                if count > limit:
                    raise CompilationError(f"this load is past the limit of {limit:,} {what}", stage="load")
            loaded.graphs[key] = _Imports(self.context, (*self.chain, unit), loaded).build(
                substitutions, unit.constants
            )
        importer.modules[path] = unit
        return loaded.graphs[key]


def build(unit: Unit, context: Context) -> ModuleGraph:
    """The graph of a module, in which its own bound values are still externals."""
    return _Imports(context, (unit,), _Loaded()).build({}, {})
