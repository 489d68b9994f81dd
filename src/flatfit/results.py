"""What all results share: problems, a table, JSON, a data frame and a report."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
lazy import narwhals

from flatfit.problems import InputError, Problem, is_ok
from flatfit.provenance import Provenance, current

#: The version of the JSON format. A change of meaning needs a new one, and a migration in `load_result`.
FORMAT_VERSION = 1
_NOT_FINITE = ("nan", "inf", "-inf")
#: The fields of results that hold text, in which "nan" is a word.
_TEXT_FIELDS = frozenset({"result", "target", "method", "name", "names", "labels", "poi", "codings", "problems"})


@dataclass(frozen=True)
class Table:
    """A result as it is shown."""

    title: str
    columns: Mapping[str, Any]
    #: For a column, the errors that decide how many digits it shows: another column, or the numbers themselves.
    rounded_to: Mapping[str, Any] = field(default_factory=dict)
    #: Lines under the table.
    notes: Sequence[str] = ()


def read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return Values(value) if type(value) is dict else value


class Values(dict[str, Any]):
    """A dict of a result, which cannot be changed. `dict(values)` is a copy that can."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        super().__init__({name: read_only(value) for name, value in items.items()})

    def _refuse(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError("results cannot be changed; `dict(...)` makes a copy that can")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class Deferred:
    """A field of a result that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, result: Result, value: Any) -> None:
        vars(result)[self.name] = value

    def __get__(self, result: Result | None, owner: type) -> Any:
        if result is None:
            raise AttributeError(self.name)  # which tells `dataclass` that the field has no default
        if callable(value := vars(result)[self.name]):
            vars(result)[self.name] = read_only(value())
        return vars(result)[self.name]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """Subclasses are frozen dataclasses. Their fields are the JSON, except those whose names start with `_`."""

    problems: tuple[Problem, ...] = ()
    _provenance: Provenance | None = field(default_factory=current)

    def __post_init__(self) -> None:
        vars(self).update({name: read_only(value) for name, value in vars(self).items()})

    @property
    def ok(self) -> Any:
        """Whether it has no problem but `at_bound`."""
        return is_ok(self.problems)

    def table(self) -> Table:
        raise NotImplementedError

    def records(self) -> Mapping[str, Any]:
        """The columns of its data frame and its CSV file."""
        return self.table().columns

    def plots(self) -> dict[str, Callable[..., Any]]:
        """Those of its report, by caption. Each takes `path=`, and may raise `InputError` to say why it has none."""
        captions = {"plot": self.table().title, "plot_predictive": "The data among predictive draws"}
        return {caption: getattr(self, name) for name, caption in captions.items() if hasattr(self, name)}

    @property
    def provenance(self) -> Provenance:
        """The call, the seed and the model with its data that it came from."""
        return self._provenance or Provenance()

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page with the verdict, tables, plots, the model and all that is needed to repeat it."""
        import_module("flatfit.display.report").write_report(self, path)

    def to_json(self) -> str:
        """Strict JSON, in which the numbers that are not finite are the strings "nan", "inf" and "-inf"."""
        codings = {"codings": self.provenance.codings} if self.provenance.codings else {}
        return json.dumps({"format_version": FORMAT_VERSION, **codings, **_plain(self)}, allow_nan=False)

    def to_frame(self, library: str = "polars") -> Any:
        """A data frame of "polars", "pandas" or "pyarrow"."""
        if library not in ("polars", "pandas", "pyarrow"):
            raise InputError(f'`library` must be "polars", "pandas" or "pyarrow", not {library!r}')
        columns = {name: np.asarray(column) for name, column in self.records().items()}
        return narwhals.from_dict(columns, backend=library).to_native()  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return str(import_module("flatfit.display.tables").as_text(self))

    def _repr_html_(self) -> str:
        return str(import_module("flatfit.display.tables").as_html(self))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {item.name: getattr(value, item.name) for item in dataclasses.fields(value) if item.name[0] != "_"}
        return _plain(
            {"result": type(value).__name__, "ok": value.ok, **fields} if isinstance(value, Result) else fields
        )
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | complex):
        value = np.asarray(value)
        if value.dtype.kind == "c":
            return {"type": "complex", "re": _plain(value.real), "im": _plain(value.imag)}
        return value.tolist() if value.dtype.kind != "f" or np.isfinite(value).all() else _plain(value.tolist())
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def _is_complex(value: dict[str, Any]) -> bool:
    """The mark tells it from two parameters that are called `re` and `im`."""
    return list(value) == ["type", "re", "im"] and value["type"] == "complex"


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(value.get("result"), str) and "problems" in value:
            fields = {name: item if name in _TEXT_FIELDS else _restored(item) for name, item in value.items()}
            fields["problems"] = tuple(
                Problem(p["kind"], tuple(p["parameters"]), p["message"]) for p in value["problems"]
            )
            return SimpleNamespace(**fields)
        items = {name: _restored(item) for name, item in value.items()}
        return items["re"] + 1j * items["im"] if _is_complex(value) else items
    if isinstance(value, list):
        items_ = [_restored(item) for item in value]
        is_array = (
            all(isinstance(item, int | float | np.ndarray) for item in items_) and len(set(map(np.shape, items_))) <= 1
        )
        return np.array(items_) if is_array else items_
    return float(value) if value in _NOT_FINITE else value


def load_result(source: str | os.PathLike[str]) -> SimpleNamespace:
    """The fields of a saved result, from JSON text or a file, with NumPy arrays for its lists of numbers."""
    is_text = isinstance(source, str) and source.lstrip().startswith("{")
    try:
        saved = json.loads(str(source) if is_text else Path(source).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read a result from {'this text' if is_text else source}: {error}") from None
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if version != FORMAT_VERSION:
        cause = (
            "is not a flatfit result"
            if version is None
            else f"has format version {version}; this flatfit reads {FORMAT_VERSION}, so upgrade it"
        )
        raise InputError(f"{'this text' if is_text else source} {cause}")
    try:
        result: SimpleNamespace = _restored(saved)
    except (KeyError, TypeError) as error:
        raise InputError(f"{'this text' if is_text else source} is a damaged result: {error!r}") from None
    return result
