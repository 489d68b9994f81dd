"""Intervals of a fit that has further maxima nearby."""

import numpy as np
import pytest

import flatfit
import flatppl


@pytest.mark.parametrize("seed", [1, 6])
def test_a_change_point_moves_along_the_profile(seed):
    x = np.arange(40.0)
    y = np.where(x < 20, 0, 1.2) + np.random.default_rng(seed).normal(size=40)
    model = flatppl.flatppl(f"""
    a = elementof(reals); b = elementof(reals); t = elementof(interval(0.5, 38.5))
    y ~ Normal.(ifelse.({x.tolist()} .< t, a, b), 1.0)
    L = likelihoodof(kernelof(y), {y.tolist()})""")
    with pytest.warns(flatfit.FitWarning, match="not_smooth"):
        interval = flatfit.fit(model).interval("b")
    squares = {k: k * y[:k].var() + (40 - k) * y[k:].var() for k in range(1, 40)}
    rooms = {k: min(squares.values()) + 3.841459 - total for k, total in squares.items()}
    ends = [y[k:].mean() + side * np.sqrt(room / (40 - k)) for k, room in rooms.items() if room > 0 for side in (-1, 1)]
    np.testing.assert_allclose([interval.low, interval.high], [min(ends), max(ends)], rtol=1e-5)


def test_an_interval_says_when_it_is_one_of_two_pieces():
    model = flatppl.flatppl("""
    a = elementof(reals)
    y ~ Normal.([a^2, a], [0.2, 4.0])
    L = likelihoodof(kernelof(y), [4.0, 2.0])""")
    fit = flatfit.fit(model)  # the maximum near -2 is lower by 0.5
    assert fit.interval("a", 0.5).ok
    with pytest.warns(flatfit.FitWarning, match="multimodal.*only one piece"):
        assert 1.8 < fit.interval("a", 0.95).low < 2
