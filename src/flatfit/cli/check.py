"""`flatfit check`: all that can be said of a model and its data without a fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flatfit.arguments import prepare
from flatfit.cli.explain import explanation
from flatfit.data import bind
from flatfit.data.sizes import behind
from flatfit.objective.density import default_target, shown_names, targets
from flatfit.problems import InputError, listed
from flatfit.results import Result, Table
from flatppl import Module
from flatppl.api.module import externals_of, graph_of, outdated_spellings
from flatppl.api.set_trees import UNKNOWN, set_text
from flatppl.graph import nodes as graph


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check(Result):
    model: str
    #: The target that was lowered to a log density, if one could be.
    target: str | None
    #: By name, the set of each parameter and external, and the kind of each target.
    parameters: Mapping[str, str]
    externals: Mapping[str, str]
    targets: Mapping[str, str]
    notes: tuple[str, ...]
    older_spellings: tuple[str, ...]
    explanation: Mapping[str, str]

    @property
    def ok(self) -> bool:
        return not self.older_spellings

    def table(self) -> Table:
        groups = {"parameter": self.parameters, "external": self.externals, "target": self.targets}
        rows = [(role, name, what) for role, group in groups.items() for name, what in group.items()]
        columns = {name: [row[at] for row in rows] for at, name in enumerate(("role", "name", "is"))}
        verdict = "valid" if self.ok else "valid, but with older spellings"
        notes = [*self.notes, *(f"{topic}: {text}" for topic, text in self.explanation.items()), *self.older_spellings]
        return Table(f"{self.model}: {verdict}", columns, notes=notes)


def _declared(module: Module, name: str) -> str:
    """As the model writes it if its sizes are not known yet."""
    binding = module.bindings.get(name)
    if binding is not None and binding.shape is not None and None not in binding.shape:
        return set_text(binding.domain or UNKNOWN)
    return " ".join(graph_of(module).bindings[name].args[0].span.text.split())


def checked(
    model: Module, target: str | None, data: Any, strict: bool, explain: bool, search: Any, **rest: Any
) -> Check:
    kinds = {name: kind for kind, names in targets(model).items() for name in names}
    notes, chosen, setup = [], target, None
    try:
        chosen = target or default_target(model)
    except InputError as reason:
        notes.append(f"No log density was built: {reason}.")
    module = bind(model, data, chosen if data else None).module
    spellings = [f"{':'.join(map(str, span.location))}: {text}" for span, text in outdated_spellings(module)]
    bindings, shown = graph_of(module).bindings, shown_names(module)
    read = behind([bindings[chosen]]) if chosen in bindings else []
    if waiting := [name for name, node in externals_of(module).items() if node in read]:
        notes.append(f"The log density of `{chosen}` waits for {listed(waiting)}; add --data FILE to check it too.")
    elif chosen is not None:
        setup = prepare(module, chosen, **rest)
        count = int(setup.box.free.sum())
        notes.append(f"The log density of `{chosen}` has {count} free parameter{'s' * (count != 1)}.")
    parameters = {shown.get(name, name): _declared(module, name) for name in module.parameters}
    for block in setup.density.coordinates.space.blocks if setup else ():  # type: ignore[attr-defined]
        if block.name in bindings and isinstance(bindings[block.name], graph.Draw):
            parameters[block.name] = _declared(module, block.name)
    return Check(
        model=module.source_name,
        target=chosen if setup else None,
        parameters=parameters,
        externals={name: _declared(module, name) for name in graph_of(module).externals},
        targets={**kinds, **({chosen: f"{kinds.get(chosen, 'measure')}, the one in use"} if chosen else {})},
        notes=tuple(notes),
        older_spellings=tuple(spellings if strict else ()),
        explanation=explanation(setup, search) if setup and explain else {},
    )
