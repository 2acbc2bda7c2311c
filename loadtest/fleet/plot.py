"""A load test's results, as a picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import Report


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    for place, panel in enumerate((timeline, distribution, phases), start=1):
        axes = figure.add_subplot(1, 3, place)
        panel(axes, report)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    figure.savefig(path)


def timeline(axes: Axes, report: Report) -> None:
    created = [it for it in report.requests if "create" in it.seconds]
    for label, retried in (("first try", False), ("with retries", True)):
        if group := [it for it in created if bool(it.retries) == retried]:
            times = [it.arrival.seconds for it in group]
            axes.scatter(times, [it.seconds["create"] for it in group], s=14, label=label)
    if failed := [it.arrival.seconds for it in report.requests if it.errors]:
        axes.scatter(failed, [0] * len(failed), marker="x", c="red", label="failed", clip_on=False)
    axes.set(title="Creates", xlabel="arrival (s)", ylabel="seconds", ylim=(0, None))


def distribution(axes: Axes, report: Report) -> None:
    for step in report.steps:
        axes.ecdf([it.seconds[step] for it in report.requests if step in it.seconds], label=step)
    axes.set(title="Latency", xlabel="seconds", ylabel="share of requests")


def phases(axes: Axes, report: Report) -> None:
    if report.phases:
        for column in ("p99", "p90", "p50"):
            widths = [row[column] for row in report.phases.values()]
            axes.barh(list(report.phases), widths, label=column)
    axes.invert_yaxis()
    axes.set(title="Start phases", xlabel="seconds")
