"""What follows from each draw of the parameters: the model's computed bindings, and new observations."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flatfit.arguments import Setup
from flatfit.bayesian.hidden import own_position
from flatfit.objective.base import Array
from flatfit.objective.batched import Batched
from flatfit.objective.density import LOWERING, Density, ModelDensity, kept_with
from flatfit.problems import InputError
from flatppl import Module
from flatppl import program as P
from flatppl.api.module import evaluator_of, graph_of
from flatppl.api.sampling import Sampler, structured
from flatppl.errors import CompilationError, Deferred, suggestion
from flatppl.graph import nodes as graph
from flatppl.measures.likelihood import Likelihood, Posterior
from flatppl.measures.sampling import TOYS, PaddedEvents, as_returned, sample
from flatppl.program import Kind, Node
from flatppl.program.random import Key
from flatppl.values.data import Fields, Record, Tensor, Value, is_data, nodes_of

#: A larger binding is computed only when it is asked for: one with a number for each row would fill the memory.
MOST_KEPT = 1000


def _parameter_nodes(module: Module, density: ModelDensity) -> dict[graph.Node, Value]:
    """The value of each node of the model that a parameter stands for."""
    position, bindings = density.coordinates.position, graph_of(module).bindings
    if not isinstance(position, Record):
        return {}
    named = {name: node for name, node in bindings.items() if isinstance(node, graph.Draw | graph.Parameter)}
    for node in graph.ancestors([density.target.node]):
        if isinstance(node, graph.Call) and node.builtin == "likelihoodof":
            for kernel in (arg for arg in node.args if isinstance(arg, graph.Function)):
                pairs = zip(kernel.inputs, kernel.body.inputs, strict=True)
                named |= {name: cut for name, inner in pairs if (cut := getattr(inner, "stands_for", None))}
    plain, values = evaluator_of(module), [(named[name], x) for name, x in position.fields.items() if name in named]
    return {node: value for node, value in values if _shapes(plain.try_to(node)) == _shapes(value)}


def _shapes(value: Value | None) -> list[P.Shape]:
    return [node.shape for node in nodes_of(value)] if value is not None and is_data(value) else []


def _leaves(name: str, value: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(value, Fields) and not isinstance(value, PaddedEvents):
        for key, field in value.fields.items():
            yield from _leaves(f"{name}.{key}" if name else key, field)
    elif isinstance(value, Tensor | PaddedEvents):
        yield name, value


def _computed(module: Module, density: ModelDensity) -> dict[str, Node]:
    given, theta = _parameter_nodes(module, density), density.coordinates.theta
    evaluator, found = evaluator_of(module, given), {}
    taken = {parameter.name for parameter in density.coordinates.parameters}
    for name, node in graph_of(module).bindings.items():
        if node.phase == graph.Phase.FIXED or name.startswith("_") or name in taken or node is density.target.node:
            continue
        with suppress(Deferred, CompilationError), LOWERING.applied():
            for label, leaf in _leaves(name, evaluator(node)):
                if isinstance(leaf, Tensor) and P.variables([leaf.node]) == [theta] and label not in taken:
                    found[label] = leaf.node
    return found


class Computed:
    """The bindings that depend on the parameters alone. A function has none."""

    def __init__(self, setup: Setup) -> None:
        self.density, module, self.nodes = setup.density, setup.module, dict[str, Node]()
        if isinstance(density := setup.density, ModelDensity) and module is not None:
            self.nodes = kept_with(density, "computed bindings", lambda: _computed(module, density))

    def _at(self, names: tuple[str, ...], x: Array) -> list[Array]:
        assert isinstance(self.density, ModelDensity)
        inputs, outputs = [self.density.coordinates.theta], [self.nodes[name] for name in names]
        program: Batched = kept_with(self.density, ("computed", names), lambda: Batched(inputs, outputs, "numpy"))
        return program(x)

    def kept(self, x: Array) -> dict[str, Array]:
        names = tuple(name for name, node in self.nodes.items() if node.size <= MOST_KEPT)
        return dict(zip(names, self._at(names, x), strict=True)) if names else {}

    def one(self, name: str, x: Array) -> Array:
        if name not in self.nodes:
            raise InputError(f"`{name}` is not computed from the parameters alone{suggestion(name, self.nodes)}")
        return self._at((name,), x)[0]


def _likelihood(density: Density) -> Likelihood | None:
    subject = density.target.subject if isinstance(density, ModelDensity) else None
    return (
        subject.likelihood if isinstance(subject, Posterior) else subject if isinstance(subject, Likelihood) else None
    )


def has_observations(setup: Setup) -> bool:
    return _likelihood(setup.density) is not None


def likelihood_of(density: Density) -> Likelihood:
    if (likelihood := _likelihood(density)) is None:
        raise InputError("this needs a model with a likelihood; a function or a plain measure has no observations")
    return likelihood


def _names(likelihood: Likelihood) -> Iterator[str]:
    """A record's fields have their own names. A bare observation has that of its likelihood."""
    for index, observation in enumerate(likelihood.observations):
        is_bare = not isinstance(observation.observed, Fields)
        yield ((observation.origin and observation.origin.name) or f"observation{index + 1}") if is_bare else ""


def _unique(name: str, taken: dict[str, Any]) -> str:
    while name in taken:
        name += "_"
    return name


def observed(setup: Setup) -> dict[str, Array]:
    likelihood, found = likelihood_of(setup.density), dict[str, Array]()
    for name, observation in zip(_names(likelihood), likelihood.observations, strict=True):
        for label, leaf in _leaves(name, observation.observed):
            found[_unique(label, found)] = nodes_of(leaf)[0].value
    return found


def predictive(setup: Setup, x: Array, seed: int) -> dict[str, Any]:
    """New observations for each row of box coordinates. Those of a point process are a list of arrays."""
    density, likelihood = setup.density, likelihood_of(setup.density)
    assert isinstance(density, ModelDensity)
    coordinates, index = density.coordinates, P.variable("the number of a draw", (), Kind.INT)
    key, found = Key.from_seed(seed).branch("predictive").at(index), dict[str, Any]()
    for at, (name, observation) in enumerate(zip(_names(likelihood), likelihood.observations, strict=True)):
        capacity = 1
        while True:  # a first run with room for one event finds how much room is needed
            with density.target.node.span, LOWERING.applied():
                law = observation.measure(likelihood.point(own_position(density)))
                value = sample(law, key.branch(at), replace(TOYS, capacity=capacity))
            leaves = list(_leaves(name, value))
            nodes = [node for _, leaf in leaves for node in as_returned(leaf)]
            arrays = Sampler(nodes, index, {coordinates.theta: x})(0, len(x))
            counts = [nodes_of(leaf)[0] for _, leaf in leaves if isinstance(leaf, PaddedEvents)]
            needed = max((int(arrays[nodes.index(count)].max()) for count in counts), default=0)
            if needed <= capacity:
                break
            capacity = needed
        supply = iter(arrays)
        for label, leaf in leaves:
            found[_unique(label, found)] = structured(leaf, supply)
    return found
