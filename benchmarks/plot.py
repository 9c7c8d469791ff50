"""A benchmark's report as one picture."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OURS, _OTHERS = "#0b6e99", "#a9b4bb"


def draw(report: dict[str, Any], path: Path) -> None:
    peers = {name: report[name]["median_ms"] for name in ("engine", "torch_compile", "eager_pytorch") if name in report}
    decoder = report.get("decoder", {})
    panels = {
        f"File to caption, {report['tokens']} tokens (ms)": peers,
        "The engine's stages (ms)": report.get("stages_ms"),
        "A token, greedy (ms)": decoder and decoder["beams_1_ms"] | {"bandwidth floor": decoder["floor_ms"]},
        "A token, 4 beams (ms)": decoder.get("beams_4_ms"),
        "Frames a second": {f"{size} at once": rate for size, rate in report.get("frames_per_s", {}).items()},
    }
    shown = {title: bars for title, bars in panels.items() if bars}
    heights = [len(bars) + 1.2 for bars in shown.values()]
    figure = Figure((7, 0.4 + 0.3 * sum(heights)), layout="constrained")
    figure.suptitle(f"{report['model']} {report['precision']}, {report['threads']} threads, {report['machine']['cpu']}")
    grid = figure.subplots(len(shown), height_ratios=heights, squeeze=False)
    for (axes,), (title, bars) in zip(grid, shown.items(), strict=True):
        colours = [_OURS if name == "engine" or "engine" not in bars else _OTHERS for name in bars]
        names = [name.replace("_", " ") for name in bars]
        axes.bar_label(axes.barh(names, list(bars.values()), color=colours), fmt="%.4g", padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.1, yinverted=True)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
