"""Draws every chart, as a PNG. It keeps no global figure, so any thread may call it."""

import io
from collections.abc import Mapping, Sequence
from math import ceil
from textwrap import fill
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

_COLOURS, _DASHES = 10, ("-", "--", ":")
MOST_NAMED_LINES = _COLOURS * len(_DASHES)  # further lines repeat a style, so a legend could not tell them apart
_MOST_MARKED_POINTS = 20
_LONGEST_LEGEND_LINE = 40
_MOST_WRITTEN_ROWS = 8
_DRAWING = Lock()  # matplotlib's fonts and its parser of tick labels are shared between threads


class Line(NamedTuple):
    """Points [n], with a band from `low` to `high` if those are given."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


class Panel(NamedTuple):
    """Lines by name. A lone line that is named "" gets no legend."""

    lines: Mapping[str, Line]
    title: str = ""
    x_label: str = ""
    y_label: str = ""
    log: bool = False
    order: Sequence[str] = ()  # A name's place here gives its line the same style in every panel.
    legend_below: bool = False  # for long names, which would hide the lines
    legend: bool = True

    def draw_on(self, axes: Any) -> None:
        order, handles = list(self.order or self.lines), []
        for name, line in self.lines.items():
            dashes, colour = divmod(order.index(name) % MOST_NAMED_LINES, _COLOURS)
            marker = "o" if len(line.x) <= _MOST_MARKED_POINTS else ""
            style = {"color": f"C{colour}", "linestyle": _DASHES[dashes], "marker": marker}
            handles += axes.plot(line.x, line.y, linewidth=1, markersize=3, **style)
            if line.low is not None and line.high is not None:
                axes.fill_between(line.x, line.low, line.high, color=f"C{colour}", alpha=0.15, linewidth=0)
        axes.set(xlabel=self.x_label, yscale="log" if self.log else "linear")
        axes.set_ylabel(self.y_label, parse_math=False)
        # Ticks are most of a chart's cost, and placing a title or a label automatically lays them out once more.
        axes.set_title(self.title, y=1, parse_math=False)
        axes.xaxis.set_label_coords(0.5, -0.1)
        axes.locator_params("x" if self.log else "both", nbins=5)
        if not self.log:
            axes.yaxis.set_label_coords(-0.135, 0.5)
            axes.ticklabel_format(axis="y", scilimits=(-3, 5))  # Long labels would not fit the margin.
        axes.grid(alpha=0.25)
        if self.legend and any(self.lines) and len(order) <= MOST_NAMED_LINES:
            below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17), "ncols": 2, "frameon": False}
            place = below if self.legend_below else {"ncols": ceil(len(handles) / _COLOURS)}
            legend = axes.legend(handles, ["name"] * len(handles), fontsize="small", **place)
            for text, name in zip(legend.get_texts(), self.lines, strict=True):
                # A name is not TeX, and may begin with _.
                text.set(text=fill(name, _LONGEST_LEGEND_LINE), parse_math=False)


class Heatmap(NamedTuple):
    """A square matrix of values from -1 to 1, between things that are numbered from 0."""

    values: np.ndarray
    title: str
    label: str

    def draw_on(self, axes: Any) -> None:
        image = axes.imshow(self.values, cmap="RdBu_r", vmin=-1, vmax=1)
        axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))
        axes.set(title=self.title, xlabel=self.label, ylabel=self.label)
        axes.locator_params(integer=True, min_n_ticks=1)
        if len(self.values) <= _MOST_WRITTEN_ROWS:
            for (row, column), value in np.ndenumerate(self.values):
                colour = "white" if abs(value) > 0.6 else "black"
                axes.text(column, row, f"{value:.2f}", color=colour, fontsize="x-small", ha="center", va="center")


class Bars(NamedTuple):
    """A value for each of some things that are numbered from 0."""

    values: np.ndarray
    title: str
    label: str

    def draw_on(self, axes: Any) -> None:
        axes.bar(range(len(self.values)), self.values)
        axes.set(title=self.title, xlabel=self.label)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)


def draw(panels: Sequence[Panel | Heatmap | Bars], columns: int = 1, dpi: int = 100) -> bytes:
    """A PNG of the panels, in rows of `columns`."""
    from matplotlib import rc_context  # It takes half a second, which the first step need not wait for.
    from matplotlib.figure import Figure

    rows, file = ceil(len(panels) / columns), io.BytesIO()
    with _DRAWING, rc_context({"text.usetex": False}):  # A user's setting would send λ and names through LaTeX.
        figure = Figure(figsize=(5.6 * columns, 3.6 * rows), dpi=dpi)
        for index, panel in enumerate(panels):
            row, column = divmod(index, columns)
            # The margins are fixed, because a layout engine would draw everything twice.
            box = (column + 0.15) / columns, (rows - row - 0.86) / rows, 0.81 / columns, 0.77 / rows
            panel.draw_on(figure.add_axes(box))
        grows = any(isinstance(panel, Panel) and panel.legend_below for panel in panels)
        figure.savefig(file, format="png", bbox_inches="tight" if grows else None, pil_kwargs={"compress_level": 3})
    return file.getvalue()


def chart(lines: Mapping[str, Line], names: Sequence[str], x_label: str, y_label: str, log: bool = False) -> bytes:
    """A PNG of one panel. A line's place in `names` gives it the same style in every chart."""
    return draw([Panel(lines, "", x_label, y_label, log, names, legend_below=True)], dpi=150)
