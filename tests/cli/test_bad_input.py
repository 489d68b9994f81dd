"""Bad input, output files, and the command as a process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

MODEL, DATA = (Path("examples", name).read_text() for name in ("decay.flatppl", "decay.csv"))


@pytest.fixture
def folder(tmp_path, monkeypatch, file):
    file("m.flatppl", MODEL), file("d.csv", DATA)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def refused(done, *words):
    assert (done.status, done.out) == (2, "")
    assert "Traceback" not in done.err and "unexpected" not in done.err.partition(":")[2][:12]
    for word in words:
        assert word in done.err


@pytest.mark.parametrize("command", ["fit", "check"])
@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("m.flatppl", "log(2)", "log(2))", ["m.flatppl:12:", "lifetime = half_life", "^"]),
        ("m.flatppl", "half_life / log", "halflife / log", ["m.flatppl:12:", "did you mean `half_life`"]),
        ("m.flatppl", ".* duration", ".* [1.0, 2.0]", ["m.flatppl:14:", "36"]),
        ("d.csv", "counts", "count", ["`counts`", "d.csv", "did you mean `count`"]),
        ("d.csv", "\n5.0,2.5", "\n5.0,-2.5", ["d.csv, column `duration`, row 4", "posreals"]),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_place(flatfit_, folder, command, name, old, new, words):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    refused(flatfit_(command, "m.flatppl", "--data", "d.csv"), *words)


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("fit n.flatppl", "did you mean `m.flatppl`"),
        ("fit d.csv", "d.csv:1:"),
        ("fit m.flatppl", "--data FILE"),
        ("fit m.flatppl --data e.csv", "no file e.csv"),
        ("fit m.flatppl --data .", "cannot read"),
        ("fit m.flatppl --data d.csv --data d.csv", "more than once"),
        ("convert m.flatppl", "not a pyhf or HS3 file"),
        ("scan a.json b.json", "a.json"),
        ("fitt", "fit"),
        ("fit ... --target M", "no public binding named `M`"),
        ("fit ... --target lifetime", "not a measure or a likelihood"),
        ("fit ... --measurement m", "no measurements"),
        ("fit ... --start halflife=3", "did you mean `half_life`"),
        ("fit ... --start half_life", "NAME=VALUE"),
        ("fit ... --start half_life=1,5", "NAME=VALUE"),
        ("fit ... --fix half_life=nan", "half_life"),
        ("fit ... --fix half_life=-1", "outside its set"),
        ("fit ... --fix half_life=[1,2]", "half_life"),
        ("fit ... --fix half_life=1 --fix half_life=2", "twice"),
        ("fit ... --bound half_life=3", "NAME=LOW:HIGH"),
        ("fit ... --plot p.bmp", ".png"),
        ("fit ... --report r.txt", ".html"),
        ("fit ... --csv nowhere/r.csv", "no folder nowhere"),
        ("fit ... --csv .", "not a file"),
        ("fit ... --csv d.csv", "is an input"),
        ("fit ... --csv ./m.flatppl", "is an input"),
        ("fit ... --csv r.html --report r.html", "two outputs"),
        ("profile ... --level 95", "between 0 and 1"),
        ("profile ... --points 5", "one parameter"),
        ("posterior ... --method best", "nuts"),
        ("posterior ... --points 5", "--method grid"),
        ("cls ...", "parameter of interest"),
        ("toys ... --resume d.csv", "is an input"),
    ],
)
def test_a_bad_command_line_changes_nothing(flatfit_, folder, line, word):
    refused(flatfit_(*line.replace("...", "m.flatppl --data d.csv").split()), word)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"m.flatppl": MODEL, "d.csv": DATA}


def test_a_file_that_the_model_loads_is_an_input_too(flatfit_, folder, file):
    file("m.flatppl", MODEL + 'more = load_data("k.csv", cartpow(reals, 1))')
    os.link(file("k.csv", "k\n1\n"), folder / "same.csv")
    refused(flatfit_("fit", "m.flatppl", "--data", "d.csv", "--csv", "same.csv"), "is an input")


def test_a_failed_write_leaves_the_old_file(flatfit_, folder, file, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    file("out.csv", "old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    done = flatfit_("fit", "m.flatppl", "--data", "d.csv", "--csv", "out.csv")
    assert (done.status, done.err) == (2, "flatfit: cannot write out.csv: No space left on device\n")
    assert ((folder / "out.csv").read_text(), len(list(folder.iterdir()))) == ("old", 3)


def test_a_missing_extra_names_its_command(flatfit_, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    refused(flatfit_("toys", "m.flatppl", "--scheduler", "unused"), 'pip install ".[dask]"')


def test_names_cannot_steer_the_terminal(flatfit_, folder, file):
    file("d.csv", DATA.replace("counts", "\x1b[2J"))
    refused(flatfit_("fit", "m.flatppl", "--data", "d.csv"), r"\x1b[2J")


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [("--help", {"numpy", "flatppl", "rich"}), ("fit m.flatppl --data d.csv", {"jax", "scipy", "matplotlib", "rich"})],
)
def test_a_process_imports_only_what_it_needs(folder, line, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "flatfit", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout
    assert not unwanted & {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
@pytest.mark.parametrize("work", ["while True: pass", "hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"])
def test_ctrl_c_stops_python_and_a_long_library_call(folder, work):
    script = f"""
import hashlib, signal, flatfit, flatfit.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
def endless(*args, **keywords):
    print(flush=True)
    {work}
flatfit.fit = endless
flatfit.cli.main()
"""
    command = [sys.executable, "-c", script, "fit", "m.flatppl", "--csv", "out.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1] == "flatfit: interrupted\n"
        finally:
            process.kill()
    assert (process.returncode, (folder / "out.csv").exists()) == (130, False)
