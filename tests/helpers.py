"""Evaluates FlatPPL text with the NumPy executor, which needs no compilation."""

import textwrap

import numpy as np

import flatppl
from flatppl.api.module import evaluator_of, graph_of
from flatppl.measures.base import Lowering
from flatppl.program.interpreter import Interpreter
from flatppl.values.data import Fields, Tuple, nodes_of
from flatppl.values.membership import from_python


def _to_python(value, arrays):
    if isinstance(value, Fields):
        return {name: _to_python(field, arrays) for name, field in value.fields.items()}
    return tuple(_to_python(item, arrays) for item in value.items) if isinstance(value, Tuple) else next(arrays)


def evaluate(source, name="out", integration=None, **parameters):
    """The value of the binding `name`. `parameters` give the `elementof` bindings their values at run time."""
    module = flatppl.flatppl(textwrap.dedent(source))
    evaluator, bindings = evaluator_of(module), graph_of(module).bindings
    with Lowering(integration).applied():
        inputs = [node for key in parameters for node in nodes_of(evaluator(bindings[key]))]
        result = evaluator(bindings[name])
    given = [node.value for key, value in parameters.items() for node in nodes_of(from_python(value, key))]
    arrays = [np.asarray(value, node.kind.dtype)[()] for value, node in zip(given, inputs, strict=True)]
    with np.errstate(all="ignore"):
        return _to_python(result, iter(Interpreter(inputs, nodes_of(result)).run(*arrays)))
