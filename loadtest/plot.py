"""Saves a benchmark's figures as a small SVG, and as JSON beside it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH_INCHES = 8
# Told apart with any kind of colour blindness.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]


@dataclass(frozen=True)
class Ratios:
    """A row of bars for each label, which grow from 1 on a logarithmic axis."""

    title: str
    axis: str
    labels: list[str]
    series: dict[str, list[float]]

    def height(self) -> float:
        return 1.2 + len(self.labels) * (0.08 + 0.13 * len(self.series))

    def draw(self, axes: Axes) -> None:
        thickness = 0.8 / len(self.series)
        for number, (name, values) in enumerate(self.series.items()):
            rows = [row - 0.4 + thickness * (number + 0.5) for row in range(len(values))]
            bars = axes.barh(rows, [value - 1 for value in values], thickness, left=1, label=name)
            axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=2, fontsize=7)
        every = [1, *(value for values in self.series.values() for value in values)]
        axes.set_xscale("log", base=2)
        axes.set_xlim(min(every) / 1.4, max(every) * 1.4)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(self.labels)), self.labels)
        axes.set_ylim(len(self.labels) - 0.5, -0.5)
        axes.tick_params(left=False)
        axes.set_xlabel(self.axis)


@dataclass(frozen=True)
class Lines:
    title: str
    x_axis: str
    y_axis: str
    x: list[int]
    series: dict[str, list[float]]

    def height(self) -> float:
        return 3

    def draw(self, axes: Axes) -> None:
        for name, values in self.series.items():
            axes.plot(self.x, values, label=name)
        axes.set_ylim(0, 1.1 * max(map(max, self.series.values())))
        axes.locator_params("x", integer=True)
        axes.grid(axis="y", alpha=0.3)
        axes.set(xlabel=self.x_axis, ylabel=self.y_axis)


Panel = Ratios | Lines


def save(path: Path, panels: Sequence[Panel], figures: object) -> None:
    """`figures` are the measurements that the panels were made from."""
    document = {"figures": figures, "panels": [asdict(panel) for panel in panels]}
    path.with_suffix(".json").write_text(json.dumps(document) + "\n")
    if not panels:
        return
    matplotlib.rcParams["svg.fonttype"] = "none"
    # With a fixed salt and no date, equal figures give equal files.
    matplotlib.rcParams["svg.hashsalt"] = "lamina"
    matplotlib.rcParams["font.size"] = 9
    heights = [panel.height() for panel in panels]
    figure = Figure((WIDTH_INCHES, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(panels), height_ratios=heights)
    for row, panel in enumerate(panels):
        axes = figure.add_subplot(grid[row])
        axes.set_prop_cycle(color=COLOURS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(panel.title, loc="left", fontweight="bold")
        panel.draw(axes)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
