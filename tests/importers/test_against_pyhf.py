"""Imported workspaces against pyhf itself."""

import json
import pickle

import jax
import numpy as np
import pyhf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from importing import log_likelihood, modifier, value_of, workspace

import flatppl
from flatppl import program as P
from flatppl.api.module import graph_of, settings_of
from flatppl.builtins.standard.interpolation import interp_poly6_exp
from flatppl.importers.histfactory import POSITIVE_ANCHORS
from flatppl.importers.imported import lean

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def random_workspace(rng, systematics, share):
    """Each sample takes each modifier with the probability `share`."""
    channels, observations, shapes = [], [], []
    for channel in rng.permutation(rng.integers(1, 4)):
        bins, samples = int(rng.integers(1, 4)), []
        for sample in rng.permutation(rng.integers(1, 4)):
            nominal = rng.uniform(1, 50, bins) * rng.choice([1, 0, -0.01], bins, p=[0.8, 0.1, 0.1]) + 40 * (sample == 0)

            def near(spread, nominal=nominal, bins=bins):
                return (nominal + rng.normal(0, spread, bins) * rng.integers(0, 2, bins)).tolist()

            def errors(bins=bins):
                return (rng.uniform(0.1, 3, bins) * (rng.random(bins) > 0.2)).tolist()

            offered = [modifier(f"norm {index}", "normfactor") for index in range(5)]
            offered += [modifier("lumi", "lumi"), modifier(f"shape{bins}", "shapefactor")]
            offered += [modifier(f"stat{channel}", "staterror", errors())]
            offered += [modifier(f"ss{channel}{sample}", "shapesys", errors())]
            for index in range(systematics):
                lo, hi = np.exp(
                    rng.normal(0, 0.03, 2) * rng.choice([0, 1, 50], p=[0.1, 0.9 - 0.3 / systematics, 0.3 / systematics])
                )
                offered += [modifier(f"sys.{index}", "normsys", {"lo": lo, "hi": hi})]
                offered += [modifier(f"sys.{index + 1}", "histosys", {"lo_data": near(1), "hi_data": near(1)})]
            chosen = [entry for entry in offered if rng.random() < share] + [modifier("mu", "normfactor")] * int(
                sample == 0
            )
            samples.append({"name": f"s{sample}", "data": nominal.tolist(), "modifiers": chosen})
            shapes += [(entry, bins) for entry in chosen if entry["type"] in ("shapesys", "staterror")]
        channels.append({"name": f"c{channel}", "samples": samples})
        observations.append(
            {"name": f"c{channel}", "data": (rng.poisson(40, bins) * rng.choice([0, 0.5, 1], bins)).tolist()}
        )
    given = {
        "lumi": {"auxdata": [1.1], "sigmas": [0.05], "inits": [1.1], "bounds": [[0.5, 2]]},
        "sys.1": {"auxdata": [0.3]},
    }
    for entry, bins in shapes[::2]:
        key = rng.choice(["auxdata", "sigmas" if entry["type"] == "staterror" else "factors", "inits"])
        given[entry["name"]] = {str(key): rng.uniform(0.5, 2, bins).tolist(), **({"fixed": False} if bins == 2 else {})}
    config = {"poi": "mu", "parameters": [{"name": name, **setting} for name, setting in given.items()]}
    measurements = [{"name": "m", "config": config}]
    return {"channels": channels, "observations": observations, "measurements": measurements, "version": "1.0.0"}


def oracle(spec, **options):
    loaded = pyhf.Workspace(spec, validate=False)
    model = loaded.model(validate=False, **options)
    return model, loaded.data(model)


def assert_same_config(view, config):
    assert view.par_order == tuple(config.par_order)
    assert {name: entry.slice for name, entry in view.par_map.items()} == {
        n: config.par_slice(n) for n in config.par_order
    }
    assert (view.poi, view.poi_index, view.npars) == (config.poi_name, config.poi_index, config.npars)
    assert view.auxdata_order == tuple(config.auxdata_order)
    np.testing.assert_allclose(view.auxdata, config.auxdata, rtol=1e-14)
    assert [channel.name for channel in view.channels] == config.channels
    assert dict(view.channel_slices) == config.channel_slices
    assert view.suggested_init() == config.suggested_init()
    assert view.suggested_bounds() == [tuple(pair) for pair in config.suggested_bounds()]
    assert view.suggested_fixed() == config.suggested_fixed()


def assert_same_values(module, model, data, pars):
    values = {entry.name: pars[entry.slice] for entry in module.pyhf.par_map.values()}
    wanted = model.expected_actualdata(pars)
    for version in (module, lean(module)):
        found = [value_of(version, channel.expected, values) for channel in module.pyhf.channels]
        np.testing.assert_allclose(np.concatenate(found), wanted, rtol=1e-10, atol=1e-10)
        # A negative rate is refused even where the count is 0, and pyhf then goes on.
        logpdf = model.logpdf(pars, data)[0] if (wanted >= 0).all() else np.nan
        np.testing.assert_allclose(log_likelihood(version, values), logpdf, rtol=1e-10)
    return wanted


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([(2, 0.1), (3, 0.5), (3, 0.9), (40, 0.05), (40, 0.9)]))
def test_random_workspaces(seed, size):
    rng = np.random.default_rng(seed)
    spec = random_workspace(rng, *size)
    module, (model, data) = flatppl.from_pyhf(json.dumps(spec)), oracle(spec)
    assert_same_config(module.pyhf, model.config)
    start = np.array(model.config.suggested_init())
    assert_same_values(
        module, model, data, np.where(start == 0, rng.normal(size=start.size), rng.uniform(0.7, 1.3, start.size))
    )


def one_channel(*samples):
    spec = workspace()
    spec["channels"] = [{"name": "sr", "samples": [{"name": f"s{at}", **sample} for at, sample in enumerate(samples)]}]
    return spec


def test_negative_and_zero_factors():
    wild = [modifier("mu", "normfactor"), modifier("a", "normsys", {"lo": 0.01, "hi": 500.0})]
    spec = one_channel({"data": [3.0, 1.0], "modifiers": wild}, {"data": [500.0, 0.1], "modifiers": []})
    module, (model, data) = flatppl.from_pyhf(json.dumps(spec)), oracle(spec)
    counts = [
        assert_same_values(module, model, data, np.array([mu, a])) for mu in (0.0, 1.0) for a in (-0.6, -0.3, 0.2, 1.5)
    ]
    assert np.min(counts) < 0


def test_many_modifiers_give_few_statements():
    rng = np.random.default_rng(1)

    def sample(at):
        scalings = [modifier(f"n{k}", "normsys", {"lo": 1 - rng.random() / 50, "hi": 1.01}) for k in range(60)]
        shift = modifier(f"h{at}", "histosys", {"lo_data": [1.0, 2.5], "hi_data": [2.2, 3.0 + at / 40]})
        return {"data": [2.0, 3.0], "modifiers": [modifier("mu", "normfactor"), shift, *scalings]}

    spec = one_channel(*map(sample, range(20)))
    module, (model, data) = flatppl.from_pyhf(json.dumps(spec)), oracle(spec)
    assert_same_values(module, model, data, rng.normal(size=model.config.npars) ** 2 - 0.3 * (np.arange(81) != 20))
    assert len(graph_of(module).bindings) - model.config.npars < 40


def test_the_factors_whose_logs_are_summed_are_positive():
    anchors = np.concatenate([np.geomspace(*POSITIVE_ANCHORS, 40), np.linspace(*POSITIVE_ANCHORS, 20)])
    low, high, alpha = np.ix_(anchors, anchors, np.linspace(-1, 1, 201))
    values = interp_poly6_exp(*map(P.constant, (low, 1.0, high, alpha))).value
    assert (values > 0.5 * np.minimum(1, np.minimum(low, high))).all()


def test_a_staterror_of_two_channels_has_components_for_both():
    spec = workspace()
    spec["channels"][1]["samples"][0]["modifiers"].append(modifier("mcstat", "staterror", [5.0]))
    module, (model, data) = flatppl.from_pyhf(json.dumps(spec)), oracle(spec)
    assert_same_config(module.pyhf, model.config)
    assert_same_values(module, model, data, np.linspace(0.7, 1.3, model.config.npars))


@pytest.mark.parametrize("measurement", ["main", "other one"])
def test_the_source_stands_alone(measurement):
    imported = flatppl.from_pyhf(json.dumps(workspace()), measurement=measurement)
    model, data = oracle(workspace(), measurement_name=measurement)
    for module in (flatppl.flatppl(imported.source), pickle.loads(pickle.dumps(imported))):
        assert module == imported and module.pyhf.measurement == measurement
        assert_same_config(module.pyhf, model.config)
        assert_same_values(module, model, data, np.linspace(0.7, 1.3, model.config.npars))
        assert settings_of(module).parameters["fk"].width == pytest.approx([2 / 8, 2 / 4])


def test_channel_likelihoods_add_up_to_the_main_term():
    module, (model, data) = flatppl.from_pyhf(json.dumps(workspace())), oracle(workspace())
    pars = np.linspace(0.7, 1.3, model.config.npars)
    values = {entry.name: pars[entry.slice] for entry in module.pyhf.par_map.values()}
    total = sum(log_likelihood(lean(module, name), values, name) for name in ("sr_likelihood", "cr_likelihood"))
    assert total == pytest.approx(model.mainlogpdf(np.array(data[:3]), pars), rel=1e-12)


def test_the_functions_of_the_view():
    model, data = oracle(workspace())
    pars, other = np.linspace(0.7, 1.3, model.config.npars), np.array(data) * 1.1 + 0.1
    bound = flatppl.from_pyhf(json.dumps(workspace())).pyhf
    unbound = flatppl.from_pyhf(json.dumps(workspace()), observations="external", auxiliary="external")
    with jax.enable_x64(True):
        assert bound.logpdf("float64")(pars) == pytest.approx(model.logpdf(pars, data)[0], rel=1e-12)
        logpdf = unbound.pyhf.logpdf("float64")
        value, gradient = jax.value_and_grad(logpdf)(pars, other)
        assert value == pytest.approx(model.logpdf(pars, other)[0], rel=1e-12)
        steps = 1e-6 * np.eye(pars.size)
        slopes = [(model.logpdf(pars + step, other) - model.logpdf(pars - step, other))[0] / 2e-6 for step in steps]
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-5)
        expected = bound.expected_data("float64", include_auxdata=True)(pars)
        np.testing.assert_allclose(expected, model.expected_data(pars), rtol=1e-12)
        partly = unbound.set(cr_observed=other[:1], sr_observed=other[1:3]).pyhf
        assert partly.logpdf("float64")(pars, other[3:]) == pytest.approx(float(value), rel=1e-12)
        with pytest.raises(ValueError, match=f"pass data with {len(data)} values"):
            logpdf(pars)
        with pytest.raises(ValueError, match=rf"shape \({pars.size},\)"):
            logpdf(pars[1:], other)
    with pytest.raises(ValueError, match="no external data"):
        bound.logpdf()(pars, other)
