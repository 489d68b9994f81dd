"""Work that comes in independent pieces: done here or by an executor, and kept so that a run can be resumed.

The pieces never depend on the number of workers, so neither does the result.
"""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from flatfit.display.progress import progress
from flatfit.problems import InputError
lazy from flatfit.frequentist.store import Store

#: What a piece gives: numbers, text and arrays by name.
Outcome = Mapping[str, Any]
Resume = str | os.PathLike[str] | None
_MOST_IN_FLIGHT = 512
_worker = threading.local()


class Job:
    """What all pieces share. A subclass is a dataclass whose fields pickle, and builds all else when it is needed."""

    label: ClassVar[str]

    def __call__(self, piece: Any) -> Outcome:
        raise NotImplementedError

    def identity(self) -> Any:
        """What tells its outcomes from those of another job: all fields but those that only make it faster."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.compare}  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}  # type: ignore[arg-type]


@dataclass
class Piece:
    #: Tells it from the other pieces of its job, also in a later run.
    key: str
    #: Gives the job's argument. It is not called for a piece that is already done.
    make: Callable[[], Any]
    #: Its share of the progress bar.
    weight: int = 1


def _in_worker(pickled_job: bytes, argument: Any) -> Outcome:
    """Each thread keeps its latest job, whose programs then serve the next pieces too."""
    if getattr(_worker, "pickled", None) != pickled_job:
        _worker.job, _worker.pickled = pickle.loads(pickled_job), pickled_job
    outcome: Outcome = _worker.job(argument)
    return outcome


def _by_executor(job: Job, pieces: Iterable[Piece], executor: Any) -> Iterator[tuple[Piece, Outcome]]:
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise InputError(f"`executor` must be a concurrent.futures.Executor or a Dask client, not {executor!r}")
    pickled = pickle.dumps(job)
    running: dict[Future[Outcome], Piece] = {}

    def finished(timeout: float | None) -> Iterator[tuple[Piece, Outcome]]:
        done = wait(running, timeout, FIRST_COMPLETED).done
        # What succeeded is handed on, and so is saved, before a failure ends the run.
        for future in sorted(done, key=lambda future: future.cancelled() or future.exception() is not None):
            yield running.pop(future), future.result()

    try:
        for piece in pieces:
            running[executor.submit(_in_worker, pickled, piece.make())] = piece
            yield from finished(None if len(running) >= _MOST_IN_FLIGHT else 0)
        while running:
            yield from finished(None)
    finally:
        for future in running:
            future.cancel()


def run(
    job: Job, pieces: list[Piece], executor: Any = None, resume: Resume = None, inputs: Any = None
) -> Iterator[tuple[Piece, Outcome]]:
    """Each piece with its outcome, in any order. `inputs` is what the pieces hold that their keys do not tell."""
    with ExitStack() as stack:
        advance = stack.enter_context(progress(job.label, sum(piece.weight for piece in pieces)))
        store, todo = None, []
        if resume is not None:
            store = stack.enter_context(closing(Store(resume, (job.label, job.identity(), inputs))))
        for piece in pieces:
            if store is not None and (saved := store.get(piece.key)) is not None:
                advance(piece.weight)
                yield piece, saved
            else:
                todo.append(piece)
        results: Any = (
            ((piece, job(piece.make())) for piece in todo) if executor is None else _by_executor(job, todo, executor)
        )
        for piece, outcome in stack.enter_context(closing(results)):
            if store is not None:
                store.put(piece.key, outcome)
            advance(piece.weight)
            yield piece, outcome


def ranges(spans: Iterable[tuple[int, int]]) -> list[Piece]:
    """A piece for each range of numbers, whose argument is that range."""
    return [Piece(f"{span[0]}:{span[1]}", lambda span=span: span, span[1] - span[0]) for span in spans]  # type: ignore[misc]
