"""What every result can do: print, go through JSON, become a frame, and write a report."""

import dataclasses
import html.parser
import json
import os
import pickle
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flatfit
import flatppl
from flatfit.display.tables import as_csv, rounded
from flatfit.results import Result

HOSTILE = "<img src=x onerror=document.title=1>$\\x{$"
SOURCE = """# </pre><script>document.title = 1</script>
n = external(posintegers)
kind = external(cartpow(posintegers, n))
seen = external(cartpow(reals, n))
re = elementof(reals)
im = elementof(reals)
mean = re .+ im .* kind
z = complex(re, im)
y ~ Normal.(mean, 1.0)
L = likelihoodof(kernelof(y, re = re, im = im), seen)
"""
MODEL, DATA = flatppl.flatppl(SOURCE), {"kind": ["inf", HOSTILE, "inf", HOSTILE], "seen": [3.0, 1.0, 4.0, 2.0]}


@cache
def fit():
    return flatfit.fit(MODEL, data=DATA)


MAKERS = {
    "fit": fit,
    "interval": lambda: fit().interval("im"),
    "profile": lambda: fit().profile("im", 5),
    "contour": lambda: fit().contour("re", "im"),
    "derived": lambda: fit().derived("z"),
    "impacts": lambda: fit().impacts("im"),
    "goodness": lambda: fit().goodness_of_fit(),
    "hypotest": lambda: flatfit.hypotest(MODEL, data=DATA, poi="im", value=3),
    "significance": lambda: flatfit.significance(MODEL, data=DATA, poi="im"),
    "upper_limit": lambda: flatfit.upper_limit(MODEL, data=DATA, poi="im"),
    "toys": lambda: flatfit.toys(MODEL, data=DATA, truth=fit(), n=20, seed=5),
    "fit_many": lambda: flatfit.fit_many(MODEL, datasets=[DATA] * 3),
    "laplace": lambda: flatfit.laplace(MODEL, data=DATA),
    "grid": lambda: flatfit.grid(MODEL, data=DATA),
    "marginal": lambda: made("grid").marginal("im"),
    "evidence": lambda: flatfit.evidence(MODEL, data=DATA),
    "posterior": lambda: flatfit.posterior(MODEL, data=DATA),
    "summary": lambda: made("posterior").summary(),
}


@cache
def made(kind):
    return MAKERS[kind]()


def assert_same(loaded, original):
    if dataclasses.is_dataclass(original):
        for field in dataclasses.fields(original):
            if not field.name.startswith("_"):
                assert_same(getattr(loaded, field.name), getattr(original, field.name))
    elif isinstance(original, Mapping):
        assert list(loaded) == list(original)
        assert_same(list(loaded.values()), list(original.values()))
    elif isinstance(original, tuple | list):
        for pair in zip(loaded, original, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(loaded, original)


class Page(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def is_inert(self):
        return all(tag != "script" and not {"src", "href", "onerror"} & set(own) for tag, own in self.elements)


@pytest.mark.parametrize("kind", MAKERS)
def test_every_result_prints_and_goes_through_json(kind):
    result = made(kind)
    assert json.loads(result.to_json(), parse_constant=pytest.fail)["result"] == type(result).__name__
    assert_same(flatfit.load_result(result.to_json()), result)
    notebook = Page(result._repr_html_())
    assert notebook.is_inert()
    assert result.table().title in notebook.text and result.table().title in str(result)
    assert result.to_frame().columns == list(result.records())
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.problems = ()


@pytest.mark.parametrize("kind", MAKERS)
def test_every_result_writes_a_report_that_says_how_to_repeat_it(kind, tmp_path):
    made(kind).report(tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    assert page.is_inert()
    assert all(part in page.text for part in (SOURCE, kind, "1 = <img", f"numpy {np.__version__}"))
    assert re.search(r"Data( sets)? SHA-256\w{64}", page.text)
    assert "is not drawn" not in page.text
    assert sum(tag == "img" for tag, _ in page.elements) == len(made(kind).plots())
    assert (kind == "toys") == ("Seed5" in page.text)


def test_the_data_checksum_follows_the_numbers_and_not_their_container(tmp_path, monkeypatch):
    monkeypatch.setattr(flatfit.Fit, "plots", lambda self: {})

    def checksum(data):
        flatfit.fit(MODEL, data=data).report(tmp_path / "r.html")
        return re.search(r"Data SHA-256(\w{64})", Page((tmp_path / "r.html").read_text()).text)[1]

    (tmp_path / "d.csv").write_text("seen;kind\n3;2\n1;1\n4;2\n2;1\n")
    assert checksum(DATA) == checksum(tmp_path / "d.csv") != checksum({**DATA, "seen": [3, 1, 4, 2.001]})


@pytest.mark.skipif(not shutil.which("chromium"), reason="no browser on PATH")
def test_a_browser_shows_the_problems_first_and_runs_nothing(tmp_path):
    with pytest.warns(flatfit.FitWarning):
        flatfit.fit(MODEL, data={**DATA, "kind": [HOSTILE] * 4}).report(tmp_path / "r.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    shown = subprocess.run([*command, "--dump-dom", (tmp_path / "r.html").as_uri()], capture_output=True, timeout=120)
    page = Page(shown.stdout.decode())
    assert page.is_inert()
    assert page.text.strip().startswith("Maximum of L")
    places = [page.text.index(part) for part in ("Not OK.", "not_identified", f"1 = {HOSTILE}", "Plots", SOURCE)]
    assert places == sorted(places)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Sample(Result):
    values: Mapping
    names: tuple


def test_numbers_that_are_not_finite_and_names_that_look_like_them():
    values = {"a": np.array([[np.nan, np.inf], [-np.inf, 1.0]]), "b": np.nan, "c": 1 + 2j, "d": np.array([])}
    result = Sample(values=values, names=("nan", "inf"), problems=(flatfit.Problem("unbounded", ("inf",), "nan"),))
    assert json.loads(result.to_json())["values"]["a"] == [["nan", "inf"], ["-inf", 1.0]]
    assert_same(flatfit.load_result(result.to_json()), result)
    assert_same(pickle.loads(pickle.dumps(result)), result)
    with pytest.raises(TypeError):
        result.values["b"] = 1
    with pytest.raises(ValueError, match="read-only"):
        result.values["a"][0] = 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read"),
        ("{}", "not a flatfit result"),
        ('{"format_version": 99}', "upgrade"),
        ('{"format_version": 1, "result": "Fit", "problems": [1]}', "damaged"),
        ("absent.json", "absent.json"),
    ],
)
def test_what_is_no_result_is_refused(text, message):
    with pytest.raises(flatfit.InputError, match=message):
        flatfit.load_result(text)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.23456, 0.0123, "1.235"),
        (1.23456, 0.0996, "1.23"),
        (-0.0004, 0.5, "0.00"),
        (123456.0, 789.0, "123460"),
        (6.02214e23, 3.4e19, "6.02214e+23"),
        (1.60218e-19, 2.1e-22, "1.6022e-19"),
        (9.6e3, 2e5, "1e+04"),
        (1.5, 2e-9, "1.5000000000"),
        (1.23456789, np.nan, "1.23457"),
        (2.0, 0.0, "2"),
        (np.inf, 1.0, "inf"),
    ],
)
def test_rounding(value, error, text):
    assert rounded(value, error) == text


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e6, 1e6), st.floats(1e-250, 1e250))
def test_rounding_moves_a_value_by_a_small_part_of_its_error(ratio, error):
    assert abs(float(rounded(ratio * error, error)) - ratio * error) <= 0.051 * error


def test_csv_keeps_text_from_becoming_a_formula_and_numbers_as_they_are():
    text = as_csv({"=a": ["@b", " -c", 'd,"e"'], "x": np.array([-0.1, 1e-300, np.nan])})
    assert text.splitlines() == ["'=a,x", "'@b,-0.1", "' -c,1e-300", '"d,""e""",nan']
