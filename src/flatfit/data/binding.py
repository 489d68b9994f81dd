"""Gives each external of a model its column, its size and its coding, and checks it against its declared set."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flatfit.data.cells import Labels, in_order, of_kind, values_of
from flatfit.data.columns import Column, find, numbered
from flatfit.data.sizes import Path, Rule, behind, indexed_axes, leaves, size_rules
from flatfit.data.sources import Parts, columns_of, parts_of
from flatfit.problems import InputError, listed
from flatppl import Module
from flatppl.api.module import evaluator_of, graph_of, unit_of
from flatppl.errors import CompilationError, suggestion
from flatppl.graph import nodes as graph
from flatppl.graph.evaluate import Evaluator
from flatppl.program import Kind
from flatppl.values.data import Tensor, Value, nodes_of, tensor
from flatppl.values.membership import from_python, require_member, set_text
from flatppl.values.sets import ArraySet, Box, RecordSet, Set

Codings = Mapping[str, tuple[str, ...]]
#: Stands in for every size while only the kinds and ranks of the sets are asked for.
_ANY_SIZE = 6


class Checked(NamedTuple):
    #: By external, a copy of its data with the declared type.
    values: dict[str, Value]
    codings: dict[str, tuple[str, ...]]


class _Read(NamedTuple):
    """One array, and the column that it came from; a matrix may have one for each of its own."""

    values: Any
    columns: Sequence[Column]


def _has_zero(declared: ArraySet) -> bool:
    return not isinstance(declared, Box) or declared.low.value is None or bool(np.all(declared.low.value <= 0))


def _read_array(name: str, columns: Sequence[Column], like: ArraySet) -> _Read:
    """`like` has the kind and rank of the set, but perhaps not its lengths."""
    rank, parts = len(like.shape), [values_of(column, like.kind, _has_zero(like)) for column in columns]
    if isinstance(parts[0], Labels) and len(parts) == rank == 1:
        return _Read(parts[0], columns)
    for column, part in zip(columns, parts, strict=True):
        if isinstance(part, Labels):
            raise column.error(f'"{part.distinct[0][:40]}" is not a number', (0,))
    arrays = [of_kind(column, part, like.kind) for column, part in zip(columns, parts, strict=True)]
    if len({part.shape for part in arrays}) > 1:
        raise InputError(f"the columns of `{name}` in {columns[0].source} differ in length")
    array = arrays[0] if len(arrays) == 1 else np.stack(arrays, -1)
    if rank == 0 and array.ndim == 1 and array.size:
        columns[0].refuse(
            array != array[0], array, f"`{name}` is one number, but this is {{}} and the first {array[0]}"
        )
        array = array[0, ...]
    elif rank == 1 and (array.ndim == 0 or (array.ndim == 2 and 1 in array.shape)):
        array = array.reshape(-1)
    elif rank == 2 and array.ndim == 1:
        array = array[:, None]
    if array.ndim != rank:
        wanted = ("one number", "a vector", "a matrix")[rank] if rank < 3 else f"an array with {rank} axes"
        raise InputError(f"{columns[0].source}: `{name}` must be {wanted}, but has the shape {list(array.shape)}")
    return _Read(array, columns)


def _refuse(read: _Read, wrong: Any, fault: str) -> None:
    if len(read.columns) == 1 or wrong.ndim < 2:
        read.columns[0].refuse(wrong, read.values, fault)
    for at, column in enumerate(read.columns if wrong.ndim > 1 else ()):
        column.refuse(wrong[..., at], read.values[..., at], fault)


def _member(path: Path, declared: Set, reads: Mapping[Path, _Read], sized_by: str) -> Value:
    if isinstance(declared, RecordSet):
        fields = declared.fields.items()
        return declared.container({key: _member((*path, key), field, reads, sized_by) for key, field in fields})
    name, read = ".".join(path), reads[path]
    array, column = read.values, read.columns[0]
    if isinstance(declared, ArraySet) and array.shape != declared.shape:
        _refuse_gap(column)
        found, wanted = (" x ".join(map(str, shape)) + " values" for shape in (array.shape, declared.shape))
        place = column if len(read.columns) == 1 else column.source
        raise InputError(f"{place}: it has {found}, but the model declares `{name}` with {wanted}{sized_by}")
    if isinstance(declared, Box) and declared.kind < Kind.COMPLEX and not np.any(declared.whole):
        low, high = declared.low.value, declared.high.value
        if low is not None and high is not None:
            wrong = (array < low) | (array > high) | ((array == low) & declared.open_low)
            if wrong.any():
                _refuse(read, wrong, f"{{}} is not in {set_text(declared)}, the declared set of `{name}`")
            return Tensor(tensor(array.copy()).node, declared.levels)
    try:
        return require_member(from_python(array, f"`{name}`"), declared, f"`{name}`")
    except (CompilationError, TypeError, ValueError) as error:
        raise column.error(getattr(error, "message", str(error))) from None


def _refuse_gap(column: Column) -> None:
    if column.gap is not None:
        raise InputError(
            f"{column}, row {column.gap}: the row is blank, so a value may be missing; fill it in or remove it"
        )


def _set_like(evaluator: Evaluator, node: graph.Node) -> Set:
    """The set of an external, with any length where that is computed from the values of other data."""
    with suppress(CompilationError):
        return evaluator.value_set(node)
    values = {other: evaluator.try_to(other) for other in graph.ancestors(node.args)}
    open_sizes = {
        other: tensor(_ANY_SIZE)
        for other, value in values.items()
        if isinstance(value, Tensor) and value.node.value is None and value.node.kind == Kind.INT and not value.levels
    }
    return Evaluator(open_sizes).value_set(node)


class Binder:
    """Checks any number of data sets for one module. What depends only on the model is worked out once."""

    def __init__(self, module: Module) -> None:
        self._model, self._bound = graph_of(module), dict(evaluator_of(module).values)
        externals = {name: self._model.bindings[name] for name in self._model.externals}
        self._nodes = dict(sorted(externals.items(), key=lambda item: item[1].serial))
        self._unbound = [name for name in self._nodes if name not in unit_of(module).constants]
        #: For each external, those that its set reads.
        self._reads = {name: self.externals_behind(node.args) for name, node in self._nodes.items()}
        self._sets: dict[tuple[Any, ...], Set] = {}
        self._sizes: dict[str, graph.Node] = {}
        self._likes: dict[str, Set] = {}
        evaluator = Evaluator()
        for name, node in self._nodes.items():
            like = self._likes[name] = _set_like(evaluator, node)
            if isinstance(like, Box) and like.kind == Kind.INT and not like.shape:
                self._sizes[name], evaluator.values[node] = node, tensor(_ANY_SIZE)
        self._leaves = {
            path: leaf for name, like in self._likes.items() for path, leaf in leaves(like, (name,)).items()
        }
        self._names = {key for path in self._leaves for key in path}
        self._lengths = size_rules(self._model, self._sizes, groups=False)

    def externals_behind(self, nodes: Sequence[graph.Node]) -> list[str]:
        read = set(behind(nodes))
        return [name for name, node in self._nodes.items() if node in read]

    @cached_property
    def _groups(self) -> dict[str, list[Rule]]:
        return size_rules(self._model, self._sizes, groups=True)

    @cached_property
    def _indexed(self) -> dict[Path, set[tuple[graph.Node, int]]]:
        return indexed_axes(self._model)

    def check(self, data: Any, required: Sequence[str] = (), codings: Codings | None = None) -> Checked:
        """The values of the externals that `data` gives, among which the unbound of `required` must be.

        Labels take their codes from `codings` where that has their name.
        """
        arrays = [name for name in self._unbound if name not in self._sizes]
        columns = columns_of(data, self._names, arrays)
        reads: dict[Path, _Read] = {}
        for name, like in self._likes.items():
            reads.update(self._gather((name,), like, columns))
        coded = self._code(reads, codings or {})
        origins = self._add_sizes(reads)
        given = {path[0] for path in reads}
        needed = {*required, *(other for name in given for other in self._reads[name])}
        if missing := [name for name in self._unbound if name in needed and name not in given]:
            raise _absent([name for name in missing if name not in self._sizes] or missing, columns, self._names)
        if columns and not given:
            unused = f"{columns[0].source} is not used: no `external` of the model is named like any of its columns"
            raise _absent(arrays, columns, self._names) if arrays else InputError(unused)
        values: dict[str, Value] = {}
        for name in self._nodes:
            if name in given:
                sized_by = "".join(origins.get(size, "") for size in self._reads[name])
                values[name] = _member((name,), self._declared(name, values), reads, sized_by)
        return Checked(values, coded)

    def _gather(self, path: Path, like: Set, columns: Sequence[Column]) -> Iterator[tuple[Path, _Read]]:
        name = path[-1]
        column = find(name, columns, self._names)
        if isinstance(like, RecordSet):
            inner = column and parts_of(column, self._names)
            found = dict(
                pair
                for key, field in like.fields.items()
                for pair in self._gather((*path, key), field, inner or columns)
            )
            if (found or inner) and (absent := [at[-1] for at in leaves(like, path) if at not in found]):
                raise _absent(absent, inner or columns, self._names)
            yield from found.items()
        elif not isinstance(like, ArraySet):
            if column is not None:
                yield path, _Read(_untyped(column, self._names), [column])
        elif column is not None:
            parts = parts_of(column, self._names) or [column]
            if len(parts) > 1:
                own = find(name, parts, ())
                parts = [own] if own else numbered(name, parts) or [part for part in parts if part.name] or parts
            # A column that is only named like a size, such as `n` for numbers of trials, is not that size.
            if name not in self._lengths or len(path) > 1 or np.size(parts[0].content) == 1:
                yield path, _read_array(".".join(path), parts, like)
        elif len(like.shape) == 2 and (parts := numbered(name, [c for c in columns if c.name not in self._names])):
            yield path, _read_array(".".join(path), parts, like)

    def _code(self, reads: dict[Path, _Read], given: Codings) -> dict[str, tuple[str, ...]]:
        """Replaces labels by codes. Columns that index the same array, like `home` and `away`, share theirs."""
        labelled = {path: read for path, read in reads.items() if isinstance(read.values, Labels)}
        codings = {}
        for path, (labels, columns) in labelled.items():
            shared = [path]
            for known in shared if len(labelled) > 1 else ():
                axes = self._indexed.get(known, set())
                shared += [p for p in labelled if p not in shared and not axes.isdisjoint(self._indexed.get(p, ()))]
            name = ".".join(path)
            codings[name] = given.get(name) or in_order(x for p in shared for x in labelled[p].values.distinct)
            reads[path] = _Read(labels.coded(columns[0], codings[name]), columns)
        return codings

    def _add_sizes(self, reads: dict[Path, _Read]) -> dict[str, str]:
        """Says, for a message, where each size came from."""
        origins = {}
        for name in self._sizes:
            if (name,) in reads or not reads:
                continue
            rules = [rule for rule in self._lengths.get(name, ()) if rule.path in reads][:1]
            if name in self._unbound and name not in self._lengths:
                rules = [rule for rule in self._groups.get(name, ()) if rule.path in reads]
            sizes = [rule.size_for(reads[rule.path].values) for rule in rules]
            if sizes:
                column = reads[rules[np.argmax(sizes)].path].columns[0]
                _refuse_gap(column)
                reads[name,] = _Read(np.array(max(sizes)), [Column("", f"the size that {column} gives", None)])
                origins[name] = f"; `{name}` is {max(sizes)} from {column}"
        return origins

    def _declared(self, name: str, values: Mapping[str, Value]) -> Set:
        known = {self._nodes[other]: values[other] for other in self._reads[name] if other in values}
        key = (name, *(x for value in known.values() for x in nodes_of(value)))  # equal small constants are one node
        if key not in self._sets:
            self._sets[key] = Evaluator({**self._bound, **known}).value_set(self._nodes[name])
        return self._sets[key]


def _untyped(column: Column, names: set[str]) -> Any:
    """For an external that is declared as `anything`: a column of a file has real numbers, and the rest is as given."""
    if column.rows is None and not isinstance(column.content, Parts):
        return column.content
    parts = parts_of(column, names) or [column]
    arrays = {part.name: values_of(part, Kind.REAL, has_zero=True) for part in parts}
    return arrays if len(parts) > 1 else arrays[parts[0].name]


def _absent(names: Sequence[str], columns: Sequence[Column], known: set[str]) -> InputError:
    if not columns:
        return InputError(f"the model needs data for {listed(names)}; give them with `data=`, or `--data FILE`")
    sources = " or ".join(dict.fromkeys(column.source for column in columns))
    present = [column.name[:40] for column in columns if column.name]
    spare = [name for name in present if name not in known]
    near = next(filter(None, (suggestion(name, spare) for name in names)), "")
    return InputError(f"there is no column {listed(names)} in {sources}, which has {listed(present)}{near}")
