"""Input past a limit is refused, in a process with a cap on memory and CPU time. Below the limits, work is linear."""

import json
import os
import subprocess
import sys

import pytest

import flatppl

PROGRAM = r"""
import io, json, pathlib, resource, sys, zipfile
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import flatppl
from flatppl import limits

def chain(first, step, count):
    return "\n".join([first, *(step.format(new=k + 1, old=k) for k in range(count))])

def files(contents, main):
    for name, text in contents.items():
        pathlib.Path(name).write_text(text)
    return main

def archive(entries, size):
    with zipfile.ZipFile("big.zip", "w", zipfile.ZIP_DEFLATED) as file:
        for index in range(entries):
            file.writestr(f"{index}.json", "1")
            file.filelist[-1].file_size = size
    return 'm = load_module("big.zip")'

def sparse(name, size):
    with open(name, "wb") as file:
        file.truncate(size)
    return name

LOADS = 'p = external(reals); a = load_module("m{0}.flatppl", p = p + 1); b = load_module("m{0}.flatppl", p = p + 2)'
CASES = {
    "source": lambda: "#" * (limits.SOURCE_CHARACTERS + 1),
    "source file": lambda: f'm = load_module("{sparse("big.flatppl", 2**29)}")',
    "data file": lambda: f'x = load_data("{sparse("big.csv", limits.DATA_FILE_BYTES + 1)}", reals)',
    "brackets": lambda: "x = " + "(" * 10**7,
    "prefixes": lambda: "x = " + "-" * 5000 + "1",
    "powers": lambda: "x = 1" + "^1" * 5000,
    "suffixes": lambda: "x = v" + "[1]" * 5000,
    "lambdas": lambda: "x = " + "a -> " * 5000 + "1",
    "array": lambda: "x = zeros([100000, 100000])",
    "broadcast": lambda: "v = ones(100000); x = addaxes(v, 0, 1) .* addaxes(v, 1, 0)",
    "outer product": lambda: "v = linspace(0, 1, 100000); x = v * transpose(v)",
    "aggregation": lambda: "v = linspace(0, 1, 100000); x[.i] := exp(v[.i] * v[.j])",
    "gather": lambda: "i = fill(1, 100000); x = eye(2)[i, i]",
    "doubling arrays": lambda: chain("v0 = elementof(cartpow(reals, 2))", "v{new} = cat(v{old}, v{old})", 60),
    "axes": lambda: chain("v0 = 1", "v{new} = [v{old}]", 5000),
    "doubling calls": lambda: chain("f0(x) = x + 1", "f{new}(x) = f{old}(f{old}(x))", 60) + "\ny = f60(1)",
    "doubling measures": lambda: chain("m0 = Normal(0, 1)", "m{new} = superpose(m{old}, m{old})", 60),
    "doubling records": lambda: chain("r0 = (a = 1)", "r{new} = (a = r{old}, b = r{old})", 60),
    "doubling sets": lambda: chain("s0 = reals", "s{new} = cartprod(a = s{old}, b = s{old})", 60),
    "doubling loads": lambda: files(
        {f"m{k}.flatppl": LOADS.format(k + 1) for k in range(30)} | {"m30.flatppl": "p = external(reals)"},
        LOADS.format(0)
    ),
    "chain of functions": lambda: chain("f0(x) = x", "f{new}(x) = f{old}(x) + 1", 3000),
    "chain of measures": lambda: chain("m0 = Normal(0, 1)", "m{new} = weighted(2, m{old})", 3000),
    "chain of laws": lambda: chain("m0 = Normal(0, 1)", "m{new} = lawof(draw(m{old}))", 3000),
    "chain of loads": lambda: files(
        {f"c{k}.flatppl": f'm = load_module("c{k + 1}.flatppl")' for k in range(99)}, 'm = load_module("c0.flatppl")'
    ),
    "archive size": lambda: archive(3, 2**29),
    "archive entries": lambda: archive(limits.ARCHIVE_ENTRIES + 1, 1),
    "!nested too deeply: self-application": lambda: "f(g) = g(g); x = f(f)",
    "!nested too deeply: JSON": lambda: files({"d.json": "[" * 10**6}, 'x = load_data("d.json", reals)'),
    "!not enough memory: large array": lambda: "x = linspace(0, 1, 500000000)",
}
messages = {}
for name, make in CASES.items():
    try:
        messages[name] = repr(flatppl.flatppl(make()))
    except flatppl.CompilationError as error:
        messages[name] = str(error)
print(json.dumps(messages))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are those of Linux")
def test_input_past_a_limit_is_refused(tmp_path):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    for name, message in json.loads(run.stdout).items():
        cause = name[1:].partition(":")[0] if name.startswith("!") else "limit"
        assert cause in message.splitlines()[0] and len(message) < 1500, (name, message)


@pytest.mark.parametrize("opening", ["(", "exp(", "sum([", "-(1 + 2 * ", "identity(x = "])
def test_nesting_below_the_limit_is_accepted(opening):
    levels = 48 if opening[0] in "s-" else 98
    closing = "])" if opening.endswith("[") else ")"
    assert "x" in flatppl.flatppl(f"x = {opening * levels}1{closing * levels}").bindings


def calls_made(text):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        flatppl.flatppl(text).graph()
    finally:
        sys.setprofile(None)
    return count


def _likelihood(n):
    names = [f"p{k}" for k in range(n)]
    lines = [f"{name} = elementof(reals)" for name in names]
    return "\n".join([*lines, f"K = kernelof(draw(Normal({' + '.join(names)}, 1)), {', '.join(names)})"])


@pytest.mark.parametrize(
    "model",
    [
        lambda n: "\n".join(["x0 ~ Normal(0, 1)", *(f"x{k + 1} ~ Normal(x{k} / 2, 1)" for k in range(n))]),
        lambda n: "\n".join([*(f"x{k} = x{k + 1} + {k}" for k in range(n)), f"x{n} = elementof(reals)"]),
        lambda n: f"x = [{', '.join(['1_0', 'pi'] * n)}]",
        _likelihood,
    ],
)
def test_work_grows_linearly(model):
    assert calls_made(model(400)) < 11 * calls_made(model(40))
