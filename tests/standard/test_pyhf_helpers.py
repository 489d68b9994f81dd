"""The module `pyhf-helpers` against pyhf and closed forms."""

import numpy as np
import pyhf
import pytest
from standard_modules import Lowered, value

import flatppl

ALPHAS = [-1.5, -1.0, -0.4, 0.0, 0.7, 1.0, 2.0]


@pytest.mark.parametrize("module", ["pyhf-helpers", "pyhf_helpers"])
@pytest.mark.parametrize(
    ("call", "code", "anchors"),
    [("normsys_factor.(0.8, 1.3", 4, [0.8, 1.0, 1.3]), ("histosys_shift.(8, 10, 13", "4p", [8.0, 10.0, 13.0])],
)
def test_modifiers_equal_those_of_pyhf(module, call, code, anchors):
    wanted = pyhf.interpolators.get(code)(np.reshape(anchors, (1, 1, 3, 1)).tolist())(np.array([ALPHAS]))
    np.testing.assert_allclose(value(module, f"m.{call}, {ALPHAS})"), wanted.ravel(), rtol=1e-13)


def test_yields_and_their_derivatives_are_exact_at_two_zero_factors():
    yields = "m.sample_yields([[1], [2]], [[[0.5], [1]], [[0], [3]]], [[[t[1]], [t[2]], [2]], [[1], [t[1]], [1]]])"
    function = Lowered("pyhf-helpers", f"sum(m.expected_counts({yields}))", 2)
    for jets in (function.numpy_jets([[0, 0]]), function.jax_jets([[0, 0]])):
        assert [x[0].tolist() for x in jets] == [0, [5, 0], [[0, 5], [5, 0]]]


def test_empty_axes():
    yields = "m.sample_yields(rowstack([[1, 2]]), zeros([1, 1 - 1, 2]), zeros([1, 1 - 1, 2]))"
    assert value("pyhf-helpers", yields).tolist() == [[1, 2]]
    assert value("pyhf-helpers", "m.expected_counts(zeros([1 - 1, 3]))").tolist() == [0, 0, 0]


def test_a_length_of_one_is_not_stretched():
    with pytest.raises(flatppl.CompilationError, match="agree in samples and bins"):
        value("pyhf-helpers", "m.sample_yields(ones([1, 2]), zeros([1, 1, 1]), ones([1, 1, 2]))")
