"""CSV and its relatives, as people and spreadsheets save them."""

import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flatppl
from flatfit import InputError
from flatfit.data import bind

MODEL = flatppl.flatppl("""
n = external(posintegers)
site = external(cartpow(posintegers, n))
peak_load = external(cartpow(posreals, n))
shift = external(cartpow(reals, n))
visits = external(cartpow(nonnegintegers, n))
passed = external(cartpow(booleans, n))
""")
ONE = flatppl.flatppl("n = external(posintegers)\nx = external(cartpow(reals, n))")
ROWS = [
    ["site", "peak_load", "shift", "visits", "passed", "note"],
    ["Süd", "1234.5", "-0.25", "12", "true", "fine"],
    ["Nord Ost", "2.125", "1e-3", "0", "false", ""],
    ["Süd", "30", "7", "3000", "true", "n/a"],
]
EXPECTED = {
    "n": 3,
    "site": [2, 1, 2],
    "peak_load": [1234.5, 2.125, 30],
    "shift": [-0.25, 0.001, 7],
    "visits": [12, 0, 3000],
    "passed": [True, False, True],
}


def written(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


CLEAN = written()
COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
SAME = {
    "clean": CLEAN,
    "tabs": written(delimiter="\t"),
    "semicolons": written(delimiter=";"),
    "bars": written(delimiter="|"),
    "spaces": written([row[:5] for row in ROWS], delimiter=" ").replace(" 1", "    1"),
    "decimal commas": written(COMMAS, delimiter=";"),
    "quoted decimal commas": written(COMMAS),
    "thousands points": written(COMMAS, delimiter=";").replace("1234,5", "1.234,5").replace("3000", "3.000"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("3000", '"3,000"'),
    "thousands spaces": written(COMMAS, delimiter=";").replace("1234", "1\N{NARROW NO-BREAK SPACE}234"),
    "minus sign": CLEAN.replace("-0", "\N{MINUS SIGN}0"),
    "Fortran exponent": CLEAN.replace("1e-3", "1.0D-03"),
    "whole floats": CLEAN.replace(",12,", ",12.0,").replace("3000", "3e3"),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "NO"),
    "ones and zeros": CLEAN.replace("true", "1").replace("false", "0"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "space after separator": written(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows": CLEAN.replace("\n", ",\n").replace("note,", "note"),
    "short row": CLEAN.replace("false,", "false"),
    "CRLF": written(lineterminator="\r\n"),
    "CR": written(lineterminator="\r"),
    "CRLF twice": written(lineterminator="\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n").replace("fine", "fine\n,,,,,\n  "),
    "title": 'Loads, "by site"\nsite,Hamburg\n\n' + CLEAN,
    "padded title": "Loads,,,,,\n,,,,,\n" + CLEAN,
    "sep line": "sep=;\n" + written(delimiter=";"),
    "comments": "# site and shift\n# " + CLEAN.replace("fine", "fine\n# checked, twice") + "# end\n",
    "header in words": CLEAN.replace("peak_load", " Peak load (kN)").replace("visits", "VISITS"),
    "index column": "".join(f"{at or ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())),
    "line break in a cell": CLEAN.replace("fine", '"two\nlines"'),
    "inch marks": CLEAN.replace("fine", '5" pipe').replace("n/a", '7" pipe'),
    "repeated unused name": CLEAN.replace("note", "note,note").replace("fine", "a,b"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": written(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accent": CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}", 1),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def read(tmp_path):
    def bound(content, model=MODEL):
        path = tmp_path / "d.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return bind(model, path)

    return bound


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_clean_values(read, form):
    module, codings = read(SAME[form])
    assert {name: np.asarray(module.constant(name)).tolist() for name in EXPECTED} == EXPECTED
    assert codings == {"site": ("Nord Ost", "Süd")}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.125", "", r"column `peak_load`, row 5 \(data row 2\): the cell is empty"),
        ("2.125", "n/a", r'`peak_load`, row 5 .*"n/a" is not a number'),
        ("2.125", "NaN", r"`peak_load`, row 5 .*NaN"),
        ("2.125", "0", r"`peak_load`, row 5 .*0.0 is not in posreals"),
        ("2.125", '"2,5"', r"`peak_load`, row \d .*another decimal mark"),
        ("2.125", "10\N{SUPERSCRIPT TWO}", r"`peak_load`, row 5 .*not a number"),
        (",12,", ",many,", r'`visits`, row 4 .*"many" is not a number'),
        ("3000", "2.5", r"`visits`, row 6 .*2.5 is not a whole number"),
        ("3000", "-1", r"`visits`, row 6 .*-1 is not in nonnegintegers"),
        ("3000", "1e30", r"`visits`, row 6 .*does not fit"),
        ("false", "maybe", r'`passed`, row 5 .*"maybe" is not true'),
        ("Nord Ost", "", r"`site`, row 5 .*the cell is empty"),
        ("Nord Ost", "süd.", r'`site`, row 5 .*"süd." is nearly the label "Süd"'),
        ("Nord Ost", "#N/A", r"`site`, row 5 .*missing value"),
        ("1234.5", "1,234.5", r"row 4: it has 7 cells, but the table has 6"),
        ("fine", '"fine', r"row 4: a quote"),
        ("n/a\n", "n/a\nTotal,1266.6,6.751,3012,true,\n", r'row 7: "Total" marks a summary'),
        ("note", "shift", r"`shift` is given more than once"),
    ],
)
def test_a_bad_cell_is_named_by_its_row_in_the_file(read, old, new, message):
    with pytest.raises(InputError, match=rf"d\.csv.*{message}|{message}.*d\.csv"):
        read("A title\n\n" + CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1.234\n2.500\n", [1.234, 2.5]),
        ("x\tk\n1.234\t1\n", [1.234]),
        ("x\n1,234\n2,5\n", [1.234, 2.5]),
        ("x;k\n1,234;0,5\n2;1\n", [1.234, 2]),
        ("x;k\n1.234;0.5\n2;1\n", [1.234, 2]),
        ("x;k\n1.234;0,5\n2;1\n", [1234, 2]),
        ("x;k\n1.234.567;1\n2.000;1\n", [1234567, 2000]),
        ("1.5\n2.5\n\n", [1.5, 2.5]),
        ("x\n1\n2\n3,5\n", [1, 2, 3.5]),
        ("x;k\n1.234;1\n2;1\n", "row 2 .* could be 1.234 or 1234"),
        ('x,k\n2,1\n"1,234",1\n', "row 3 .* could be 1.234 or 1234"),
        ("x\n1,234\n", "could be 1.234 or 1234"),
        ("x\n1\n\n2\n", "row 3: the row is blank"),
        ("x\n\n1\n2\n", "row 2: the row is blank"),
        ('x\n1\n2\n""\n', "row 4 .* the cell is empty"),
        ("x\n", "no rows of data"),
        (" \n\n", "is empty"),
    ],
)
def test_what_is_ambiguous_is_settled_by_the_rest_of_the_file_or_refused(read, text, expected):
    if isinstance(expected, list):
        assert read(text, ONE).module.constant("x").tolist() == expected
    else:
        with pytest.raises(InputError, match=expected):
            read(text, ONE)


def test_a_declared_length_shows_that_a_blank_row_is_no_empty_cell(read):
    assert read("x\n1\n\n2\n", flatppl.flatppl("x = external(cartpow(reals, 2))")).module.constant("x").tolist() == [
        1,
        2,
    ]
    with pytest.raises(InputError, match="row 3: the row is blank"):
        read("x\n1\n\n2\n", flatppl.flatppl("x = external(cartpow(reals, 3))"))


def test_counts_with_units_are_not_taken_for_labels(read):
    with pytest.raises(InputError, match='"5 cts" is not a number'):
        read("k\n5 cts\n7 cts\n", flatppl.flatppl("k = external(cartpow(nonnegintegers, 2))"))


def test_faults_and_marks_far_down_a_file_are_found(read):
    lines = ["x;k", *["1.234;1"] * 3000]
    assert read("\n".join([*lines, "0.5;1"]), ONE).module.constant("x")[[0, -1]].tolist() == [1.234, 0.5]
    with pytest.raises(InputError, match="row 3002: it has 3 cells"):
        read("\n".join([*lines, "0.5;1;2"]), ONE)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.text('ab ,;"\n\t#', max_size=6)), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
)
def test_whatever_the_unused_cells_hold_no_number_is_lost_or_changed(tmp_path_factory, rows, separator, mark):
    path = tmp_path_factory.mktemp("any") / "d.csv"
    cells = [[f"{x:.16e}".replace(".", mark), note] for x, note in rows]
    path.write_text(written([["x", "note"], *cells], delimiter=separator))
    assert bind(ONE, path).module.constant("x").tolist() == [x for x, _ in rows]
