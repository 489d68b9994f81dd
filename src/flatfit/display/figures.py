"""The frame that all plots share: their axes, style, size and file.

    def plot(self, ax=None, *, width=None, path=None):
        with drawing(ax, width=width, path=path) as ax:
            ax.plot(x, y, color=BLUE)
        return ax

The style is set on the figure's own objects, so Matplotlib's global settings are never touched.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flatfit.display.files import write_whole
from flatfit.problems import InputError

#: Colours that stay apart for colour-blind readers (Okabe and Ito).
BLUE, ORANGE, GREEN, RED, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9"
GREY = "#555555"
FORMATS = ("pdf", "svg", "png")
#: In inches: of a figure with one panel, and of one with several.
_WIDTH, _PAGE_WIDTH = 5.0, 7.0
_LEAST_WIDTH, _MOST_WIDTH = 1.0, 40.0
#: In points, so text has this size on the page at any width.
_FONT = 9
_DOTS_PER_INCH = 200

Destination = str | os.PathLike[str] | None


@contextmanager
def drawing(
    ax: Any = None,
    *,
    width: float | None = None,
    path: Destination = None,
    panels: tuple[int, int] | None = None,
    aspect: float = 0.66,
) -> Iterator[Any]:
    """Gives the axes to draw on and, once they are drawn, styles them and saves their figure to `path`.

    They are one `Axes` or, with `panels=(rows, columns)`, an array of that shape. `aspect` is a panel's height over its
    width. Axes that the caller brings keep their own style and size. Titles, labels, legends and texts are shown as
    they are written, never as mathematics; names on ticks need `set_ticks(..., parse_math=False)`.
    """
    if path is not None:
        format_of(path)
    shape = panels or (1, 1)
    axes = _new_axes(shape, width, aspect, shown=path is None) if ax is None else _given_axes(ax, shape, width)
    yield axes if panels else axes[0, 0]
    for panel in axes.flat:
        legend = panel.get_legend()
        texts = [panel.title, panel.xaxis.label, panel.yaxis.label, *panel.texts]
        for text in [*texts, *(legend.get_texts() if legend else ())]:
            text.set(parse_math=False, usetex=False)
        if ax is None:
            _style(panel, texts)
    if path is not None:
        save(axes[0, 0].figure.figure, path)  # the second step leads from a subfigure to its figure


def panels_for(count: int, most_columns: int = 3) -> tuple[int, int]:
    """Rows and columns that hold `count` panels."""
    rows = math.ceil(count / most_columns)
    return rows, math.ceil(count / rows)


def shared_legend(panel: Any, is_own_figure: bool) -> None:
    """The panel's legend, in a row above all panels where it covers no data. A caller's figure may lack room."""
    if not is_own_figure:
        panel.legend()
        return
    row = {"ncols": 3, "columnspacing": 1, "handlelength": 1.5, "borderpad": 0}
    panel.figure.legend(
        *panel.get_legend_handles_labels(), loc="outside upper center", frameon=False, fontsize=_FONT - 1, **row
    )


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in FORMATS:
        raise InputError(f"cannot save a plot as {os.fspath(path)}: the name must end in .pdf, .svg or .png")
    return suffix


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Writes the whole figure at its own size, or leaves `path` as it was."""
    image = io.BytesIO()
    figure.savefig(image, format=format_of(path), dpi=_DOTS_PER_INCH, bbox_inches=figure.bbox_inches)
    write_whole(path, image.getvalue())


def _new_axes(shape: tuple[int, int], width: float | None, aspect: float, shown: bool) -> Any:
    rows, columns = shape
    width = (_WIDTH if columns == 1 else _PAGE_WIDTH) if width is None else width
    if not _LEAST_WIDTH <= width <= _MOST_WIDTH:
        raise InputError(f"`width` is in inches, from {_LEAST_WIDTH:g} to {_MOST_WIDTH:g}; it cannot be {width}")
    make: Any = Figure
    if shown:  # `pyplot.show()` and notebooks know only pyplot's figures
        from matplotlib.pyplot import figure as make
    figure = make(figsize=(width, width / columns * aspect * rows), layout="constrained")
    return figure.subplots(rows, columns, squeeze=False)


def _given_axes(ax: Any, shape: tuple[int, int], width: float | None) -> Any:
    if width is not None:
        raise InputError("`width` is the size of a new figure; with `ax`, set the size of its figure instead")
    axes = np.asarray(ax, dtype=object)
    if axes.size != math.prod(shape):
        raise InputError(f"this plot has {shape[0]} x {shape[1]} panels, but `ax` holds {axes.size}")
    return axes.reshape(shape)


def _style(panel: Any, texts: list[Any]) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(labelsize=_FONT - 1, length=3)
    for text in texts:
        text.set_fontsize(_FONT)
    for axis in (panel.xaxis, panel.yaxis):
        axis.get_offset_text().set_fontsize(_FONT - 1)
    if legend := panel.get_legend():
        legend.set_frame_on(False)
        for text in legend.get_texts():
            text.set_fontsize(_FONT - 1)
