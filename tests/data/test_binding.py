"""Which data go to which external, from every kind of source."""

import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import flatfit
import flatppl
from flatfit import InputError
from flatfit.data import bind, read_model

TEXT = """
n = external(posintegers)
x = external(cartpow(reals, n))
k = external(cartpow(nonnegintegers, n))
group = external(cartpow(posintegers, n))
"""
MODEL = flatppl.flatppl(TEXT)
COLUMNS = {"x": [0.5, 1.234, -2.0], "k": [3.0, 0.0, 7.0], "group": ["g10", "g2", "g10"], "unused": [None, 1.0, None]}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
USED = {name: np.array(COLUMNS[name]) for name in ("x", "k", "group")}
STRUCTURED = np.rec.fromarrays(USED.values(), names=list(USED))


def constants(model, data, *names):
    module = bind(flatppl.flatppl(model) if isinstance(model, str) else model, data).module
    return [np.asarray(module.constant(name)).tolist() for name in names]


def saved(name, write):
    def make(folder):
        write(folder / name)
        return str(folder / name)

    return make


SOURCES = {
    "lists": COLUMNS,
    "arrays": USED,
    "tuples and decimals": {**COLUMNS, "x": tuple(Decimal(str(x)) for x in COLUMNS["x"])},
    "numbers as text": {**COLUMNS, "x": ["0.5", 1.234, "-2"], "k": ["3", "0", "7"]},
    "another case": {name.upper(): column for name, column in COLUMNS.items()},
    "records": RECORDS,
    "structured": STRUCTURED,
    "pandas": pd.DataFrame(COLUMNS),
    "pandas with its own types": pd.DataFrame(COLUMNS).convert_dtypes().astype({"group": "category"}).set_index("x"),
    "polars": pl.DataFrame(COLUMNS),
    "lazy polars": pl.LazyFrame(COLUMNS).cast({"group": pl.Categorical}),
    "arrow": pa.table(COLUMNS),
    "arrow batch": pa.record_batch(COLUMNS),
    "series": {"x": pd.Series(COLUMNS["x"]), "k": pl.Series(COLUMNS["k"]), "group": pa.array(COLUMNS["group"])},
    "two sources": [{"x": COLUMNS["x"]}, pl.DataFrame(COLUMNS).drop("x")],
    "parquet": saved("d.parquet", pl.DataFrame(COLUMNS).write_parquet),
    "feather": saved("d.feather", pl.DataFrame(COLUMNS).write_ipc),
    "json columns": saved("d.json", lambda path: path.write_text(json.dumps(COLUMNS), "utf-16")),
    "json rows": saved("d.JSON", lambda path: path.write_text(json.dumps(RECORDS, indent=1))),
    "json of pandas": saved("d.json", pd.DataFrame(COLUMNS).to_json),
    "json lines": saved("d.jsonl", pl.DataFrame(COLUMNS).write_ndjson),
    "npz": saved("d.npz", lambda path: np.savez(path, **USED, unused=np.array([None]))),
    "npy": saved("d.npy", lambda path: np.save(path, STRUCTURED)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_values(kind, tmp_path):
    data = SOURCES[kind](tmp_path) if callable(SOURCES[kind]) else SOURCES[kind]
    assert constants(MODEL, data, "n", "x", "k", "group") == [3, COLUMNS["x"], [3, 0, 7], [2, 1, 2]]
    assert bind(MODEL, data).codings == {"group": ("g2", "g10")}


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("name", "column"), [("x", [1.0, None, 2.0]), ("k", [1, None, 2]), ("group", ["a", None, "b"])]
)
def test_a_missing_value_names_its_column_and_row(make, name, column):
    with pytest.raises(InputError, match=f"column `{name}`, row 2: .*(no value|missing)"):
        bind(MODEL, make({**COLUMNS, name: column}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": [1, 2]}, "column `k`: it has 2 values, but .* 3 values; `n` is 3 from the data, column `x`"),
        ({"n": 4}, "column `x`: it has 3 values, but .* 4 values"),
        ({"x": np.ones((3, 2))}, r"`x` must be a vector, but has the shape \[3, 2\]"),
        ({"x": [[1, 2], [3], [4, 5]]}, "row 2: this row has 1 values"),
        ({"x": np.ma.array([1.0, 2, 3], mask=[0, 0, 1])}, "row 3: there is no value"),
        ({"x": [1, 2j, 3]}, "row 2: 2j is not a real number"),
        ({"x": np.arange(3).astype("datetime64[D]")}, "dates or times"),
        ({"x": [1, 10**400, 3]}, "row 2: 10* is too large"),
        ({"x": [1, {}, 3]}, "row 2: {} is not a number"),
        ({"x": [], "k": [], "group": []}, "the size that the data, column `x` gives: 0 is not in posintegers"),
        ({"group": [1, "b", 2]}, 'row 2: "b" is not a number'),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        bind(MODEL, {**COLUMNS, **change})


@pytest.mark.parametrize(
    ("declaration", "data", "sizes"),
    [
        ("x = external(cartpow(reals, [n, m]))", {"x": np.ones((4, 2))}, [4, 2]),
        ("x = external(cartpow(cartpow(reals, m), n))", {"x": np.ones((4, 2))}, [4, 2]),
        ("x = external(cartpow(reals, n + 1))\ny = external(stdsimplex(m))", {"x": [1, 2, 3], "y": [0.5, 0.5]}, [2, 2]),
        ("x = external(cartpow(reals, n * m))", {"x": np.ones(6), "n": 2, "m": 3}, [2, 3]),
        ("t = external(cartpow(cartprod(a = reals, b = cartpow(reals, m)), n))", {"a": [1], "b": [[1, 2]]}, [1, 2]),
        ("x = external(cartpow(reals, n))", {"x": [1, 2], "n": [30, 30], "m": [5, 5]}, [2, 5]),
        ("g = external(cartpow(integers, n))\nu = elementof(cartpow(reals, m))\nv = u[g]", {"g": [3, 1]}, [2, 3]),
    ],
)
def test_sizes_follow_from_the_data(declaration, data, sizes):
    assert constants(f"n = external(posintegers)\nm = external(posintegers)\n{declaration}", data, "n", "m") == sizes


def test_a_length_may_be_computed_from_other_data():
    model = "k = external(cartpow(posintegers, 2))\nx = external(cartpow(reals, sum(k)))"
    assert constants(model, {"k": [1, 2], "x": [4, 5, 6]}, "x") == [[4, 5, 6]]


def test_letter_case_is_ignored_only_where_that_is_unambiguous():
    model = flatppl.flatppl("ab = external(reals)\nAB = external(reals)")
    assert constants(model, {"ab": 1, "Ab": 2}, "ab", "AB") == [1, 2]
    with pytest.raises(InputError, match="could be"):
        bind(model, {"Ab": 1})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("1,2\n3,4\n5,6\n", ""),
        ("1 2\n3 4\n5 6\n", "X="),
        ("1,0;2,0\n3;4\n5;6\n", "X="),
        ("age,height\n1,2\n3,4\n5,6\n", "X="),
        ("X2,y,X1\n2,0,1\n4,0,3\n6,0,5\n", ""),
        (",a,b\n0,1,2\n1,3,4\n2,5,6\n", "X="),
    ],
)
def test_a_matrix_from_a_file(tmp_path, text, named):
    (tmp_path / "m.txt").write_text(text)
    model = "n = external(posintegers)\np = external(posintegers)\nX = external(cartpow(reals, [n, p]))"
    assert constants(model, f"{named}{tmp_path}/m.txt", "X") == [[[1, 2], [3, 4], [5, 6]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,NA\n3,4\n5,6\n", 'row 1: "NA" is not a number'),
        ("1,oops\n3,4\n5,6\n", 'row 1: "oops" is not a number'),
        ("1,2\n3,4,5\n5,6,7\n7,8,9\n", 'row 2: "3,4,5" is not a number'),
        ("0,1\n3.5,4\n5,6\n", "row 1: this could be data, or the column numbers"),
        (",0,1\n0,4.5,2\n1,6,3\n", "row 1: this could be data, or the column numbers"),
    ],
)
def test_a_first_row_is_not_lost_as_a_header_nor_a_header_read_as_data(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        constants("n = external(posintegers)\nX = external(cartpow(reals, [n, 2]))", tmp_path / "m.csv")


def test_bare_arrays_are_named_by_the_caller_or_by_their_file(tmp_path):
    for name in ("x", "other"):
        np.save(tmp_path / name, [1.0, 2.0])
    model = "x = external(cartpow(reals, 2))\ny = external(cartpow(reals, 2))\ns = external(posreals)"
    for data in (
        [tmp_path / "x.npy", f"y={tmp_path}/other.npy", "s=2.5"],
        {"x": [1, 2], "y": tmp_path / "other.npy", "s": 2.5},
    ):
        assert constants(model, data, "x", "y", "s") == [[1, 2], [1, 2], 2.5]
    with pytest.raises(InputError, match="has no column names"):
        constants(model, tmp_path / "other.npy")
    with pytest.raises(InputError, match="the model has no external `z`"):
        constants(model, f"z={tmp_path}/x.npy")


def test_tables_and_records_take_loose_columns_or_a_table_of_their_own(tmp_path):
    model = flatppl.flatppl("n = external(posintegers)\nt = external(cartpow(cartprod(x = reals, k = integers), n))")
    (tmp_path / "t.csv").write_text("k,x\n3,0.5\n0,1.234\n7,-2\n")
    for data in (COLUMNS, {"t": pd.DataFrame(COLUMNS)}, {"t": RECORDS}, f"t={tmp_path}/t.csv", tmp_path / "t.csv"):
        table = bind(model, data).module.constant("t")
        assert (table["x"].tolist(), table["k"].tolist()) == (COLUMNS["x"], [3, 0, 7])
    with pytest.raises(InputError, match="no column `k`"):
        bind(model, {"x": [1.0]})


def test_columns_that_index_one_array_share_their_coding():
    model = flatppl.flatppl("""
        teams = external(posintegers)
        home = external(cartpow(posintegers, 2))
        away = external(cartpow(posintegers, 2))
        day = external(cartpow(posintegers, 2))
        skill = elementof(cartpow(reals, teams))
        edge = skill[home] .- skill[away]
    """)
    data = {"home": ["A", "B"], "away": ["C", "B"], "day": ["C", "D"]}
    assert constants(model, data, "teams", "home", "away", "day") == [3, [1, 2], [3, 2], [1, 2]]


def test_short_labels_may_differ_in_case():
    assert bind(MODEL, {**COLUMNS, "group": ["aa", "AA", "Aa"]}).codings == {"group": ("AA", "Aa", "aa")}


def test_new_data_replace_bound_ones_and_keep_the_coding():
    first = bind(MODEL, COLUMNS)
    module = bind(first.module, {"x": [1.0], "k": [1], "group": ["g10"]}, codings=first.codings).module
    assert (module.constant("n"), module.constant("group").tolist()) == (1, [2])
    with pytest.raises(InputError, match='"g3" is not one of the fitted labels'):
        bind(MODEL, {"x": [1.0], "k": [1], "group": ["g3"]}, codings=first.codings)


def test_bound_data_are_copies():
    x = np.arange(1000.0)
    module = bind(MODEL, {"x": x}).module
    x[0] = 5
    assert module.constant("x")[0] == 0


def test_no_data_leave_the_module_as_it_is():
    assert bind(MODEL, None).module is MODEL


def test_what_is_missing_is_named_with_the_near_name():
    with pytest.raises(InputError, match=r"no column `counts` in the data.*did you mean `count`"):
        flatfit.fit("examples/decay.flatppl", data={"time": [0], "duration": [1], "count": [3]})
    with pytest.raises(InputError, match=r"no file examples/decai.csv; did you mean `decay.csv`"):
        flatfit.fit("examples/decay.flatppl", data="examples/decai.csv")
    with pytest.raises(InputError, match=r"did you mean `decay.flatppl`"):
        read_model("examples/decay.flatpl")
    with pytest.raises(InputError, match="is not used"):
        bind(flatppl.flatppl("a = 1"), {"a": 2})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.parquet", b"PAR1 not really PAR1", "cannot read"),
        ("d.parquet", b"PAR1 cut short", "not a whole"),
        ("d.npz", b"PK\x03\x04 cut short", "cannot read"),
        ("d.npy", b"\x93NUMPY\x01\x00", "cannot read"),
        ("d.csv.gz", b"\x1f\x8b\x08 cut short", "cannot read"),
        ("d.json", b'{"x": [1,\n]}', "line [12] column"),
        ("d.json", b'{"x": [1], "x": [2]}', "`x` occurs twice"),
        ("d.json", b"[" * 100_000, "cannot read"),
        ("d.json", b'{"x": "examples/decay.csv"}', "is not a number"),
        ("d.xlsx", b"PK", "save the sheet as CSV"),
        ("d.pkl", b"\x80\x04", "not a whole"),
        ("d.csv", bytes(range(256)) * 4, r"d\.csv"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        bind(MODEL, tmp_path / name)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.0, None]))
    with pytest.raises(InputError, match="pickled"):
        bind(MODEL, tmp_path / "x.npy")


def test_arrays_and_labels_need_no_table_library(tmp_path):
    np.savez(tmp_path / "d.npz", **USED)
    script = f"""
import sys, flatppl, flatfit.data
for data in ({COLUMNS}, sys.argv[1]):
    flatfit.data.bind(flatppl.flatppl({TEXT!r}), data)
print(sorted({{"polars", "pandas", "narwhals", "scipy", "jax"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "d.npz"], text=True).strip() == "[]"
