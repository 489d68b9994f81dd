"""Each command against a closed form or an independent fit, with its output and its exit status."""

import csv
import html
import json
import math

import numpy as np
import pytest
from scipy import optimize, stats

import flatfit

DECAY = ("examples/decay.flatppl", "--data", "examples/decay.csv")
DOSE = ("examples/dose_response.flatppl", "--data", "examples/dose_response.csv")
#: The mean of four values with unit errors: 1.5 +- 0.5. With its prior, 1.2 +- sqrt(0.2).
MEAN = """
mu = elementof(reals)
y ~ iid(Normal(mu, 1.0), 4)
L = likelihoodof(kernelof(y, mu = mu), [0.0, 1.0, 2.0, 3.0])
"""
WITH_PRIOR = MEAN + "post = bayesupdate(L, joint(mu = Normal(0.0, 1.0)))"


def workspace(name="shape", signal=True):
    samples = [
        {
            "name": "bkg",
            "data": [50.0, 60.0],
            "modifiers": [{"name": name, "type": "normsys", "data": {"hi": 1.1, "lo": 0.9}}],
        },
        {"name": "sig", "data": [5.0, 12.0], "modifiers": [{"name": "mu", "type": "normfactor", "data": None}]},
    ]
    return {
        "channels": [{"name": "c", "samples": samples[: 1 + signal]}],
        "observations": [{"name": "c", "data": [52.0, 68.0]}],
        "measurements": [{"name": "m", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }


def result_of(done):
    assert (done.status, done.err) == (0, "")
    return flatfit.load_result(done.out)


def test_the_decay_example_agrees_with_scipy(flatfit_):
    time, duration, counts = np.loadtxt("examples/decay.csv", delimiter=",", skiprows=1).T

    def cost(p):
        decayed = 2 ** (-time / p[1]) - 2 ** (-(time + duration) / p[1])
        return -stats.poisson.logpmf(counts, p[0] * p[1] / math.log(2) * decayed + p[2] * duration).sum()

    best = optimize.minimize(cost, [40, 25, 3], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12})
    fit = result_of(flatfit_("fit", *DECAY, "--json"))
    np.testing.assert_allclose([*fit.values.values(), fit.logdensity], [*best.x, -best.fun], rtol=1e-6)


def test_the_table_is_rounded_and_shows_the_coding(flatfit_):
    done = flatfit_("fit", *DOSE)
    assert done.status == 0
    assert "compound: 1 = amber, 2 = cobalt, 3 = jade" in done.out
    assert ["ed50[1]", "1.87", "0.25"] in map(str.split, done.out.splitlines())


def test_starts_fixed_values_and_bounds(flatfit_):
    options = "--start", "ed50=[1,2,3.],slope=1", "--fix", "ed50[2]=4", "--bound", "slope=:1.25", "--json"
    done = flatfit_("fit", *DOSE, *options)
    fit = flatfit.load_result(done.out)
    assert (done.status, fit.values["ed50"][1], fit.values["slope"]) == (0, 4, 1.25)
    assert "at_bound" in done.err


def test_profile(flatfit_, file):
    model, half = file("m.flatppl", MEAN), 0.5 * stats.norm.ppf(0.95)
    found = result_of(flatfit_("profile", model, "--level", 0.9, "--json"))
    np.testing.assert_allclose([*found.low, *found.high], [1.5 - half, 1.5 + half], rtol=1e-6)
    curve = result_of(flatfit_("profile", model, "mu", "--points", 5, "--json"))
    np.testing.assert_allclose(curve.maximum - curve.logdensity, 2 * (curve.points - 1.5) ** 2, atol=1e-9)
    assert result_of(flatfit_("profile", *DOSE, "ed50", "--json")).names == ["ed50[1]", "ed50[2]", "ed50[3]"]


def test_posterior_draws_follow_the_seed_and_go_to_csv(flatfit_, file, tmp_path):
    model = file("m.flatppl", WITH_PRIOR)
    first, again, other = (
        result_of(flatfit_("posterior", model, "--seed", seed, "--json", "--csv", tmp_path / "d.csv")).draws["mu"]
        for seed in (1, 1, 2)
    )
    assert first.tolist() == again.tolist() != other.tolist() == np.loadtxt(tmp_path / "d.csv", skiprows=1).tolist()
    np.testing.assert_allclose([first.mean(), first.std()], [1.2, 0.2**0.5], atol=0.04)


@pytest.mark.parametrize(
    "command", ["evidence", "evidence --method laplace", "posterior --method laplace", "posterior --method grid"]
)
def test_evidence(flatfit_, file, command):
    exact = stats.multivariate_normal(np.zeros(4), np.eye(4) + 1).logpdf([0, 1, 2, 3])
    found = result_of(flatfit_(*command.split(), file("m.flatppl", WITH_PRIOR), "--json"))
    assert found.log_evidence == pytest.approx(exact, abs=1e-6)


def test_cls_and_limit(flatfit_, file):
    def cls(mu):
        return stats.norm.sf((mu - 1.5) / 0.5) / stats.norm.cdf(1.5 / 0.5)

    model = file("m.flatppl", MEAN)
    assert result_of(flatfit_("cls", model, "--value", 2, "--json")).cls == pytest.approx(cls(2), rel=1e-4)
    assert cls(result_of(flatfit_("limit", model, "--level", 0.9, "--json")).observed) == pytest.approx(0.1, rel=1e-2)


def test_toys_resume_and_run_on_a_scheduler(flatfit_, file, tmp_path):
    from distributed import LocalCluster

    command = "toys", file("m.flatppl", MEAN), "--truth", "mu=2", "-n", 400, "--seed", 3, "--json"
    plain = result_of(flatfit_(*command)).values["mu"]
    np.testing.assert_allclose([plain.mean(), plain.std()], [2, 0.5], atol=0.08)
    for _ in range(2):
        assert result_of(flatfit_(*command, "--resume", tmp_path / "run")).values["mu"].tolist() == plain.tolist()
    assert flatfit_(*command, "--seed", 4, "--resume", tmp_path / "run").status == 2
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local) as cluster:
        remote = flatfit_(*command, "--scheduler", cluster.scheduler_address)
    assert flatfit.load_result(remote.out).values["mu"].tolist() == plain.tolist()


def test_impacts_keep_names_as_text_in_csv(flatfit_, file, tmp_path):
    model = file("w.json", json.dumps(workspace("=1+1")))
    files = "--csv", tmp_path / "i.csv", "--plot", tmp_path / "i.svg", "--report", tmp_path / "i.html"
    shifts = result_of(flatfit_("impacts", model, "--json", *files)).shifts
    assert "=1+1" in (tmp_path / "i.svg").read_text()
    page = html.unescape((tmp_path / "i.html").read_text())
    assert flatfit_("convert", model).out in page
    assert f"flatfit impacts {model} --json" in page
    assert list(shifts) == ["=1+1"]
    row = list(csv.reader((tmp_path / "i.csv").read_text().splitlines()))[1]
    assert row[0] == "'=1+1"
    assert min(map(float, row[1:])) < 0


def test_scan_and_convert_agree_with_the_workspace(flatfit_, file, tmp_path):
    whole = file("w.json", json.dumps(workspace()))
    change = {"op": "add", "path": "/channels/0/samples/1", "value": workspace()["channels"][0]["samples"][1]}
    patches = {
        "metadata": {"labels": ["m"]},
        "patches": [{"metadata": {"name": "a", "values": [1]}, "patch": [change]}],
    }
    files = file("b.json", json.dumps(workspace(signal=False))), file("p.json", json.dumps(patches))
    expected = pytest.approx(result_of(flatfit_("cls", whole, "--json")).cls, rel=1e-3)
    for _ in range(2):
        scan = flatfit_("scan", *files, "--json", "--resume", tmp_path / "run", "--report", tmp_path / "r.html")
        assert result_of(scan).tests["a"].cls == expected
    assert "Patch set SHA-256" in (tmp_path / "r.html").read_text()
    assert flatfit_("convert", whole, "-o", tmp_path / "w.flatppl").status == 0
    assert flatfit_("convert", whole).out == (tmp_path / "w.flatppl").read_text()
    assert result_of(flatfit_("cls", tmp_path / "w.flatppl", "--json")).cls == expected


def test_a_problem_gives_status_1(flatfit_, file):
    text = MEAN.replace("Normal(mu,", "Normal(mu + b,").replace("mu = mu", "mu = mu, b = b") + "b = elementof(reals)"
    done = flatfit_("fit", file("m.flatppl", text))
    assert (done.status, "not_identified" in done.out) == (1, True)
    failed = flatfit_("fit", file("m.flatppl", MEAN.replace("Normal(mu, 1.0)", "LogNormal(mu, 1.0)")), "--json")
    assert (failed.status, json.loads(failed.out)["problems"][0]["kind"]) == (1, "no_finite_start")


def test_check_lists_a_model_with_or_without_its_data(flatfit_):
    bare, bound = (result_of(flatfit_("check", *given, "--json")) for given in (DOSE[:1], DOSE))
    assert (bare.target, bare.parameters["ed50"]) == (None, "cartpow(posreals, compounds)")
    assert (bound.target, bound.parameters["ed50"]) == ("L", "cartpow(posreals, 3)")
    assert bound.externals["dose"] == "cartpow(posreals, 21)"


def test_strict_lists_older_spellings(flatfit_, file):
    model = file("m.flatppl", MEAN + "old = lawof(Normal(0.0, 1.0))")
    assert flatfit_("check", model).status == flatfit_("check", *DECAY, "--strict").status == 0
    done = flatfit_("check", model, "--strict")
    assert (done.status, "m.flatppl:5:" in done.out) == (1, True)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "y ~ iid(Normal(b[1], 1.0), n)",
            {"sufficient statistics": "taken once", "search": "no:", "executor": "NumPy"},
        ),
        ("y ~ iid(Cauchy(b[1], 1.0), n)", {"fused row passes": "40,000 rows", "search": "yes", "executor": "XLA"}),
        ("y ~ Logistic.(X * b, 1.0)", {"X'WX": "from 40,000 rows", "derivatives": "staged"}),
        ("u ~ Normal(0.0, 1.0)\ny ~ iid(Cauchy(b[1] + u, 1.0), n)", {"latents": "`u`"}),
        ("y ~ iid(Normal(det(rowstack([b, b .* b, exp.(b)])), 1.0), n)", {"derivatives": "by JAX"}),
    ],
)
def test_explain(flatfit_, file, tmp_path, lines, expected):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "d.npz", X=rng.normal(size=(40_000, 3)), seen=rng.normal(size=40_000))
    text = f"""n = external(posintegers)
X = external(cartpow(reals, [n, 3]))
seen = external(cartpow(reals, n))
b = elementof(cartpow(reals, 3))
{lines}
L = likelihoodof(kernelof(y, b = b), seen)"""
    done = flatfit_("check", file("m.flatppl", text), "--data", tmp_path / "d.npz", "--explain", "--json")
    for topic, words in expected.items():
        assert words in result_of(done).explanation[topic]
