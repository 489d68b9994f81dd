"""Each command: its options, and the call that they stand for."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any
lazy from importlib.metadata import version
lazy from pathlib import Path

import typer
from typer import Argument, Option

import flatfit
from flatfit.cli.options import (
    Choices,
    Hidden,
    Inputs,
    Integrate,
    Json,
    Latents,
    Level,
    Measurement,
    Outputs,
    Poi,
    Resume,
    Scheduler,
    Seed,
    Test,
    Traceback,
    choice,
    executor_at,
    pairs,
    with_groups,
)
from flatfit.problems import InputError
lazy from flatfit.cli.check import checked
lazy from flatfit.cli.intervals import profiled
lazy from flatfit.cli.output import deliver, files_read, require_new
lazy from flatfit.data import is_imported, read_model
lazy from flatfit.display.files import write_whole

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit status: 0 for a result that is ok, 1 for one with a problem, 2 for bad input.",
)
Value = Annotated[float, Option(metavar="X", help="The value of the parameter of interest to test.")]
Null = Annotated[float, Option(metavar="X", help="Its value with no signal.")]
PosteriorMethod = choice("auto", "laplace", "grid", "importance", "nested", "nuts")
EvidenceMethod = choice("auto", "laplace", "quadrature", "importance", "nested", "bridge")


def command(function: Callable[..., None]) -> Callable[..., None]:
    return app.command()(with_groups(function))


def _run(inputs: Inputs, outputs: Outputs, work: Callable[..., Any], resume: str | None = None, **options: Any) -> None:
    shared = inputs.keywords()
    read = files_read(shared["model"], inputs.model, inputs.data or ())
    deliver(outputs, read, lambda: work(shared.pop("model"), **shared, **options), resume)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"flatfit {version('flatfit')}")
        raise typer.Exit


@app.callback()
def _flatfit(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Fits, intervals, limits, posteriors and evidence for FlatPPL, pyhf and HS3 models.

    To begin: flatfit fit MODEL --data FILE
    """


@command
def fit(inputs: Inputs, latents: Latents, outputs: Outputs) -> None:
    """The best fit, with errors."""
    _run(inputs, outputs, flatfit.fit, **latents.keywords())


@command
def profile(
    inputs: Inputs,
    *,
    names: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help="By default the parameter of interest, or else all that are free."),
    ] = None,
    level: Level = 0.95,
    points: Annotated[
        int | None, Option(min=2, metavar="N", help="Give the profile itself at N points, for one parameter.")
    ] = None,
    latents: Latents,
    outputs: Outputs,
) -> None:
    """Profile-likelihood intervals."""

    def work(model: Any, **keywords: Any) -> Any:
        return profiled(flatfit.fit(model, **keywords), names or [], level, points)

    _run(inputs, outputs, work, **latents.keywords())


@command
def posterior(
    inputs: Inputs,
    *,
    method: Annotated[PosteriorMethod, Option(help="By default the cheapest that passes its check.")] = "auto",  # type: ignore[valid-type]
    ess: Annotated[int | None, Option(min=1, metavar="N", help="Effective sample size; 2000 by default.")] = None,
    points: Annotated[int | None, Option(min=2, metavar="N", help="Points on each axis of a grid.")] = None,
    seed: Seed = 0,
    integrate: Hidden = Integrate.auto,
    outputs: Outputs,
) -> None:
    """Posterior draws, or the Laplace approximation, or a grid."""
    if points and method != "grid":
        raise InputError("--points is for --method grid")
    if ess and method in ("laplace", "grid"):
        raise InputError(f"--method {method} makes no draws, so it takes no --ess")
    options: dict[str, Any] = {"points": points} if method == "grid" else {"seed": seed}
    if method not in ("laplace", "grid"):
        options |= {"method": str(method), **({"ess": ess} if ess else {})}
    work = getattr(flatfit, method if method in ("laplace", "grid") else "posterior")
    _run(inputs, outputs, work, integrate=str(integrate), **options)


@command
def evidence(
    inputs: Inputs,
    *,
    method: Annotated[EvidenceMethod, Option(help="By default the first that passes its check.")] = "auto",  # type: ignore[valid-type]
    seed: Seed = 0,
    integrate: Hidden = Integrate.auto,
    outputs: Outputs,
) -> None:
    """The log evidence, with its error."""
    work, options = (flatfit.laplace, {}) if method == "laplace" else (flatfit.evidence, {"method": str(method)})
    _run(inputs, outputs, work, seed=seed, integrate=str(integrate), **options)


@command
def cls(
    inputs: Inputs, *, value: Value = 1.0, null: Null = 0.0, test: Test, scheduler: Scheduler = None, outputs: Outputs
) -> None:
    """A hypothesis test: CLs, observed and expected."""
    with executor_at(scheduler) as executor:
        _run(inputs, outputs, flatfit.hypotest, value=value, null=null, executor=executor, **test.keywords())


@command
def limit(
    inputs: Inputs, *, level: Level = 0.95, null: Null = 0.0, test: Test, scheduler: Scheduler = None, outputs: Outputs
) -> None:
    """The CLs upper limit, observed and expected."""
    with executor_at(scheduler) as executor:
        _run(inputs, outputs, flatfit.upper_limit, level=level, null=null, executor=executor, **test.keywords())


@command
def impacts(
    inputs: Inputs, *, poi: Poi = None, scheduler: Scheduler = None, resume: Resume = None, outputs: Outputs
) -> None:
    """How far each nuisance parameter moves the result."""
    with executor_at(scheduler) as executor:

        def work(model: Any, **keywords: Any) -> Any:
            return flatfit.fit(model, **keywords).impacts(poi, executor=executor, resume=resume)

        _run(inputs, outputs, work, resume)


@command
def toys(
    inputs: Inputs,
    *,
    truth: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Draw at this value; else at --fix, --start or the file's.")
    ] = None,
    n: Annotated[int, Option("--n", "-n", min=1, metavar="N", help="The number of toys.")] = 1000,
    first: Annotated[int, Option(min=0, metavar="N", help="The number of the first, to split a study.")] = 0,
    seed: Seed = 0,
    scheduler: Scheduler = None,
    resume: Resume = None,
    outputs: Outputs,
) -> None:
    """Draw data sets from the model and fit each."""
    options = {"truth": pairs("--truth", truth), "n": n, "first": first, "seed": seed}
    with executor_at(scheduler) as executor:
        _run(inputs, outputs, partial(flatfit.toys, resume=resume), resume, executor=executor, **options)


@command
def scan(
    *,
    background: Annotated[str, Argument(metavar="BACKGROUND", help="A pyhf workspace.")],
    patchset: Annotated[str, Argument(metavar="PATCHSET", help="Its pyhf patch set.")],
    patch: Annotated[list[str] | None, Option(metavar="NAME", help="Test only this patch. It may be repeated.")] = None,
    value: Value = 1.0,
    measurement: Measurement = None,
    choices: Choices,
    test: Test,
    scheduler: Scheduler = None,
    resume: Resume = None,
    outputs: Outputs,
) -> None:
    """CLs for each signal of a pyhf patch set."""
    options = {"patches": patch or None, "measurement": measurement, **choices.keywords(), **test.keywords()}
    with executor_at(scheduler) as executor:
        work = partial(flatfit.scan, Path(background), Path(patchset), value, executor=executor, resume=resume)
        deliver(outputs, [background, patchset], partial(work, **options), resume)


@command
def check(
    inputs: Inputs,
    *,
    strict: Annotated[bool, Option("--strict", help="List older spellings, and end with 1 if there are any.")] = False,
    explain: Annotated[bool, Option("--explain", help="Say how a fit would run, and why.")] = False,
    json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Check a model and its data, and list what it declares."""
    _run(inputs, Outputs(json=json), checked, strict=strict, explain=explain)


@command
def convert(
    *,
    file: Annotated[str, Argument(metavar="FILE", help="A pyhf or HS3 file: .json or .json.gz.")],
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Save it, not print it.")] = None,
    measurement: Measurement = None,
    traceback: Traceback = False,
) -> None:
    """Write a pyhf or HS3 model as FlatPPL."""
    if not is_imported(file):
        raise InputError(f"{file} is not a pyhf or HS3 file, whose name ends in .json or .json.gz")
    require_new([output], [file])
    source = read_model(file, measurement).source
    if output:
        write_whole(output, source.encode())
    else:
        sys.stdout.write(source)
