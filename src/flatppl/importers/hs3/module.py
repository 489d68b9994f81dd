"""`from_hs3`: an HS3 file as a FlatPPL module."""

from __future__ import annotations

import math
from typing import Any

from flatppl.api.context import Context
from flatppl.api.module import Module, evaluator_of, graph_of
from flatppl.errors import CompilationError, quoted, suggestion
from flatppl.importers import documents
from flatppl.importers.documents import Json, JsonSource
from flatppl.importers.hs3.likelihoods import Likelihood, Likelihoods
from flatppl.importers.hs3.scope import Scope, entries_of, is_constant, range_of
from flatppl.importers.imported import lean
from flatppl.importers.writer import listed


def from_hs3(
    source: JsonSource, *, context: Context | None = None, name: str | None = None, analysis: str | None = None
) -> Module:
    """The module of an HS3 file, given as JSON text, a path or an open stream.

    Distributions, functions, data and likelihoods keep their names. `likelihood` and the fit settings are those of
    `analysis`: by default the first whose name does not say "asimov". Without analyses it names a likelihood.
    """
    return convert(documents.read(source, "hs3", name), context, analysis)


def convert(root: Json, context: Context | None = None, analysis: str | None = None) -> Module:
    root["metadata"]["hs3_version"]
    scope = Scope(root)
    w, likelihoods = scope.writer, Likelihoods(scope)
    written = {name: likelihoods.write(name, likelihood) for name, likelihood in scope.likelihoods.items()}
    w.section("What no likelihood uses.")
    for name, distribution in scope.distributions.items():
        if name not in likelihoods.used:
            likelihoods.write_unused(distribution)
    for name, function in scope.functions.items():
        scope.named(name, function)
    for name in scope.data:
        likelihoods.data(name)
    w.section("Presets and fit settings. No density reads them.")
    _write_presets(scope)
    _write_analyses(scope, root, written, analysis)
    module = w.module(root.document.name, context)
    try:
        evaluator_of(lean(module)).check(graph_of(lean(module)))
    except CompilationError as error:
        place = f", in `{error.excerpt[:200]}`" if error.excerpt else ""
        raise root.error(f"the model is not valid: {error.message}{place}") from None
    return module


def _write_presets(scope: Scope) -> None:
    w = scope.writer
    for name, domain in scope.domains.items():
        if domain.get("type", "product_domain").text != "product_domain":
            raise domain["type"].error(f"the domain type `{domain['type'].text}` is not supported")
        if axes := domain.get("axes", []).by_name():
            fields = [f"{scope.binding(key)} = {scope.interval(*range_of(axis))}" for key, axis in axes.items()]
            w.aside(name, w.call("cartprod", listed(fields)))
    for name, point in scope.points.items():
        fields = []
        for key, entry in entries_of(point).items():
            value = repr(entry["value"].number)
            fields.append(f"{scope.binding(key)} = {w.call('fixed', value) if is_constant(entry) else value}")
        if fields:
            w.aside(name, f"record({listed(fields)})")


def _looked_up(name: Json, known: dict[str, Any], what: str) -> Any:
    if name.text not in known:
        raise name.error(f"there is no {what} `{name.text}`{suggestion(name.text, known)}")
    return known[name.text]


def _one_or_more(analysis: Json, *keys: str) -> list[Json]:
    fields = [analysis[key] for key in keys if key in analysis]
    return [item for field in fields for item in (field if isinstance(field.value, list) else [field])]


def _write_analyses(scope: Scope, root: Json, likelihoods: dict[str, Likelihood], chosen: str | None) -> None:
    analyses = root.get("analyses", []).by_name() or {
        name: Json({"likelihood": name}, root.document) for name in likelihoods
    }
    if chosen is None:
        chosen = min(analyses, key=lambda name: "asimov" in name.lower(), default=None)
    elif chosen not in analyses:
        raise root.error(f"no analysis is named `{chosen}`; there are {quoted(analyses) or 'none'}")
    if not analyses and scope.parameters:
        scope.writer.settings(None, {"selected": True, "parameters": _parameters(scope, Json({}, root.document), {})})
    for name, analysis in analyses.items():
        likelihood = _looked_up(analysis["likelihood"], likelihoods, "likelihood")
        if name == chosen and likelihood.binding != "likelihood":
            scope.writer.bind("likelihood", likelihood.binding)
        pois = _one_or_more(analysis, "parameters_of_interest", "parameter_of_interest")
        record = {
            "selected": name == chosen,
            "poi": _looked_up(pois[0], scope.parameters, "parameter") if pois else None,
            "likelihood": likelihood.binding,
            "parameters": _parameters(scope, analysis, likelihood.parameters),
            "channels": likelihood.channels,
        }
        scope.writer.settings(name, record)


def _parameters(scope: Scope, analysis: Json, further: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The analysis's own start and domains come before the file's defaults."""
    start = entries_of(_looked_up(analysis["init"], scope.points, "parameter point")) if "init" in analysis else {}
    axes: dict[str, Json] = {}
    for domain in _one_or_more(analysis, "domain", "domains"):
        axes |= _looked_up(domain, scope.domains, "domain").get("axes", []).by_name()
    records = {}
    for name, binding in scope.parameters.items():
        variable = scope.variable(name)
        low, high = range_of(axes[name]) if name in axes else variable.range
        fields = {
            "pyhf": name,
            "init": start[name]["value"].number if name in start else variable.value,
            "lo": low if low > -math.inf else None,
            "hi": high if high < math.inf else None,
            "fixed": is_constant(start[name]) if name in start else bool(variable.is_constant),
            **further.get(name, {}),
        }
        records[binding] = {key: value for key, value in fields.items() if value is not None}
    return records
