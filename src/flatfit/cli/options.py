"""The options that several commands share, in groups, and their meaning in Python."""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from flatfit.problems import InputError, require_extra
lazy from flatfit.data import read_model

Seed = Annotated[int, Option(min=0, metavar="N", help="Seed of the random numbers.")]
Level = Annotated[float, Option(metavar="P", help="Confidence level.")]
Poi = Annotated[str | None, Option(metavar="NAME", help="Parameter of interest. A pyhf or HS3 file names its own.")]
Measurement = Annotated[str | None, Option(metavar="NAME", help="The pyhf measurement or HS3 analysis to read.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the fits on this Dask scheduler's workers.")]
Resume = Annotated[str | None, Option(metavar="FILE", help="Keep finished work here, and go on from what it holds.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Traceback = Annotated[bool, Option("--traceback", help="Show Python's traceback of an error.")]
#: Spaces and commas inside brackets belong to a name or a list.
_NEXT_PAIR = re.compile(r",\s*(?=[^\s,=\[\]]+(?:\[[\d, ]+\])?\s*=)")


def choice(*words: str) -> Any:
    return StrEnum("Choice", {word: word for word in words})


Integrate, Backend = choice("auto", "laplace", "quadrature"), choice("numpy", "jax")
Hidden = Annotated[Integrate, Option(help="How hidden draws are integrated out.")]  # type: ignore[valid-type]
Statistic = choice("qtilde", "q", "q0", "t")


def _numbers(text: str) -> Any:
    if not text.strip().startswith("["):
        return float(text)
    return json.loads(re.sub(r"[^\s,\[\]]+", lambda number: json.dumps(float(number[0])), text))


def _range(text: str) -> tuple[Any, Any]:
    low, high = (_numbers(end) if end.strip() else None for end in text.split(":"))
    return low, high


def pairs(option: str, items: list[str] | None, read: Callable[[str], Any] = _numbers) -> dict[str, Any] | None:
    """["a=1,b=2", "c=[3,4]"] as a dict."""
    found = {}
    for pair in (pair for item in items or () for pair in _NEXT_PAIR.split(item)):
        name, _, text = (part.strip() for part in pair.rpartition("="))
        try:
            value = read(text)
        except ValueError:
            value = None
        if value is None or not name:
            form = "NAME=LOW:HIGH, such as a=0:10 or a=0:" if read is _range else "NAME=VALUE, such as a=1.5 or b=[1,2]"
            raise InputError(f"{option} {pair}: write {form}")
        if name in found:
            raise InputError(f"{option} gives `{name}` twice")
        found[name] = value
    return found or None


@dataclass(kw_only=True)
class Choices:
    start: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Start a parameter here.")] = None
    fix: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Hold a parameter at a value.")] = None
    bound: Annotated[
        list[str] | None, Option(metavar="NAME=LOW:HIGH", help="Keep a parameter in a range; an end may be empty.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        return {
            "start": pairs("--start", self.start),
            "fixed": pairs("--fix", self.fix),
            "bounds": pairs("--bound", self.bound, _range),
        }


@dataclass(kw_only=True)
class _Files:
    model: Annotated[str, Argument(metavar="MODEL", help="A FlatPPL file or bundle, or a pyhf or HS3 file.")]
    data: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="A data file, or NAME=FILE for one external. Repeat it for several."),
    ] = None
    target: Annotated[str | None, Option(metavar="NAME", help="The likelihood or posterior to use.")] = None
    measurement: Measurement = None


@dataclass(kw_only=True)
class Inputs(Choices, _Files):
    search: Annotated[
        bool | None, Option("--search/--no-search", help="Look for other maxima. By default, if a start is missing.")
    ] = None
    backend: Annotated[Backend | None, Option(help="Who does the arithmetic. By default the work decides.")] = None  # type: ignore[valid-type]

    def keywords(self) -> dict[str, Any]:
        """Those that every entry point takes."""
        return {
            "model": read_model(self.model, self.measurement),
            "target": self.target,
            "data": self.data or None,
            **super().keywords(),
            "search": self.search,
            "backend": self.backend and str(self.backend),
        }


@dataclass(kw_only=True)
class Latents:
    integrate: Hidden = Integrate.auto
    reml: Annotated[bool, Option("--reml", help="Restricted maximum likelihood.")] = False

    def keywords(self) -> dict[str, Any]:
        return {"integrate": str(self.integrate), "reml": self.reml}


@dataclass(kw_only=True)
class Test:
    poi: Poi = None
    statistic: Annotated[Statistic, Option(help="The test statistic.")] = Statistic.qtilde  # type: ignore[valid-type]
    toys: Annotated[
        int | None, Option(min=1, metavar="N", help="Use N toys for each hypothesis, not the asymptotic formulas.")
    ] = None
    seed: Seed = 0

    def keywords(self) -> dict[str, Any]:
        return {**vars(self), "statistic": str(self.statistic)}


@dataclass(kw_only=True)
class Outputs:
    json: Json = False
    csv: Annotated[str | None, Option(metavar="FILE", help="Save the table, with all digits.")] = None
    plot: Annotated[str | None, Option(metavar="FILE", help="Save a plot as .png, .svg or .pdf.")] = None
    report: Annotated[str | None, Option(metavar="FILE.html", help="Save a report as one page.")] = None
    traceback: Traceback = False


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Shows Typer the fields of each dataclass argument as options of the command itself."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}

    def call(**given: Any) -> Any:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        return command(**given)

    flat = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]])
    ]
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return call


@contextmanager
def executor_at(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    distributed = require_extra("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"there is no Dask scheduler at {scheduler}: {error}") from None
    with client:
        yield client
