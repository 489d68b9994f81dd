"""Sets as the plain mappings that inspection shows, in which a size that is not yet bound is None."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from flatppl.api.literals import number_text
from flatppl.errors import CompilationError
from flatppl.graph import nodes as graph
from flatppl.graph.evaluate import Evaluator
from flatppl.measures.base import Measure
from flatppl.program import Kind
from flatppl.values.data import KIND_NAMES, Tensor
from flatppl.values.sets import NAMED_SETS, Anything, Box, Constrained, Joined, RecordSet, Set
from flatppl.values.states import RNGSTATES

Tree = Mapping[str, Any]
Extents = tuple[int | None, ...]
_SIZED = ("stdsimplex", "ordered", "zerosum", "corrcholesky")


def _tree(kind: str, **entries: Any) -> Tree:
    return MappingProxyType({"set": kind, **entries})


UNKNOWN = _tree("unknown")


def _power(of: Tree, shape: Extents) -> Tree:
    if of["set"] == "cartpow":
        of, shape = of["of"], shape + of["shape"]
    return _tree("cartpow", of=of, shape=shape) if shape else of


def _record(fields: Mapping[str, Tree]) -> Tree:
    return _tree("record", fields=tuple(MappingProxyType({"name": name, "set": of}) for name, of in fields.items()))


def _scalar(kind: Kind, low: float, high: float, open_low: bool) -> Tree:
    fitting = {name: box for name, box in NAMED_SETS.items() if box.kind == kind}
    for name, box in fitting.items():
        if (box.low.value, box.high.value, box.open_low) == (low, high, open_low and math.isfinite(low)):
            return _tree(name)
    if kind == Kind.INT:
        return _tree("posintegers" if low >= 1 else "nonnegintegers" if low >= 0 else "integers")
    if kind != Kind.REAL:
        return _tree(next(iter(fitting)))
    return _tree("interval", lo=low if math.isfinite(low) else str(low), hi=high if math.isfinite(high) else str(high))


def _box(box: Box) -> Tree:
    box = box.widened()
    traits = np.stack(np.broadcast_arrays(box.whole, box.low.value, box.high.value, box.open_low), -1).astype(float)

    def scalar(whole: float, low: float, high: float, open_low: float) -> Tree:
        return _scalar(Kind.INT if whole and box.kind == Kind.REAL else box.kind, low, high, bool(open_low))

    rows = traits.reshape(-1, 4)
    if not rows.size or (rows == rows[0]).all():
        return _power(scalar(*(rows[0].tolist() if rows.size else (0, -math.inf, math.inf, 0))), box.shape)
    last = np.broadcast_to(traits, (*box.shape, 4)).reshape(-1, box.shape[-1], 4)
    if (last == last[0]).all():
        return _power(_tree("cartprod", of=tuple(scalar(*row) for row in last[0].tolist())), box.shape[:-1])
    return _power(scalar(0, float(rows[:, 1].min()), float(rows[:, 2].max()), 0), box.shape)


def _inside(tree: Tree, rank: int) -> Tree:
    """The set of one member of a power, `rank` axes in."""
    if not rank or tree["set"] != "cartpow":
        return tree
    return _power(tree["of"], tree["shape"][rank:])


def is_state_set(values: Set) -> bool:
    return isinstance(values, RecordSet) and values.fields.keys() == RNGSTATES.fields.keys()


def tree_of(values: Set | None) -> Tree:
    if isinstance(values, Box):
        return _box(values)
    if isinstance(values, Constrained):
        return _power(_tree(values.constraint, n=values.shape[-1]), values.shape[: -values.rank])
    if isinstance(values, Joined):
        pieces = tuple(_inside(tree_of(piece), len(values.shape) - 1) for piece in values.pieces)
        return _power(_tree("cartprod", of=pieces), values.shape[:-1])
    if values is not None and is_state_set(values):
        return _power(_tree("rngstates"), values.parts()[0].shape[:-1])
    if isinstance(values, RecordSet):
        rows = () if values.rows is None else (values.rows,)
        return _power(_record({name: _inside(tree_of(of), len(rows)) for name, of in values.fields.items()}), rows)
    return _tree("anything") if isinstance(values, Anything) else UNKNOWN


def _extents(evaluator: Evaluator, size: graph.Node) -> Extents:
    value = evaluator.try_to(size)
    if isinstance(value, Tensor) and value.node.value is not None:
        return tuple(np.atleast_1d(value.node.value).tolist())
    if isinstance(size, graph.Call) and size.builtin == "vector":
        return tuple(extent for part in size.args[1:] for extent in _extents(evaluator, part))
    return (None,) * (value.node.size if isinstance(value, Tensor) else 1)


def tree_at(evaluator: Evaluator, node: graph.Node) -> Tree:
    """For a node that is a set or a measure. Where a size is unbound, it is read from how the set is written."""
    try:
        value = evaluator(node)
        return tree_of(value.support() if isinstance(value, Measure) else value if isinstance(value, Set) else None)
    except CompilationError:
        if not isinstance(node, graph.Call):
            return UNKNOWN
    name, args = node.builtin, node.args[1:]
    if name in ("cartpow", "iid") and len(args) == 2:
        of, size = args[::-1] if node.keywords[:1] == ("size",) else args
        return _power(tree_at(evaluator, of), _extents(evaluator, size))
    if name in _SIZED:
        return _tree(name, n=None)
    if name != "cartprod":
        return UNKNOWN
    parts = tuple(tree_at(evaluator, part) for part in args)
    return _record(dict(zip(node.keywords, parts, strict=True))) if node.keywords else _tree("cartprod", of=parts)


def _fields(tree: Tree) -> dict[str, Tree]:
    return {field["name"]: field["set"] for field in tree["fields"]}


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def shape_of(tree: Tree) -> Extents | None:
    """Of a member, if that is a scalar or an array."""
    match tree["set"]:
        case "cartpow":
            return None if (inner := shape_of(tree["of"])) is None else tree["shape"] + inner
        case "cartprod":
            return (size_of(tree),)
        case "record" | "anything" | "unknown" | "rngstates":
            return None
    return (tree["n"],) * (1 if tree["set"] in _SIZED[:3] else 2) if "n" in tree else ()


def size_of(tree: Tree) -> int | None:
    """How many scalars a member holds."""
    if tree["set"] in ("record", "cartprod"):
        return _sum([size_of(part) for part in tree.get("of") or _fields(tree).values()])
    factors = (*tree["shape"], size_of(tree["of"])) if tree["set"] == "cartpow" else shape_of(tree)
    return None if factors is None or None in factors else math.prod(factors)  # type: ignore[arg-type]


def _kind_of(tree: Tree) -> Kind:
    if tree["set"] in ("cartpow", "cartprod"):
        return max(map(_kind_of, tree["of"] if tree["set"] == "cartprod" else [tree["of"]]))
    return NAMED_SETS[tree["set"]].kind if tree["set"] in NAMED_SETS else Kind.REAL


def type_text(tree: Tree) -> str | None:
    """The type of a member: "real", "integer[3]", "real[?,2]", "record(a: real)", "table[4](a: real)"."""

    def brackets(shape: Extents) -> str:
        return f"[{','.join('?' if extent is None else str(extent) for extent in shape)}]" if shape else ""

    rows, each = (tree["shape"], tree["of"]) if tree["set"] == "cartpow" else ((), tree)
    if each["set"] == "record":
        fields = ", ".join(f"{name}: {type_text(of)}" for name, of in _fields(each).items())
        return f"{'table' if rows else 'record'}{brackets(rows)}({fields})"
    if each["set"] == "rngstates":
        return f"rngstate{brackets(rows)}"
    return None if (shape := shape_of(tree)) is None else KIND_NAMES[_kind_of(tree)] + brackets(shape)


def set_text(tree: Tree, prefix: str = "") -> str:
    """As a model would write it, with `prefix` before each built-in."""
    kind = tree["set"]
    match kind:
        case "interval":
            arguments = [number_text(float(tree[end])).replace("base.", prefix) for end in ("lo", "hi")]
        case "cartpow":
            shape = tree["shape"]
            arguments = [set_text(tree["of"], prefix), str(shape[0] if len(shape) == 1 else list(shape))]
        case "cartprod":
            arguments = [set_text(part, prefix) for part in tree["of"]]
        case "record":
            kind, arguments = "cartprod", [f"{name} = {set_text(of, prefix)}" for name, of in _fields(tree).items()]
        case _:
            arguments = [str(tree["n"])] if "n" in tree else []
    return prefix + kind + (f"({', '.join(arguments)})" if arguments else "")
