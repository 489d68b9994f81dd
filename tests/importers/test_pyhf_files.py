"""Sources, names, patches, settings and refusals."""

import copy
import gzip
import io
import json

import numpy as np
import pyhf
import pytest
from importing import log_likelihood, modifier, workspace

import flatppl
from flatppl.api.module import settings_of
from flatppl.importers import documents
from flatppl.importers.formats import from_json
from flatppl.importers.json_patch import patched
from flatppl.pyhf import PatchSet

TEXT = json.dumps(workspace())


def test_every_kind_of_source(tmp_path):
    (tmp_path / "w.json").write_text(TEXT, encoding="utf-8-sig")
    (tmp_path / "w.json.gz").write_bytes(gzip.compress(TEXT.encode()))
    stream = io.BytesIO(TEXT.encode())
    sources = [f"  \n{TEXT}", tmp_path / "w.json", str(tmp_path / "w.json.gz"), io.StringIO(TEXT), stream]
    assert {flatppl.from_pyhf(source).source for source in sources} == {from_json(tmp_path / "w.json.gz").source}
    assert not stream.closed


def test_the_old_layout():
    spec = workspace()
    counts = {entry["name"]: entry["data"] for entry in spec["observations"]}
    old = {"channels": spec["channels"], "data": counts, "toplvl": {"measurements": spec["measurements"]}}
    assert flatppl.from_pyhf(json.dumps(old)).source == flatppl.from_pyhf(TEXT).source


def test_a_model_without_a_workspace():
    spec = workspace()
    text = json.dumps({"channels": spec["channels"], **spec["measurements"][0]["config"], "poi": ""})
    module = flatppl.from_pyhf(text).set(sr_observed=[57, 30], cr_observed=[101.5])
    values = {name: entry.init for name, entry in settings_of(module).parameters.items()}
    assert log_likelihood(module, values) == log_likelihood(flatppl.from_pyhf(TEXT), values)
    assert (module.pyhf.poi, module.pyhf.measurement) == (None, None)
    with pytest.raises(flatppl.CompilationError, match="only a model"):
        flatppl.from_pyhf(text, measurement="main")


def test_names_stay_text():
    kept = ["JES_1", "exp", "sum", "cat", "Normal", "likelihood", "expected", "hepphys", "elementof", "array", "gamma"]
    changed = ["JES-1", "JES.1", "", "_", "_x_", "1st", "pi", "in", "reals", "record", "é", 'a")\nb = load_module("c\\']
    spec = workspace()
    spec["channels"][0]["name"] = spec["observations"][0]["name"] = '3l "tight"\n'
    spec["channels"][0]["samples"][0]["modifiers"] += [
        modifier(name, "normsys", {"lo": 0.9, "hi": 1.1}) for name in kept + changed
    ]
    module = flatppl.flatppl(flatppl.from_pyhf(json.dumps(spec)).source)
    bindings = {name: entry.name for name, entry in module.pyhf.par_map.items()}
    assert [bindings[name] for name in (*kept, "JES-1", "JES.1", "k-factor")] == [
        *kept,
        "JES_1_2",
        "JES_1_3",
        "k_factor",
    ]
    assert set(changed) < bindings.keys() and module.pyhf.channels[0].name == '3l "tight"\n'
    model = pyhf.Workspace(spec).model()
    pars = np.linspace(0.5, 1.5, model.config.npars)
    values = {entry.name: pars[entry.slice] for entry in module.pyhf.par_map.values()}
    found = log_likelihood(module, values, settings_of(module).likelihood)
    assert found == pytest.approx(model.logpdf(pars, pyhf.Workspace(spec).data(model))[0], rel=1e-12)


BKG, CONFIG = "/channels/0/samples/1", "/measurements/0/config"
AT_BKG, AT_CONFIG = "$.channels[0].samples[1]", "$.measurements[0].config"


@pytest.mark.parametrize(
    ("path", "value", "place", "cause"),
    [
        ("/channels", [], "$.channels", "empty"),
        ("/channels/1/name", "sr", "$.channels[1]", "already used"),
        ("/channels/0/samples", [], "$.channels[0].samples", "empty"),
        (f"{BKG}/name", "sig", AT_BKG, "already used"),
        (f"{BKG}/data", [], f"{AT_BKG}.data", "empty"),
        (f"{BKG}/data/1", "3", f"{AT_BKG}.data[1]", "finite number"),
        (f"{BKG}/data/1", float("nan"), f"{AT_BKG}.data[1]", "finite number"),
        ("/channels/0/samples/0/data", [1.0], "$.channels[0].samples[0].data", "2 bins"),
        (f"{BKG}/modifiers/0", 3, f"{AT_BKG}.modifiers[0]", "an object"),
        (f"{BKG}/modifiers/0/type", "shape", f"{AT_BKG}.modifiers[0].type", "unknown modifier type"),
        (f"{BKG}/modifiers/0/name", None, f"{AT_BKG}.modifiers[0].name", "a string"),
        (f"{BKG}/modifiers/0/data", None, f"{AT_BKG}.modifiers[0].data", "an object"),
        (f"{BKG}/modifiers/0/data/lo_data", [1.0], f"{AT_BKG}.modifiers[0].data.lo_data", "2 values"),
        (f"{BKG}/modifiers/1/data/lo", 0, f"{AT_BKG}.modifiers[1].data.lo", "positive"),
        (f"{BKG}/modifiers/1/name", "mu", f"{AT_BKG}.modifiers[1]", "but a normfactor"),
        (f"{BKG}/modifiers/2", modifier("fk", "shapesys", [1, 1]), "$.channels[0].samples[2].modifiers[0]", "twice"),
        (f"{BKG}/modifiers/2", modifier("shape", "shapefactor"), f"{AT_BKG}.modifiers[2]", "2 bins here but 1"),
        ("/observations/0/name", "x", "$.observations", "`sr` has no observation"),
        ("/observations/0/data/1", -1, "$.observations[0].data[1]", "at least 0"),
        (f"{CONFIG}/poi", "muu", f"{AT_CONFIG}.poi", "did you mean `mu`"),
        (f"{CONFIG}/parameters", [], f"{AT_CONFIG}.parameters", "needs a setting with `sigmas`"),
        (f"{CONFIG}/parameters/0/inits", [1, 1], f"{AT_CONFIG}.parameters[0].inits", "1 value"),
        (f"{CONFIG}/parameters/0/sigmas", [0], f"{AT_CONFIG}.parameters[0].sigmas[0]", "positive"),
        (f"{CONFIG}/parameters/0/bounds", [[2, 1]], f"{AT_CONFIG}.parameters[0].bounds[0]", "lower bound"),
    ],
)
def test_refusals_give_the_path(path, value, place, cause):
    with pytest.raises(flatppl.CompilationError, match=cause) as caught:
        flatppl.from_pyhf(TEXT, patch=json.dumps([{"op": "replace", "path": path, "value": value}]))
    assert caught.value.stage == "pyhf" and caught.value.message.startswith(f"{place}: ")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"channels": [}', "line 1, column 15"),
        (b"\xff\xfe", "not UTF-8"),
        (gzip.compress(TEXT.encode())[:-20], "cannot read"),
        (b"[" * 200_000, "nested too deeply"),
        (b"[]", "expected an object"),
        (b"{}", "neither"),
        (b'{"patches": []}', "patch set"),
    ],
    ids=range(7),
)
def test_unreadable_files(content, cause):
    with pytest.raises(flatppl.CompilationError, match=cause):
        from_json(io.BytesIO(content))


def test_wrong_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"json\.dumps"):
        flatppl.from_pyhf(workspace())
    with pytest.raises(ValueError, match="auxiliary"):
        flatppl.from_pyhf(TEXT, auxiliary="free")
    with pytest.raises(flatppl.CompilationError, match="`main`, `other one`"):
        flatppl.from_pyhf(TEXT, measurement="third")
    with pytest.raises(flatppl.CompilationError, match="No such file"):
        flatppl.from_pyhf(tmp_path / "missing.json")
    with pytest.raises(AttributeError, match="no pyhf settings record"):
        _ = flatppl.flatppl("a = 1").pyhf


@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        ({"op": "add", "path": "/a/-", "value": 3}, {"a": [1, 2, 3], "b/~": {}}),
        ({"op": "add", "path": "/a/0", "value": 3}, {"a": [3, 1, 2], "b/~": {}}),
        ({"op": "remove", "path": "/b~1~0"}, {"a": [1, 2]}),
        ({"op": "replace", "path": "", "value": 1}, 1),
        ({"op": "move", "from": "/a/0", "path": "/a/1"}, {"a": [2, 1], "b/~": {}}),
        ({"op": "copy", "from": "/a", "path": "/b~1~0/c"}, {"a": [1, 2], "b/~": {"c": [1, 2]}}),
        ({"op": "test", "path": "/a/1", "value": 2}, {"a": [1, 2], "b/~": {}}),
        ({"op": "test", "path": "/a/1", "value": 3}, None),
        ({"op": "add", "path": "/a/3", "value": 3}, None),
        ({"op": "replace", "path": "/c", "value": 3}, None),
        ({"op": "remove", "path": "/a/01"}, None),
        ({"op": "swap", "path": "/a"}, None),
    ],
)
def test_json_patch(step, wanted):
    document, patch = {"a": [1, 2], "b/~": {}}, documents.read(json.dumps([step]), "pyhf")
    if wanted is None:
        with pytest.raises(flatppl.CompilationError, match=r"\$\[0\]"):
            patched(document, patch)
    else:
        assert patched(document, patch) == wanted
    assert document == {"a": [1, 2], "b/~": {}}


def test_a_patch_set_gives_what_pyhf_applies():
    background = workspace()
    signal = background["channels"][0]["samples"].pop(0)
    added = {"op": "add", "path": "/channels/0/samples/0", "value": signal}
    edited = {"op": "replace", "path": "/channels/0/samples/1/data/0", "value": 33.0}
    patches = [[added], [added, edited], [added]]
    digests = {"sha256": pyhf.utils.digest(background)}
    spec = {
        "metadata": {"references": {}, "description": "", "digests": digests, "labels": ["mass"]},
        "patches": [
            {"metadata": {"name": f"p{at}", "values": [at]}, "patch": patch} for at, patch in enumerate(patches)
        ],
        "version": "1.0.0",
    }
    spec["metadata"]["references"]["hepdata"] = "ins1234567"
    modules = PatchSet(json.dumps(background), json.dumps(spec))
    assert (list(modules), modules.labels, modules.point("p1")) == (["p0", "p1", "p2"], ("mass",), (1,))
    for name, module in modules.items():
        applied = pyhf.PatchSet(copy.deepcopy(spec)).apply(background, name)
        assert module.source == flatppl.from_pyhf(json.dumps(applied)).source
    with pytest.raises(flatppl.CompilationError, match="another workspace"):
        PatchSet(TEXT, json.dumps(spec))
    assert len(PatchSet(TEXT, json.dumps(spec), verify=False)) == 3


def test_a_model_can_give_its_own_settings():
    module = flatppl.flatppl("""
        pyhf_measurement_a = record(selected = false, poi = "a")
        pyhf_measurement_b = record(selected = true, poi = "b", parameters = record(a = record(init = 1 + 1)))
        pyhf_measurement_c = record(selected = true, poi = "c",
            parameters = record(c = record(lo = -inf, hi = [2, inf], init = -1, fixed = [true, false])))
    """)
    settings = settings_of(module)
    entry = settings.parameters["c"]
    assert (settings.poi, entry.name, entry.lo, entry.init, entry.width) == ("c", "c", -np.inf, -1.0, None)
    assert (entry.hi.tolist(), entry.fixed.tolist()) == ([2.0, np.inf], [True, False])
    assert settings_of(flatppl.flatppl("a = 1")) is None
    with pytest.raises(flatppl.CompilationError, match=r"`a\.lo`"):
        settings_of(
            flatppl.flatppl('pyhf_measurement = record(selected = true, parameters = record(a = record(lo = "0")))')
        )
