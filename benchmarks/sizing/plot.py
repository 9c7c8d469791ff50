"""The rows as one picture."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .rows import Row

_PANELS = (
    ("batch", "Frames at once", "frames_per_s", "Frames a second"),
    ("batch", "Frames at once", "p95_ms", "Latency, p95 (ms)"),
    ("rate", "Requests a second at the server", "p95_ms", "Latency, p95 (ms)"),
)


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """Draws a line for each model and thread count, in each panel that has rows."""
    setups = defaultdict(list)
    for row in rows:
        setups[f"{row.model}, {row.precision}, {row.threads} thread{'s' * (row.threads > 1)}"].append(row)
    panels = [panel for panel in _PANELS if any(getattr(row, panel[0]) for row in rows)]
    figure = Figure((3.8 * len(panels), 3.4 + 0.12 * len(setups)), layout="constrained")
    figure.suptitle(title, fontsize=10)
    for axes, (x, x_label, y, y_label) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for members in setups.values():
            points = [(getattr(row, x), getattr(row, y)) for row in members if getattr(row, x)]
            axes.plot(*zip(*points, strict=True), marker="o")
        ticks = sorted({getattr(row, x) for row in rows} - {None})
        axes.set(xlabel=x_label, ylabel=y_label, xscale="log", ylim=(0, None))
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    labels = [name.replace("$", r"\$") for name in setups]  # or it would be read as mathematics
    figure.legend(figure.axes[0].lines, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
