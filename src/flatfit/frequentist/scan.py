"""`scan`: one test for each signal model of a patch set."""

from __future__ import annotations

import gc
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from flatfit.arguments import Values, prepare
from flatfit.frequentist import jobs
from flatfit.frequentist.hypotest import HypoTest, require_statistic, test_of, toys_for
from flatfit.frequentist.ratio import Ratio
from flatfit.problems import FitError, InputError, Problem, listed, warn_of
from flatfit.provenance import note_checksum, recorded
from flatfit.results import Result, Table
from flatppl import CompilationError
from flatppl.importers.documents import JsonSource
from flatppl.importers.patch_set import PatchSet
from flatppl.importers.pyhf_module import Packed
lazy from flatfit.display import frequentist_plots


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scan(Result, Mapping[str, HypoTest]):
    """A dict from the name of each patch to its test. A patch whose fits failed has NaN, and the reason."""

    tests: Mapping[str, HypoTest]
    #: The axes of the signal grid, and the place of each patch on them.
    labels: tuple[str, ...]
    points: Mapping[str, tuple[float | str, ...]]

    def __getitem__(self, name: str) -> HypoTest:
        return self.tests[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tests)

    def __len__(self) -> int:
        return len(self.tests)

    def table(self) -> Table:
        rows = np.array([[test.cls if test.is_for_limits else test.p_value, *test.expected] for test in self.values()])
        first = next(iter(self.values()))
        names = (
            "CLs" if first.is_for_limits else "p-value",
            "-2 sigma",
            "-1 sigma",
            "expected",
            "+1 sigma",
            "+2 sigma",
        )
        title = f"Tests of {first.poi} = {first.value:g} for {len(self)} signal models"
        return Table(title, {"patch": list(self), **dict(zip(names, rows.T, strict=True))})

    def plot(self, ax: Any = None, *, level: float = 0.95, **figure: Any) -> Any:
        """The exclusion contours of a two-dimensional grid; for any other, CLs patch by patch."""
        return frequentist_plots.scan(self, ax, level, **figure)


@dataclass
class _ScanJob(jobs.Job):
    """A piece is the model of one patch. The settings go by the workspace's own names."""

    value: float
    statistic: str
    poi: str | None
    choices: dict[str, Values]
    toys: int | None
    seed: int
    #: Starts by flat label, of which each patch takes those that it has.
    starts: dict[str, float] = field(default_factory=dict, compare=False)
    label = "scan"

    def piece(self, models: PatchSet, name: str) -> Packed:
        """Only settings that name parameters need the ordinary import."""
        if self.poi is None and not any(self.choices.values()):
            model = models.packed(name)
            if model.poi in model.labels.values():
                return model
        return Packed(models[name], {}, self.poi)

    def ratio(self, model: Packed) -> Ratio:
        setup = prepare(model.module, **self.choices)  # type: ignore[arg-type]
        own, names = (
            setup.coordinates.own,
            {model.labels.get(label, label): label for label in setup.coordinates.labels},
        )
        known = np.array([self.starts.get(name, np.nan) for name in names])
        start, usable = setup.start.copy(), (own >= 0) & np.isfinite(known)
        start[own[usable]] = known[usable]
        setup = replace(setup, start=np.where(setup.box.free & setup.box.contains(start), start, setup.start))
        poi = model.poi and names.get(model.poi, model.poi)
        ratio = Ratio(setup, poi, 0.0, self.statistic == "qtilde", self.choices["bounds"], None)
        if usable.any():
            ratio.observed.suggest(setup.start[None])
        return ratio

    def started_from(self, model: Packed) -> _ScanJob:
        """All patches share the background, so its fit in one of them is a good start for all."""
        with suppress(FitError, InputError, CompilationError):
            ratio = self.ratio(model)
            found, coordinates = ratio.settled(lambda: ratio.background), ratio.setup.coordinates
            if found.is_regular[0] and np.isfinite(found.value[0]):
                names = [model.labels.get(label, label) for label in coordinates.labels]
                return replace(self, starts=dict(zip(names, coordinates.to_model(found.x)[0].tolist(), strict=True)))
        return self

    def __call__(self, piece: Packed) -> jobs.Outcome:
        def renamed(text: str) -> str:
            return re.sub(r"\w+\[\d+\]", lambda match: piece.labels.get(match[0], match[0]), text)

        try:
            test = test_of(self.ratio(piece), self.statistic, self.value, toys_for(self.toys, self.seed, None))
        except InputError as error:
            raise InputError(f"{piece.module.source_name}: {renamed(str(error))}") from None
        except FitError as error:
            test = HypoTest(
                poi=piece.poi or "",
                value=self.value,
                null=0.0,
                statistic=self.statistic,
                method="none",
                expected=np.full(5, math.nan),
                problems=error.problems,
                **dict.fromkeys(("best", "observed", "p_value", "cls", "clsb", "clb"), math.nan),  # type: ignore[arg-type]
            )
        problems = [(p.kind, [*map(renamed, p.parameters)], renamed(p.message)) for p in test.problems]
        fields = {name: item for name, item in vars(test).items() if item is not None and name[0] != "_"}
        return fields | {"poi": renamed(test.poi), "problems": json.dumps(problems)}


@contextmanager
def _old_objects_unwatched() -> Iterator[None]:
    """Spares the garbage collector its walks over the patch set, which take a tenth of the time."""
    if is_ours := not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


def _restored(outcome: jobs.Outcome) -> HypoTest:
    fields: dict[str, Any] = {name: x.item() if isinstance(x, np.generic) else x for name, x in outcome.items()}
    problems = tuple(Problem(kind, tuple(names), text) for kind, names, text in json.loads(fields.pop("problems")))
    return HypoTest(**fields, problems=problems)


@recorded
def scan(
    background: JsonSource | PatchSet,
    patchset: JsonSource | None = None,
    value: float = 1.0,
    *,
    patches: Sequence[str] | None = None,
    measurement: str | None = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    poi: str | None = None,
    statistic: str = "qtilde",
    toys: int | None = None,
    seed: int = 0,
    executor: Any = None,
    resume: jobs.Resume = None,
) -> Scan:
    """`hypotest` for each patch of a pyhf patch set, or for those named in `patches`. It takes a `PatchSet` too."""
    require_statistic(statistic)
    if not isinstance(background, PatchSet):
        if patchset is None:
            raise InputError("`scan` needs a background workspace and a patch set")
        background = PatchSet(background, patchset, measurement=measurement)
    models, names = background, list(dict.fromkeys(background if patches is None else patches))
    if unknown := [name for name in names if name not in models]:
        raise InputError(f"the patch set has no {listed(unknown)}; it has {listed(list(models))}")
    if not names:
        raise InputError("there is no patch to test")
    note_checksum("Patch set", models.digest)
    job = _ScanJob(float(value), statistic, poi, {"start": start, "fixed": fixed, "bounds": bounds}, toys, seed)
    if start is None:
        job = job.started_from(job.piece(models, next(iter(models))))
    pieces = [jobs.Piece(name, partial(job.piece, models, name)) for name in names]
    outcomes = jobs.run(job, pieces, executor, resume, None if resume is None else models.digest())
    with _old_objects_unwatched():
        tests = {piece.key: _restored(outcome) for piece, outcome in outcomes}
    result = Scan(
        tests={name: tests[name] for name in names},
        labels=models.labels,
        points={name: models.point(name) for name in names},
        problems=tuple(
            replace(p, message=f"patch {name}: {p.message}") for name in names for p in tests[name].problems
        ),
    )
    warn_of(result.problems)
    return result
