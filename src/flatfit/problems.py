"""What can be wrong with a result, and the errors that take the place of one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

ProblemKind = Literal[
    "at_bound",
    "not_identified",
    "unbounded",
    "multimodal",
    "no_finite_start",
    "poor_approximation",
    "not_smooth",
    "not_converged",
]
_MOST_NAMED = 8


@dataclass(frozen=True)
class Problem:
    """`parameters` are the flat labels that it concerns. `message` names the cause and a remedy."""

    kind: ProblemKind
    parameters: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class FitWarning(UserWarning):
    """A result has a problem other than `at_bound`."""


class FitError(Exception):
    """There is no result at all. `problems` says why."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = tuple(problems)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


class InputError(ValueError):
    """An argument or a data file cannot be used. The message names the place and the cause."""


def whole_number(value: Any, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"`{name}` must be an integer from {least} to {most:,}, not {value!r}")
    return int(value)


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_extra(module: str, extra: str, feature: str) -> Any:
    """Imports a package that is installed only on request."""
    try:
        return import_module(module)
    except ImportError:
        command = f'pip install ".[{extra}]"'
        raise ImportError(f"{feature} needs the package `{module}`; in your clone of flatfit, run: {command}") from None


def is_ok(problems: Iterable[Problem]) -> bool:
    return all(problem.kind == "at_bound" for problem in problems)


def warn_of(problems: Iterable[Problem]) -> None:
    """Issues a `FitWarning` for each problem but `at_bound`, at the line of the user's own call."""
    package, frame, level = str(Path(__file__).parent), sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    for problem in problems:
        if problem.kind != "at_bound":
            warnings.warn(str(problem), FitWarning, stacklevel=level)


def listed(labels: Sequence[str]) -> str:
    """Labels for a sentence: "`a`, `b` and `c`"."""
    names = [f"`{label}`" for label in labels[:_MOST_NAMED]]
    if len(labels) > _MOST_NAMED:
        names.append(f"{len(labels) - _MOST_NAMED} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]])) if names else "the parameters"
