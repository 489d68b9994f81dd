"""`load_data` in each format."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
from helpers import evaluate

import flatppl

TABLE = "cartpow(cartprod(k = nonnegintegers, x = reals, f = booleans), 2)"
COLUMNS = {"x": [0.5, -1e3, 7.0], "note": ["a", "b", None], "k": [3, 0, -1], "f": [True, False, True]}


def arrow(columns, writer=pa.ipc.new_file):
    table, buffer = pa.table(columns), io.BytesIO()
    with writer(buffer, table.schema) as file:
        file.write_table(table)
    return buffer.getvalue()


def safetensors(tensors):
    header, content = {"__metadata__": {}}, b""
    for key, (dtype, array) in tensors.items():
        offsets = [len(content), len(content := content + array.tobytes())]
        header[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content


@pytest.fixture
def read(tmp_path):
    def read(suffix, content, valueset):
        path = tmp_path / f"d.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return evaluate(f'out = load_data("{path.as_posix()}", {valueset})')

    return read


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("json", json.dumps(COLUMNS)),
        ("json", '\ufeff[{"x": 0.5, "k": 3.0, "f": true}, {"f": false, "k": 0, "x": -1000}, {"other": 1}]'),
        ("csv", 'x,note,k,f\n0.5,"a, b",3,true\n-1e3,,0,false\nnone,c,-1,maybe\n\n'),
        ("CSV", '\ufeff# comment\r\n"x", k ,f\r\n"0.5", 3.0,1\r\n# another\r\n\r\n-1000,+0,0'),
        ("wsv", "# comment\n  x \t k f\n0.5   3 TRUE  \n\n-1e3 0 FALSE\n"),
        ("arrow", arrow(COLUMNS)),
        ("arrows", arrow(COLUMNS, pa.ipc.new_stream)),
        (
            "safetensors",
            safetensors(
                {
                    "x": ("F16", np.float16(COLUMNS["x"])),
                    ".k.": ("I8", np.int8([3, 0])),
                    "f": ("BOOL", np.array([True, False])),
                }
            ),
        ),
    ],
    ids=lambda item: str(item)[:11],
)
def test_tables(read, suffix, content):
    got = read(suffix, content, TABLE)
    np.testing.assert_equal(got, {"k": [3, 0], "x": [0.5, -1000], "f": [True, False]})
    assert [column.dtype.kind for column in got.values()] == ["i", "f", "b"]


@pytest.mark.parametrize(
    ("suffix", "content", "valueset", "expected"),
    [
        ("json", "2.5", "posreals", 2.5),
        ("json", "[[1, 2], [3, 4], [5, 6]]", "cartpow(reals, [2, 2])", [[1, 2], [3, 4]]),
        ("json", '{"n": 2, "r": {"v": [1, 2, 3]}}', "cartprod(r = cartprod(v = cartpow(reals, 1)))", {"r": {"v": [1]}}),
        ("csv", "only\n1\n-inf\n3\n", "cartpow(reals, 2)", [1, -np.inf]),
        ("csv", "a,b\n1,9007199254740993\n", "cartprod(b = integers)", {"b": 2**53 + 1}),
        (
            "arrow",
            arrow({"s": [{"v": [1, 2]}, {"v": [3, 4]}]}),
            "cartpow(cartprod(s = cartprod(v = cartpow(reals, 2))), 2)",
            {"s": {"v": [[1, 2], [3, 4]]}},
        ),
        (
            "safetensors",
            safetensors({"l1.w": ("BF16", np.uint16([[0x3FC0, 0xC000]]))}),
            "cartprod(l1 = cartprod(w = cartpow(reals, [1, 2])))",
            {"l1": {"w": [[1.5, -2]]}},
        ),
    ],
    ids=lambda item: str(item)[:11],
)
def test_other_values(read, suffix, content, valueset, expected):
    np.testing.assert_equal(read(suffix, content, valueset), expected)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "k\n1\n", r"`k` of `.*d.csv` ends after row 1, but its set asks for 2"),
        ("csv", "k\n1\n-2\n", r"`k` of `.*d.csv` is -2 in row 2, which is not in nonnegintegers"),
        ("csv", "k\n1\n2.5\n", r"`k` of `.*d.csv` is 2.5 in row 2"),
        ("csv", "k\n1\n1e30\n", r"`k` of `.*d.csv` does not fit in a 64-bit integer in row 2"),
        ("csv", "k\n1\ntwo\n", r'`k` of `.*d.csv` is "two", which is not a number, in row 2'),
        ("csv", "k\n1\nnan\n", r"`k` of `.*d.csv` is NaN or missing in row 2"),
        ("csv", "k,j\n1,2\n,3\n", r"`k` of `.*d.csv` has no value in row 2"),
        ("csv", "k\n1\n\n2\n3\n", "row 2 has no value"),
        ("csv", "K,j\n1,2\n", "no field `k`: it has `K`, `j`; did you mean `K`"),
        ("csv", "k,k\n1,2\n", "`k` occurs twice"),
        ("csv", "k\n1,2\n3,4\n", "cannot read"),
        ("csv", "", "cannot read"),
        ("wsv", "k j\n1 2\n3\n", "row 2 has 1 values"),
        ("json", '[{"k": 1}, {"j": 2}]', r"row 2 of `.*d.json` has no field `k`"),
        ("json", '{"k": [1, null]}', r"`k` of `.*d.json` must hold numbers, not None in row 2"),
        ("json", '{"k": [1, 2', "cannot read .* line 1"),
        ("arrow", arrow({"k": [1, None]}), "has no value in row 2"),
        ("arrow", b"ARROW1 and nothing else", "cannot read"),
        ("safetensors", b"\xff" * 9, "no safetensors header"),
        ("safetensors", safetensors({"k": ("F32", np.float32([1, 2]))}), "must be integer, but is real"),
        ("safetensors", safetensors({"k": ("I64", np.int8([1, 2]))}), "does not fit its bytes"),
        ("safetensors", safetensors({"k": ("I8", np.int8([1, 2])), "k.j": ("I8", np.int8([1]))}), "a prefix"),
        ("txt", "k", "reads `.json`"),
    ],
    ids=lambda item: str(item)[:11],
)
def test_bad_data(read, suffix, content, message):
    with pytest.raises(flatppl.CompilationError, match=message):
        read(suffix, content, "cartprod(k = cartpow(nonnegintegers, 2))")
