"""`Fits`: the results of many fits, stacked, and their assembly from the pieces of a run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, get_args

import numpy as np

from flatfit.frequentist.batch import Estimates
from flatfit.frequentist.jobs import Outcome, Piece
from flatfit.objective.base import Array
from flatfit.objective.coordinates import Coordinates
from flatfit.problems import InputError, Problem, ProblemKind, listed
from flatfit.provenance import recorded
from flatfit.results import Result, Table
lazy from flatfit.display import frequentist_plots
lazy from flatfit.frequentist.store import digest

_KINDS: tuple[ProblemKind, ...] = get_args(ProblemKind)
#: For each kind of problem, the number of the first fit that has it, and that problem.
Examples = dict[str, tuple[int, Problem]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fits(Result):
    """Every array has a first axis of fits. A fit that failed keeps its place, with NaN for its numbers."""

    target: str
    #: The number of each toy, or the place of each data set, from 0.
    index: Array
    values: Mapping[str, Array]
    errors: Mapping[str, Array]
    logdensity: Array
    names: tuple[str, ...]
    #: For each kind of problem that occurs, which fits have it.
    flags: Mapping[str, Array]
    #: For toys, what they were drawn from.
    truth: Mapping[str, Any] | None = None
    seed: int | None = None
    _examples: Examples
    #: Equal for runs that may be merged.
    _identity: Any = None

    @property
    def ok(self) -> Array:
        """For each fit, whether it has no problem but `at_bound`."""
        failed = [flags for kind, flags in self.flags.items() if kind != "at_bound"]
        return np.asarray(~np.any([np.zeros(len(self), bool), *failed], axis=0))

    def __len__(self) -> int:
        return self.index.size

    def columns(self, which: str = "values") -> dict[str, Array]:
        """The "values", "errors" or "truth" by flat label."""
        arrays = [np.asarray(array) for array in getattr(self, which).values()]
        arrays = [np.stack([a.real, a.imag], -1) if a.dtype.kind == "c" else a for a in arrays]
        rows = 1 if which == "truth" else len(self)
        return dict(zip(self.names, (column for a in arrays for column in a.reshape(rows, -1).T), strict=True))

    def table(self) -> Table:
        ok, values, errors = self.ok, self.columns(), self.columns("errors")

        def each(summary: Callable[[Array], Any], columns: Mapping[str, Array]) -> list[float]:
            kept = [column[ok & np.isfinite(column)] for column in columns.values()]
            return [float(summary(column)) if column.size else np.nan for column in kept]

        spread = np.array(each(np.std, values))
        columns = {
            "parameter": self.names,
            **({"truth": np.concatenate(list(self.columns("truth").values()))} if self.truth else {}),
            "mean": each(np.mean, values),
            "+-": spread / np.sqrt(max(1, ok.sum())),
            "spread": spread,
            "median error": each(np.median, errors),
        }
        title = f"{len(self):,} {'toys' if self.truth else 'fits'} of {self.target}: {ok.sum():,} ok"
        return Table(title, columns, dict.fromkeys(("mean", "+-", "spread", "median error"), "+-"))

    def records(self) -> Mapping[str, Any]:
        """A row for each fit."""
        errors = {f"error({name})": column for name, column in self.columns("errors").items()}
        own = {"index": self.index, "ok": self.ok, "logdensity": self.logdensity}
        columns = {f"fit.{name}" if name in self.names else name: column for name, column in own.items()}
        return columns | self.columns() | errors

    def plot(self, ax: Any = None, *, names: Sequence[str] | None = None, **figure: Any) -> Any:
        """The distribution of each estimate, and for toys that of its pull."""
        return frequentist_plots.fits(self, ax, names, **figure)

    @recorded
    def merge(self, *others: Fits) -> Fits:
        """One study from runs of `toys` that differ only in `first` and `n`."""
        parts = [self, *others]
        if any(part._identity is None for part in parts) or len({digest(part._identity) for part in parts}) > 1:
            raise InputError("only toys of the same model, truth, seed and settings can be merged")
        index, order = np.unique(np.concatenate([part.index for part in parts]), return_index=True)
        if index.size < sum(map(len, parts)):
            raise InputError("these runs share some toys; give each its own range with `first` and `n`")

        def joined(pick: Callable[[Fits], Array]) -> Array:
            return np.concatenate([pick(part) for part in parts])[order]

        examples = _earliest(item for part in parts for item in part._examples.values())
        flags = {kind: joined(lambda p, kind=kind: p.flags.get(kind, np.zeros(len(p), bool))) for kind in examples}  # type: ignore[misc]
        return replace(
            self,
            index=index,
            values={name: joined(lambda part, name=name: part.values[name]) for name in self.values},  # type: ignore[misc]
            errors={name: joined(lambda part, name=name: part.errors[name]) for name in self.errors},  # type: ignore[misc]
            logdensity=joined(lambda part: part.logdensity),
            flags=flags,
            problems=_counted(examples, flags),
            _examples=examples,
        )


def _earliest(found: Iterable[tuple[int, Problem]]) -> Examples:
    latest_first = sorted(found, key=lambda item: -item[0])
    examples = {problem.kind: (number, problem) for number, problem in latest_first}
    return {kind: examples[kind] for kind in _KINDS if kind in examples}


def _counted(examples: Examples, flags: Mapping[str, Array]) -> tuple[Problem, ...]:
    return tuple(
        replace(
            first, message=f"in {flags[kind].sum():,} of {flags[kind].size:,} fits. In number {at}, {first.message}"
        )
        for kind, (at, first) in examples.items()
    )


def outcome_of(estimates: Estimates, first: int, labels: Sequence[str]) -> Outcome:
    """`first` is the number of the first fit."""
    problems = dict(estimates.problems)
    on_end = estimates.on_end.any(axis=1)
    for row in np.flatnonzero(on_end)[:1]:
        names = tuple(labels[at] for at in np.flatnonzero(estimates.on_end[row]).tolist())
        message = f"the maximum lies on the edge of the set of {listed(names)}, where a symmetric error means little."
        problems[int(row)] = [Problem("at_bound", names, message)]
    kinds = np.array(on_end << _KINDS.index("at_bound"), np.uint16)
    for row, own in problems.items():
        kinds[row] = sum({1 << _KINDS.index(problem.kind) for problem in own})
    examples = _earliest((first + row, problem) for row, own in problems.items() for problem in own)
    return {
        "first": first,
        "values": estimates.values,
        "errors": estimates.errors,
        "logdensity": estimates.logdensity,
        "kinds": kinds,
        "examples": json.dumps([(number, *astuple(problem)) for number, problem in examples.values()]),
    }


def assembled(
    outcomes: Iterable[tuple[Piece, Outcome]], first: int, count: int, coordinates: Coordinates, **fields: Any
) -> Fits:
    """Each outcome is written into its place as it arrives, so nothing but the result grows with the run."""
    named = {which: coordinates.named(np.empty((0, len(coordinates.labels)))) for which in ("values", "errors")}
    stacks = {
        which: {name: np.empty((count, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
        for which, arrays in named.items()
    }
    logdensity, kinds, examples = np.empty(count), np.zeros(count, np.uint16), _earliest([])
    for _, outcome in outcomes:
        rows = slice(outcome["first"] - first, outcome["first"] - first + outcome["kinds"].size)
        logdensity[rows], kinds[rows] = outcome["logdensity"], outcome["kinds"]
        for which, arrays in stacks.items():
            for name, array in coordinates.named(outcome[which]).items():
                arrays[name][rows] = array
        new = [(at, Problem(kind, tuple(names), text)) for at, kind, names, text in json.loads(outcome["examples"])]
        examples = _earliest([*examples.values(), *new])
    flags = {kind: kinds & (1 << _KINDS.index(kind)) > 0 for kind in examples}
    return Fits(
        index=np.arange(first, first + count),
        logdensity=logdensity,
        names=coordinates.labels,
        flags=flags,
        problems=_counted(examples, flags),
        _examples=examples,
        values=stacks["values"],
        errors=stacks["errors"],
        **fields,
    )
