"""Every plot draws the numbers of its result."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from physics_models import LINE, PEAK, SAMPLE, counting, gaussian, imported, line_data, patch_set

import flatfit
import flatppl
from flatfit.frequentist.comparison import panels


@pytest.fixture(scope="module")
def fit():
    return flatfit.fit(imported())


@pytest.fixture
def ax():
    return Figure().subplots()


def drawn(ax, label):
    return next(line for line in ax.lines if line.get_label() == label).get_xydata()


def test_channels_before_and_after_the_fit(fit):
    (panel,) = [panel for panel in panels(fit._setup, fit._maximum) if panel.name == "search"]
    assert panel.observed.tolist() == [62, 52, 27] and panel.before.tolist() == [68, 53, 29]
    expected = fit.derived("search_expected")
    np.testing.assert_allclose([panel.after, panel.error], [expected.value, expected.error])


@pytest.mark.parametrize("source", [PEAK, SAMPLE.format(n=400)])
def test_events_are_shown_as_a_histogram(source):
    seen = np.random.default_rng(0).normal(5, 0.7, 400)
    fit = flatfit.fit(flatppl.flatppl(source), data={"events": seen, "seen": seen})
    (panel,) = panels(fit._setup, fit._maximum)
    assert panel.observed.sum() == 400 and panel.after.sum() == pytest.approx(400, rel=0.02)


def test_profile_interval_and_contour(ax):
    fit = flatfit.fit(gaussian(1.0))
    for result in (fit.profile("mu"), fit.interval("mu")):
        x, y = result.plot(Figure().subplots()).lines[0].get_xydata().T
        np.testing.assert_allclose(y, ((x - 1) / 0.5) ** 2, atol=1e-8)
    contour = fit.contour("mu", "b")
    np.testing.assert_array_equal(drawn(contour.plot(ax), "95%")[:-1], contour.points)


def test_the_band_crosses_at_the_limit(ax):
    limit = flatfit.upper_limit(imported())
    values, cls = drawn(limit.plot(ax), "observed").T
    assert np.interp(0.05, cls[::-1], values[::-1]) == pytest.approx(limit.observed, rel=0.01)


def test_impacts_are_the_bars(fit):
    impacts = fit.impacts()
    left, _ = impacts.plot(Figure().subplots(1, 2), most=3).flat
    assert [label.get_text() for label in left.get_yticklabels()] == list(impacts)[:3]
    assert [bar.get_width() for bar in left.containers[1]] == [impacts[name].postfit_up for name in list(impacts)[:3]]


RESULTS = {
    "asymptotic test": lambda: flatfit.hypotest(imported()),
    "significance by toys": lambda: flatfit.significance(gaussian(0.4), poi="mu", toys=200),
    "toys": lambda: flatfit.toys(counting(), truth={"mu": 1.0, "b": 50.0}, n=100),
    "grid": lambda: flatfit.scan(*patch_set({(1, 1): 6.0, (2, 1): 3.0, (1, 2): 1.0, (2, 2): 0.3})),
    "list": lambda: flatfit.scan(*patch_set({(1, 1): 6.0, (2, 1): 3.0})),
    "goodness": lambda: flatfit.fit(imported()).goodness_of_fit(),
    "derived": lambda: flatfit.fit(flatppl.flatppl(LINE), data=line_data()).derived("mean"),
    "line": lambda: flatfit.fit(flatppl.flatppl(LINE), data=line_data()),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_plot_and_print(name, tmp_path):
    result = RESULTS[name]()
    first = np.ravel(result.plot(path=tmp_path / "plot.svg"))[0]
    assert first.has_data() and first.get_xlabel() + first.get_ylabel() and (tmp_path / "plot.svg").stat().st_size
    assert flatfit.load_result(result.to_json()).result == type(result).__name__
    assert repr(result).startswith(result.table().title) and len(result.to_frame())


@pytest.mark.parametrize("kind", ["pulls", "correlations", "trace"])
def test_kinds_of_a_fit(fit, kind, ax):
    assert fit.plot(ax, kind=kind).has_data()


def test_an_unknown_kind(fit):
    with pytest.raises(flatfit.InputError, match="`kind` must be"):
        fit.plot(kind="residuals")
