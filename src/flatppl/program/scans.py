"""Scans with as little as possible left in the loop: what needs no earlier step is computed for all steps at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flatppl.program import elementwise as ew
from flatppl.program.batching import vectorize
from flatppl.program.node import Kind, Node, ancestors, dependents, depends, frontier, rewrite, substitute, variable
from flatppl.program.ranges import value_range
from flatppl.program.routines import Scan, scan
from flatppl.program.shaping import Concatenate, Take, as_slice, concatenate, expand, reshape, section

#: The largest array that is made for all steps at once.
_MOST_ELEMENTS = 2**24


def before_each(first: Node, path: Node) -> Node:
    """The state before each step."""
    return concatenate([expand(first, 0), section(path, 0, path.shape[0] - 1)])


def _in_odds(node: Node) -> Node:
    """A rewrite rule: a shift of the log odds of a probability, with no logarithm and no exponential of that."""
    if node.op is ew.sigmoid and node.args[0].op is ew.add:
        for odds, shift in (node.args[0].args, node.args[0].args[::-1]):
            if odds.op is ew.logit:
                (p,) = odds.args
                yes, no = p * ew.sigmoid(shift), (1 - p) * ew.sigmoid(-shift)
                is_certain = ew.equal(yes + no, 0)
                return ew.valid_if((p >= 0) & (p <= 1), ew.where(is_certain, p, yes / (yes + no)))
    return node


def _looped(after: Mapping[Node, Node], first: Mapping[Node, Node], fed: Mapping[Node, Node], steps: int) -> list[Node]:
    """The paths of the states that `after` advances. `fed` has the sequence of each variable that is no state."""
    states, step = list(after), rewrite(list(after.values()), _in_odds)
    for state, root in zip(states, step, strict=True):
        if root.op is ew.sqrt:  # a scale that is only read as a variance is carried as one
            variance = variable("state", state.shape)
            is_safe = value_range(root.args[0])[0] >= 0
            checked = root.args[0] if is_safe else ew.valid_if(root.args[0] >= 0, root.args[0])
            changed = [checked if x is state else new for x, new in zip(states, step, strict=True)]
            changed = substitute(changed, {ew.square(state): variance})
            if state not in ancestors(changed):
                carried = {variance if x is state else x: new for x, new in zip(states, changed, strict=True)}
                paths = _looped(carried, {**first, variance: ew.square(first[state])}, fed, steps)
                return [ew.sqrt(path) if x is state else path for x, path in zip(states, paths, strict=True)]
    by_step = set(dependents(step, fed))
    hoisted = [x for x in frontier(step, states) if x in by_step] or list(fed)[:1]
    items = {x: variable("item", x.shape, x.kind) for x in hoisted}
    starts, sequences = [first[state] for state in states], vectorize(hoisted, fed, steps)
    return scan(states, list(items.values()), substitute(step, items), starts, sequences)


def _paths(op: Scan, args: Sequence[Node], steps: int) -> list[Node]:
    count, given = op.states, op.states + op.sequences
    # A body's own variables may also be those of a scan around it.
    variables = [variable("state", x.shape, x.kind) for x in op.body.inputs[:given]]
    states = variables[:count]
    after = dict(zip(states, op.body(*variables, *args[given:]), strict=True))
    first, fed = dict(zip(states, args, strict=False)), dict(zip(variables[count:], args[count:given], strict=True))
    paths: dict[Node, Node] = {}
    while pending := [state for state in states if state not in paths]:
        found = [state for state in pending if not depends(after[state], pending)]
        if found:
            new = vectorize([after[state] for state in found], fed, steps)
        else:
            found = pending
            while len(read := [x for x in found if x in ancestors(after[state] for state in found)]) < len(found):
                found = read
            new = _looped({state: after[state] for state in found}, first, fed, steps)
        paths.update(zip(found, new, strict=True))
        fed.update({state: before_each(first[state], paths[state]) for state in found})
    return [paths[state] for state in states]


def with_lean_loops(node: Node) -> Node:
    """A rewrite rule: only states that feed back into themselves stay in a scan, and only the work that reads them."""
    if isinstance(node.op, Scan) and all(x.kind == Kind.REAL for x in node.args[: node.op.states]):
        steps = node.shape[0]
        if steps * max(x.size for x in ancestors(node.op.body.outputs)) > _MOST_ELEMENTS:
            return node
        paths = _paths(node.op, node.args, steps)
        return concatenate([reshape(path, (steps, path.size // steps)) for path in paths], 1)
    if node.op == Take(1) and node.args[0].op == Concatenate(1):  # the path of one state, from among all
        start, wanted = 0, as_slice(node.args[1].value)
        for part in node.args[0].args:
            if wanted == slice(start, start + part.shape[1], 1):
                return part
            start += part.shape[1]
    return node
