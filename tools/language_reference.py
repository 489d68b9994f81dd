"""Writes docs/language-reference.md from the tables of functions and distributions."""

import inspect
from pathlib import Path

from flatppl import limits
from flatppl.builtins import standard, whole_base
from flatppl.measures.family import FAMILIES
from flatppl.values.functions import Function, Operation
from flatppl.values.membership import set_text
from flatppl.values.sets import Box, Set

TOPICS = {
    "scalars": "Scalar functions",
    "operators": "Operators",
    "arrays": "Arrays",
    "access": "Arrays",
    "containers": "Records, tables and values of any type",
    "reductions": "Reductions and norms",
    "linear_algebra": "Linear algebra",
    "binning": "Bins",
    "sets": "Set constructors",
    "higher_order": "Functions of functions",
    "random": "Random numbers",
    "kernels": "Kernel primitives",
}
TYPES = {
    "Value": "",
    "Scalar": "number",
    "Tensor": "number or array",
    "RealVector": "real vector",
    "RealMatrix": "real matrix",
    "Square": "square matrix",
    "int": "fixed integer",
    "bool": "fixed boolean",
    "str": "string",
}
FORMS = {
    "elementof(S)": "A parameter in the set `S`",
    "external(S)": "Data that the caller supplies",
    "load_data(source, valueset)": "Data from a file",
    "draw(M)": "A random variable; `x ~ M` is short for `x = draw(M)`",
    "lawof(x)": "The distribution of `x`, with hidden draws integrated out",
    "functionof(x, inputs...)": "`x` as a function of the listed bindings",
    "kernelof(x, inputs...)": "The distribution of `x` as a function of the listed bindings",
    "fn(expression)": "A function of the holes `_` in the expression",
    "valueset(x)": "A set that holds every value of `x`",
    "aggregate(reduction, axes, expression)": "Index notation; `y[.i] := ...` is the sum",
    "metricsum(metric, axes, expression)": "A sum over upper and lower indices",
    "load_module(source, inputs...)": "Another file, with some of its inputs replaced",
    "standard_module(name, version)": "One of the standard modules below",
}
LIMITS = {
    "SOURCE_CHARACTERS": "Characters in a module, and in all the modules that it loads",
    "SOURCE_TOKENS": "Tokens in a module; a vector of plain numbers is one token",
    "NESTING_DEPTH": "Depth of brackets, prefixes, powers and suffixes in one expression",
    "COMPOSITION_DEPTH": "Depth of functions, measures, sets or records built from one another",
    "EXPANDED_OPERATIONS": "Operations in one function or measure, with its calls written out",
    "ARRAY_ELEMENTS": "Elements of an array",
    "ARRAY_AXES": "Axes of an array",
    "IMPORT_DEPTH": "Depth of modules that load one another",
    "LOADED_MODULES": "Distinct loads behind one module",
    "DATA_FILE_BYTES": "Bytes of a `load_data` file",
    "ARCHIVE_BYTES": "Bytes of a ZIP bundle, packed or unpacked",
    "ARCHIVE_ENTRIES": "Entries of a ZIP bundle",
}


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def function_row(library, name):
    value = library[name]
    if (implementation := value.implementation) is None:
        return f"`{name}({', '.join(value.inputs)})`", ""
    parameters = inspect.signature(implementation).parameters.values()
    names = [parameter.name.rstrip("_") for parameter in parameters] if isinstance(value, Operation) else value.inputs
    written, types = [], []
    for shown, parameter in zip(names, parameters, strict=True):
        suffix = {parameter.VAR_POSITIONAL: "...", parameter.VAR_KEYWORD: " = ..."}.get(parameter.kind, "")
        written.append(f"{shown}{suffix}" if parameter.default is parameter.empty else f"[{shown}]")
        annotation = parameter.annotation.removesuffix(" | None")
        if kind := TYPES.get(annotation, annotation.lower()):
            types.append(f"`{shown}`: {kind}")
    return f"`{name}({', '.join(written)})`", "; ".join(types)


def distribution_row(name, family):
    ranks = ("", "vector, ", "matrix, ")
    parameters = "; ".join(f"`{key}`: {ranks[d.rank]}{d.wording}" for key, d in family.parameters.items())
    support = f"`{set_text(family.support)}`" if isinstance(family.support, Box) else "set by the parameters"
    return f"`{name}({', '.join(family.parameters)})`", parameters, support


def page():
    topics = {}
    for name, value in whole_base().items():
        if isinstance(value, Function) and name not in FAMILIES:
            home = value.implementation.__module__.rpartition(".")[2] if value.implementation else ""
            topics.setdefault(TOPICS.get(home, "Measures and likelihoods"), []).append(name)
    sets = ", ".join(f"`{name}`" for name, value in whole_base().items() if isinstance(value, Set))
    header = ("Call", "Arguments")
    sections = [
        "# Language reference\n\n"
        "Every built-in name, with its arguments in order. `[x]` may be left out, and `x...` stands for any number.\n"
        "[The language guide](language.md) shows how they fit together. `python tools/language_reference.py` writes\n"
        f"this page from the compiler's tables.\n\nThe constants are `inf`, `pi` and `im`.\n"
        f"The named sets are {sets}.\n",
        table("Forms that build the model", ("Form", "Meaning"), [(f"`{k}`", text) for k, text in FORMS.items()]),
        table("Distributions", (*header, "Support"), [distribution_row(*item) for item in sorted(FAMILIES.items())]),
        *(
            table(topic, header, [function_row(whole_base(), n) for n in sorted(names)])
            for topic, names in sorted(topics.items())
        ),
    ]
    for name in standard.MODULES:
        library = standard.standard_module(name)
        rows = [function_row(library, member) for member in sorted(library) if isinstance(library[member], Function)]
        sections.append(table(f'Standard module "{name}"', header, rows))
    rows = [(text, f"{getattr(limits, name):,}") for name, text in LIMITS.items()]
    return "\n".join([*sections, table("Limits", ("What is counted", "Limit"), rows)])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/language-reference.md").write_text(page())
