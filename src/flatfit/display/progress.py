"""A progress bar on standard error, where that is a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

#: In seconds. Work that ends sooner shows no bar, and does not pay for importing Rich.
_QUIET = 0.3


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Gives `advance(amount=1)`, which counts towards `total`. The bar is erased at the end."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    began, done, bar = time.monotonic(), 0.0, None

    def advance(amount: float = 1) -> None:
        nonlocal done, bar
        done += amount
        if bar is None and on_terminal and time.monotonic() - began >= _QUIET:
            bar = stack.enter_context(_bar(description, total))
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance


def _bar(description: str, total: float | None) -> Any:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(description, total=total)
    return bar
