"""What the tests of the importers share."""

import numpy as np

from flatppl.api.module import evaluator_of, graph_of, target_of
from flatppl.measures.base import Integration, Lowering, summed
from flatppl.program.interpreter import Interpreter
from flatppl.values.data import nodes_of


def _run(variables, node, values):
    with np.errstate(all="ignore"):
        arrays = [np.reshape(np.asarray(value, float), v.shape)[()] for v, value in zip(variables, values, strict=True)]
        return Interpreter(variables, [node]).run(*arrays)[0]


def log_likelihood(module, values, name="likelihood"):
    """On the NumPy executor. `values` are by binding."""
    target = target_of(module, name, Lowering(Integration(rtol=1e-11)))
    space = target.space
    total = target.lowered(lambda: summed(target.terms(space.position)))
    return float(_run(space.variables, total, [values[block.name] for block in space.blocks]))


def value_of(module, name, values):
    evaluator, bindings = evaluator_of(module), graph_of(module).bindings
    variables = [nodes_of(evaluator(bindings[key]))[0] for key in values]
    return _run(variables, nodes_of(evaluator(bindings[name]))[0], values.values())


def modifier(name, kind, data=None):
    return {"name": name, "type": kind, "data": data}


def workspace():
    """Two channels, out of order, with every kind of modifier."""

    def sample(name, data, *modifiers):
        return {"name": name, "data": data, "modifiers": list(modifiers)}

    lumi, free = modifier("lumi", "lumi"), modifier("k-factor", "normfactor")
    signal_region = [
        sample("sig", [6.0, 3.0], modifier("mu", "normfactor"), lumi),
        sample(
            "bkg",
            [40.0, 25.0],
            modifier("jes", "histosys", {"lo_data": [37.0, 24.0], "hi_data": [44.0, 27.0]}),
            modifier("xsec", "normsys", {"lo": 0.9, "hi": 1.15}),
            modifier("mcstat", "staterror", [2.0, 0.0]),
            free,
        ),
        sample("fake", [8.0, 4.0], modifier("fk", "shapesys", [2.0, 2.0])),
    ]
    control_region = [
        sample("bkg", [90.0], free, modifier("jes", "normsys", {"lo": 0.97, "hi": 1.02})),
        sample("other", [9.0], modifier("shape", "shapefactor"), lumi),
    ]
    setting = {"name": "lumi", "auxdata": [1.0], "sigmas": [0.02], "inits": [1.0], "bounds": [[0.5, 1.5]]}
    other = [{**setting, "sigmas": [0.1], "fixed": True}, {"name": "mu", "inits": [2.0], "bounds": [[-1.0, 7.0]]}]
    return {
        "channels": [{"name": "sr", "samples": signal_region}, {"name": "cr", "samples": control_region}],
        "observations": [{"name": "sr", "data": [57.0, 30.0]}, {"name": "cr", "data": [101.5]}],
        "measurements": [
            {"name": "main", "config": {"poi": "mu", "parameters": [setting]}},
            {"name": "other one", "config": {"poi": "k-factor", "parameters": other}},
        ],
        "version": "1.0.0",
    }
