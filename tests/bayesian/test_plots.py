"""The frame of all plots, the curves of the Bayesian ones, and the examples that draw them."""

import io
import runpy
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from scipy import stats

import flatfit
import flatppl
from flatfit.display import progress
from flatfit.display.figures import drawing

EXAMPLES = Path(__file__).parents[2] / "examples"
COIN, NORMAL_GAMMA = EXAMPLES / "coin_toss.flatppl", EXAMPLES / "normal_gamma.flatppl"


def curves(ax):
    return {line.get_label(): line.get_data() for line in ax.lines}


def test_a_figure_has_its_width_and_plain_text_and_leaves_the_settings(tmp_path):
    before = dict.copy(matplotlib.rcParams)
    for suffix in ("png", "svg", "pdf"):
        with drawing(width=3.0, path=tmp_path / f"figure.{suffix}") as ax:
            ax.plot([1, 2], label=r"$\unknown^{$")
            ax.set_xlabel("cost in $ or $_")
            ax.legend()
    assert imread(tmp_path / "figure.png").shape[1] == 600
    assert 'width="216pt"' in (tmp_path / "figure.svg").read_text()
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert dict.copy(matplotlib.rcParams) == before and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "width", "message"),
    [("a.gif", 3, "must end in"), ("none/a.png", 3, "cannot write"), ("a.png", 0, "inches")],
)
def test_a_figure_that_cannot_be_saved_leaves_nothing(tmp_path, name, width, message):
    with pytest.raises(flatfit.InputError, match=message), drawing(width=width, path=tmp_path / name):
        pass
    assert not list(tmp_path.iterdir())


def test_the_curves_are_the_densities():
    exact, ax = stats.beta(2, 11), Figure().subplots(3)
    assert flatfit.grid(COIN).plot_update(ax[0]) is ax[0]
    x, prior = curves(ax[0])["prior"]
    np.testing.assert_allclose(prior, 1)
    np.testing.assert_allclose(curves(ax[0])["posterior"][1], exact.pdf(x), atol=5e-3)
    with pytest.warns(flatfit.FitWarning):
        shown = curves(flatfit.laplace(COIN, coordinates="model").plot(ax[1]))
    np.testing.assert_allclose(shown["exact"][1], exact.pdf(shown["exact"][0]), atol=1e-6)
    np.testing.assert_allclose(shown["Laplace"][1], stats.norm.pdf(shown["Laplace"][0], 1 / 11, (10 / 11**3) ** 0.5))
    assert len(curves(flatfit.grid(COIN, points=30).plot(ax[2]))["grid"][0]) == 30


def test_the_corner_plot_and_the_predictive_check(tmp_path):
    result = flatfit.posterior(NORMAL_GAMMA)
    axes = result.plot(names=["mu", "tau", "sigma"], path=tmp_path / "corner.svg")
    assert [panel.get_xlabel() for panel in axes[-1]] == ["mu", "tau", "sigma"]
    assert result.plot(Figure().subplots()).get_xlabel() == "mu"
    with pytest.raises(flatfit.InputError, match="2 x 2 panels"):
        result.plot(Figure().subplots(), names=["mu", "tau"])
    (observed,) = result.plot_predictive(Figure().subplots()).lines
    assert list(observed.get_ydata()[:2]) == [2.3, 1.1]


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["coin_toss.py", str(tmp_path), "--format", "svg"])
    runpy.run_path(str(EXAMPLES / "coin_toss.py"))
    assert len(list(tmp_path.glob("*.svg"))) == 6
    exact = runpy.run_path(str(EXAMPLES / "normal_gamma.py"))["log_evidence"]
    assert capsys.readouterr().out.count(f"{exact:.8f}"[:-1]) == 2


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("[counting]", 2) as advance:
        advance()
    assert ("[counting]" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize("width", [3.4, 7.0])
def test_labels_stay_on_the_page_and_the_legend_off_the_data(width, tmp_path):
    result = flatfit.fit(
        flatppl.flatppl("""
mu = elementof(posreals)
a ~ Poisson.(mu .* [50.0, 52.0, 49.0, 51.0])
b ~ Poisson.(mu .* [30.0, 20.0, 10.0])
c ~ Poisson.(mu .* [5.0, 9.0])
seen = record(a = [55, 60, 52, 58], b = [31, 25, 9], c = [7, 8])
L = likelihoodof(kernelof(record(a = a, b = b, c = c), mu = mu), seen)
""")
    )
    trace = result.plot(kind="trace", width=width, path=tmp_path / "trace.png")
    trace.figure.draw_without_rendering()
    assert all(trace.figure.bbox.contains(*corner) for corner in trace.yaxis.label.get_window_extent().corners())
    panels = result.plot(kind="data", width=width, path=tmp_path / "data.png").ravel()
    figure = panels[0].figure
    figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert not any(legend.overlaps(panel.get_tightbbox()) for panel in panels[:3])
