"""The other entry points on models with hidden draws."""

import numpy as np
import pytest
from hidden_draws import flat, groups, one_way
from scipy import special, stats

import flatfit
import flatppl

GROUP = groups(12, 5)
SOURCE = """
observed = external(cartpow(reals, 60))
group = external(cartpow(posintegers, 60))
mu ~ Normal(0.0, 10.0)
tau ~ LogNormal(0.0, 0.5)
u ~ iid(Normal(0.0, tau), 12)
y ~ Normal.(mu .+ u[group], 1.0)
L = likelihoodof(kernelof(record(y = y), mu = mu, tau = tau), record(y = observed))
posterior = bayesupdate(L, lawof(record(mu = mu, tau = tau)))
"""


def test_toys_follow_the_sampling_distribution():
    fits = flatfit.toys(one_way()[0], truth={"mu": 3.0, "tau": 0.5, "sigma": 1.0}, n=300, seed=1)
    assert fits.ok.all()
    assert fits.values["mu"].std() == pytest.approx(np.sqrt((0.25 + 1 / 5) / 12), rel=0.15)
    # The estimate of `tau` is zero when a ratio of mean squares is small.
    at_zero = stats.f.cdf(12 / 11 / (1 + 5 * 0.25), 11, 48)
    assert np.mean(fits.values["tau"] == 0) == pytest.approx(at_zero, abs=0.05)


@pytest.mark.parametrize("start", [None, {"mu": 2.0, "tau": 1.0, "sigma": 1.0}])
def test_fit_many_is_fit_for_each(start):
    sets = [{"observed": one_way(seed)[1].ravel(), "group": np.roll(GROUP, seed // 2)} for seed in range(4)]
    module = one_way()[0]
    fits = flatfit.fit_many(module, datasets=sets, start=start)
    for index, data in enumerate(sets):
        fit = flatfit.fit(module, data=data)
        assert fits.logdensity[index] == pytest.approx(fit.logdensity, abs=1e-5)
        np.testing.assert_allclose([error[index] for error in fits.errors.values()], flat(fit.errors), rtol=0.01)


def test_laplace_and_evidence():
    y = one_way()[1]
    module = flatppl.flatppl(SOURCE).set(observed=y.ravel(), group=GROUP)
    logs = np.linspace(-3, 3, 301)
    same = GROUP[:, None] == GROUP
    given = [stats.multivariate_normal.logpdf(y.ravel(), cov=100 + np.exp(2 * s) * same + np.eye(60)) for s in logs]
    exact = special.logsumexp(given + stats.norm.logpdf(logs, 0, 0.5), b=logs[1] - logs[0])
    evidence = flatfit.evidence(module)
    assert evidence.log_evidence == pytest.approx(exact, abs=3 * evidence.error + 1e-6)
    assert evidence.error < 0.03
    gaussian = flatfit.laplace(module)
    assert gaussian.log_evidence == pytest.approx(exact, abs=0.1)
    assert gaussian.mode["mu"] == pytest.approx(y.mean(), abs=0.01)


def test_the_caterpillar_plot(tmp_path):
    fit = flatfit.fit(one_way()[0])
    (ax,) = fit.plot(kind="latents", path=tmp_path / "latents.png").flat
    np.testing.assert_allclose(ax.lines[0].get_xdata(), np.sort(fit.latents["u"]))
    assert [label.get_text() for label in ax.get_yticklabels()] == [str(at + 1) for at in np.argsort(fit.latents["u"])]
