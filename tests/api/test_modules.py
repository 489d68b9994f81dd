"""Modules, contexts, bundles and inspection."""

import hashlib
import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from flatppl import CompilationError, Context, Fixed, Reference, flatppl, load
from flatppl.api.literals import as_python
from flatppl.api.module import evaluator_of, graph_of, outdated_spellings

MODEL = """
    # é
    n = external(posintegers)
    y = external(cartpow(reals, n))
    a = elementof(posreals)
    b = elementof(cartpow(interval(0, inf), [2, 3]))
    _twice = 2 * a
    z ~ Gamma(_twice, 1)
    w ~ iid(Normal(z, 1), n)
    K = kernelof(w, shape = z)
    L = likelihoodof(K, y)
    prior = lawof((z = z))
    alias = a
"""


def value(module, name):
    return as_python(evaluator_of(module)(graph_of(module).bindings[name]))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def test_parsing_and_inspection_import_no_heavy_package():
    program = f"""
import sys, flatppl
m = flatppl.flatppl({MODEL!r}).set(n=1, y=[1.0])
[repr(b) for b in m.bindings.values()], m.parameters, m.graph(), m.query("a"), m.pack()
print([name for name in ("jax", "scipy", "polars", "matplotlib") if name in sys.modules])"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_bindings():
    m = flatppl(MODEL, name="m")
    assert repr(m) == "<Module m: 10 bindings: n, y, a, b, z, w, K, L, ...>"
    assert m.a is m.bindings["a"] and "prior" in dir(m) and not hasattr(m, "_twice") and not hasattr(m, "c")
    assert repr(m.a) == "<Binding a: real parameter, line 5: elementof(posreals)>"
    assert [m.bindings[name].kind for name in ("y", "a", "z", "alias")] == [
        "observation",
        "parameter",
        "draw",
        "derived",
    ]
    assert [binding.phase for binding in (m.y, m.a, m.z, m.prior)] == [
        "fixed",
        "parametric",
        "stochastic",
        "parametric",
    ]
    assert (m.y.shape, m.y.size, m.w.shape, m.b.shape, m.b.size, m.a.shape, m.L.shape) == (
        (None,),
        None,
        (None,),
        (2, 3),
        6,
        (),
        None,
    )
    assert m.b.domain == {"set": "cartpow", "of": {"set": "nonnegreals"}, "shape": (2, 3)}
    assert m.prior.domain == {"set": "record", "fields": ({"name": "z", "set": {"set": "nonnegreals"}},)}
    assert m.z.source == "z ~ Gamma(_twice, 1)" == MODEL.encode()[slice(*m.z.span)].decode()
    assert (m.z.location, m.z.dependencies) == (("m", 8, 5), ("a",))
    bound = m.set(y=[1, 2], n=2)
    assert (bound.y.kind, bound.y.source, bound.y.location, bound.y.value_type) == ("derived", None, None, "real[2]")
    assert bound.L.inputs == bound.K.inputs == {"shape": {"set": "nonnegreals"}} and bound.a.inputs is None
    assert [b.value_type for b in (bound.L, bound.K, bound.prior)] == [
        "likelihood",
        "kernel",
        "measure(record(z: real))",
    ]
    assert (repr(m.parameters), repr(m.parameters["a"])) == ("<Parameters a, b>", "<Parameter a in posreals>")
    with pytest.raises(AttributeError, match="no pyhf settings record"):
        _ = m.pyhf
    with pytest.raises(AttributeError):
        m.a = 1


@pytest.mark.parametrize(
    ("written", "tree", "size"),
    [
        ("interval(-inf, 2)", {"set": "interval", "lo": "-inf", "hi": 2.0}, 1),
        ("cartpow(cartpow(booleans, 2), 3)", {"set": "cartpow", "of": {"set": "booleans"}, "shape": (3, 2)}, 6),
        ("cartpow(stdsimplex(4), 3)", {"set": "cartpow", "of": {"set": "stdsimplex", "n": 4}, "shape": (3,)}, 12),
        ("cartprod(reals, posintegers)", {"set": "cartprod", "of": ({"set": "reals"}, {"set": "posintegers"})}, 2),
        (
            "cartpow(cartprod(a = complexes), 5)",
            {
                "set": "cartpow",
                "shape": (5,),
                "of": {"set": "record", "fields": ({"name": "a", "set": {"set": "complexes"}},)},
            },
            5,
        ),
        ("rngstates", {"set": "rngstates"}, None),
        ("anything", {"set": "anything"}, None),
    ],
)
def test_set_trees(written, tree, size):
    x = flatppl(f"x = elementof({written})").x
    assert (x.domain, x.size) == (tree, size)


def test_dependencies():
    m = flatppl(MODEL)
    assert (m.upstream("w"), m.downstream("n")) == (("n", "a", "z"), ("y", "w", "K", "L"))
    assert ("a", "z") in m.graph().edges and '"a" -> "z";' in m.graph().to_dot()
    assert list(m.slice("z").bindings) == ["a", "z"]
    assert m.set(n=1, y=[3.0]).slice(["y", "alias"]).constant("y") == [3.0]
    with pytest.raises(KeyError):
        m.upstream("_twice")


def test_the_graph_in_networkx():
    m = flatppl("a = elementof(reals); _b = 2 * a; y ~ Normal(_b, 1); z = y + a; alone = 1")
    graph = m.graph().to_networkx()
    assert graph.is_directed() and set(graph.edges) == {("a", "y"), ("a", "z"), ("y", "z")}
    assert dict(graph.nodes(data="kind")) == {"a": "parameter", "y": "draw", "z": "derived", "alone": "derived"}
    assert graph.nodes["y"]["binding"] is m.y


def test_constants():
    m = flatppl('r = (a = -1, b = fixed(2.5), c = [1, -inf], d = u, e = (f = "x")); s = (true, [[1], [2]]); u = 1 + 1')
    np.testing.assert_equal(
        m.constant("r"), {"a": -1, "b": Fixed(2.5), "c": [1, -np.inf], "d": Reference("u"), "e": {"f": "x"}}
    )
    assert m.constant("s")[0] is True and m.constant("s")[1].dtype == np.int64
    with pytest.raises(CompilationError) as caught:
        m.constant("u")
    assert caught.value.stage == "constant"


class ArrowProducer:
    def __arrow_c_stream__(self, requested_schema=None):
        return pa.table({"k": [1, 2], "x": [0.5, 1.5]}).__arrow_c_stream__(requested_schema)


COLUMNS = {"k": [1, 2], "x": [0.5, 1.5]}


@pytest.mark.parametrize(
    "table",
    [
        COLUMNS,
        pd.DataFrame(COLUMNS, index=[7, 3]),
        pl.DataFrame(COLUMNS),
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        ArrowProducer(),
    ],
)
def test_tables(table):
    m = flatppl("t = external(cartpow(cartprod(x = reals, k = integers), 2)); row = t[2]").set(t=table)
    assert value(m, "row") == {"x": 1.5, "k": 2}


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"v": [1.0, np.nan]}, ValueError, "`v` is NaN or missing in row 2"),
        ({"v": [1.0, None]}, TypeError, "not None in row 2"),
        ({"v": [1.0, "x"]}, TypeError, "not 'x' in row 2"),
        ({"v": {1, 2}}, TypeError, "must hold numbers"),
        ({"v": (1.0, 2.0)}, CompilationError, "not a tuple"),
        ({"v": [1.0]}, CompilationError, "`v` has 1 rows, but its set asks for 2"),
        ({"v": [1.0, -2.0]}, CompilationError, "`v` is -2.0 in row 2, which is not in posreals"),
        ({"n": 2.0}, CompilationError, "must be integer"),
        ({"n": 2**70}, ValueError, "64 bits"),
        ({"t": pl.DataFrame({"a": [1, None]})}, ValueError, "`a` has no value in row 2"),
        ({"t": pd.DataFrame([[1, 2]], columns=["a", "a"])}, ValueError, "repeated column"),
        ({"t": pa.table([[1], [2]], names=["a", "a"])}, ValueError, "repeated column"),
        ({"c": 1}, CompilationError, "not an unbound external"),
    ],
)
def test_bad_values(given, error, message):
    m = flatppl("v = external(cartpow(posreals, 2)); n = external(integers); t = external(anything); c = 1")
    with pytest.raises(error, match=message):
        m.set(**given)


def test_values_are_copied():
    given = np.ones(3000)
    m = flatppl("v = external(cartpow(reals, 3000))").set(v=given)
    given[:] = m.constant("v")[:] = 0
    assert m.constant("v").sum() == 3000


def test_error_attributes(tmp_path):
    write(tmp_path, {"main.flatppl": 'a = load_module("a.flatppl")', "a.flatppl": 'x = 1\ns = "é"; y = oops'})
    with pytest.raises(CompilationError) as caught:
        load(tmp_path)
    error, source = pickle.loads(pickle.dumps(caught.value)), str(tmp_path / "a.flatppl")
    assert (error.source, error.span, error.import_chain) == (source, (20, 24), (str(tmp_path / "main.flatppl"),))
    assert str(error) == f'{source}:2:14: infer: {error.message}\n    s = "é"; y = oops\n                 ^^^^'


def test_registry(tmp_path):
    context = Context()
    m = flatppl("c = external(reals); d = 2 * c", context=context).set(c=1.5)
    context.register("a/m.flatppl", m)
    assert value(flatppl('x = load_module("a/m.flatppl").d', context=context), "x") == 3
    assert value(flatppl('x = load_module("m.flatppl").d', context=context, name="a/q.flatppl"), "x") == 3
    with pytest.raises(CompilationError, match="already registered"):
        context.register("a/m.flatppl", m)
    with pytest.raises(TypeError):
        context.register("b", "d = 1")
    with pytest.raises(TypeError):
        hash(context)
    write(tmp_path, {"a/m.flatppl": "d = 0"})
    with pytest.raises(CompilationError, match="ambiguous"):
        flatppl('m = load_module("a/m.flatppl")', context=context, source_path=tmp_path / "host.py")
    other = Context()
    assert other != context
    other.register("a/m.flatppl", flatppl(m.source).set(c=1.5))
    assert other == context


def test_a_context_keeps_what_it_first_read(tmp_path):
    context, path = Context(), write(tmp_path, {"m.flatppl": "x = 1"}) / "m.flatppl"
    first = context.load(path)
    path.write_text("x = 2")
    assert context.load(path) == first != load(path)


BUNDLE = {
    "main.flatppl": 'lib = load_module("sub/lib.flatppl")\nx = sum(lib.d)',
    "sub/lib.flatppl": 'd = load_data("../d.json", cartpow(reals, 2))',
    "d.json": "[1, 2]",
}


def test_equality_goes_by_content(tmp_path):
    a, b = load(write(tmp_path / "a", BUNDLE)), load(write(tmp_path / "b", BUNDLE))
    assert a == b and hash(a) == hash(b)
    assert a != load(write(tmp_path / "c", BUNDLE | {"d.json": "[1, 3]"}))
    m = flatppl("x = external(reals)")
    assert m.set(x=1) == m.set(x=1.0) != m.set(x=2) != m


@pytest.mark.parametrize("folder", ["", "only/"])
def test_zip_bundles(tmp_path, folder):
    (tmp_path / "m.flatppl.zip").write_bytes(content := zipped({folder + name: text for name, text in BUNDLE.items()}))
    assert value(load(tmp_path / "m.flatppl.zip"), "x") == value(Context().load_bundle("m", content), "x") == 3
    assert value(flatppl('x = load_module("m.flatppl.zip").x', source_path=tmp_path / "host.py"), "x") == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text", "not a ZIP"),
        (zipped({"a/main.flatppl": "", "b/main.flatppl": ""}), "no `main.flatppl`"),
        (zipped({"main.flatppl": "", "/absolute": ""}), "unsafe"),
        (zipped({"main.flatppl": "", "a\\..\\..\\b": ""}), "unsafe"),
        (zipped({"a/main.flatppl": 'x = load_data("../a/d.json", reals)', "a/d.json": "1"}), "outside the bundle"),
        (zipped({"main.flatppl": 'x = load_module("/main.flatppl")'}), "outside the bundle"),
        (zipped({"main.flatppl": "x = 1" * 9}).replace(b"main.flatppl", b"mein.flatppl", 1), "cannot unpack"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_bundles(content, message):
    with pytest.raises(CompilationError, match=message):
        Context().load_bundle("m.zip", content)


@pytest.mark.parametrize(
    "path", ["../outside.json", "link.json", "{folder}/outside.json", "file://{folder}/outside.json"]
)
def test_a_folder_cannot_reach_outside(tmp_path, path):
    text = f'x = load_data("{path.format(folder=tmp_path)}", reals)'
    write(tmp_path, {"outside.json": "4", "bundle/main.flatppl": text})
    (tmp_path / "bundle/link.json").symlink_to(tmp_path / "outside.json")
    assert value(load(tmp_path / "bundle/main.flatppl"), "x") == 4
    with pytest.raises(CompilationError, match="outside the bundle"):
        load(tmp_path / "bundle")


def test_urls_come_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATPPL_CACHEDIR", str(tmp_path))
    for name, text in BUNDLE.items():
        key = hashlib.sha256(f"https://example.invalid/m/{name}".encode()).hexdigest()
        write(tmp_path, {f"v1/objects/{key[:2]}/{key}.{name.partition('.')[2]}": text})
    module = load("https://example.invalid/m/main.flatppl#part")
    assert value(module, "x") == 3 and module == Context().load_bundle("m", zipped(BUNDLE))
    with pytest.raises(CompilationError, match="nothing is downloaded"):
        load("https://example.invalid/absent.flatppl")


def test_packing_and_pickling_need_no_files(tmp_path):
    context = Context()
    context.register("reg.flatppl", flatppl("c = external(reals)").set(c=4.0))
    context.register("unused.flatppl", flatppl("u = 1"))
    text = """
        far = load_module("../far"); reg = load_module("reg.flatppl"); inf = 0; record = 0
        a = external(cartprod(m = cartpow(reals, [2, 1]), z = cartpow(cartpow(complexes, 1), 2), f = booleans))
        n = external(nonnegintegers); e = external(cartpow(cartprod(k = integers), n)); s = external(anything)
        x = far.x + reg.c + a.m[1, 1] + lengthof(e)"""
    given = {"a": {"m": [[0.1], [-np.inf]], "z": [[1j], [2]], "f": True}, "n": 0, "e": {"k": []}, "s": ('q"\n', 2)}
    write(tmp_path / "far", BUNDLE)
    module = load(write(tmp_path, {"near/m.flatppl": text}) / "near/m.flatppl", context=context).set(**given)
    module.save(tmp_path / "m.zip", include_context=True)
    pickled, packed = pickle.dumps(module), module.pack()
    (tmp_path / "far/d.json").unlink()
    for copy in (pickle.loads(pickled), load(tmp_path / "m.zip"), context.load_bundle("m", packed)):
        assert copy == module and value(copy, "x") == 7.1
        np.testing.assert_equal(value(copy, "a"), given["a"])
    assert load(tmp_path / "m.zip").context == context != Context().load_bundle("m", packed).context


def test_a_missing_data_file_waits_until_it_is_needed(tmp_path):
    module = flatppl('outputs = load_data("absent.json", reals)', source_path=tmp_path / "host.py")
    for use in (module.compile, lambda: module.save(tmp_path / "m.zip"), lambda: outdated_spellings(module)):
        with pytest.raises(CompilationError, match=r"host.py:1:\d+: load: cannot read .*absent.json"):
            use()
    assert not list(tmp_path.iterdir())
