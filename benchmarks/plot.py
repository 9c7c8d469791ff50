"""A benchmark's report as one picture."""

import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OURS, _OTHERS = "#0b6e99", "#a9b4bb"
_PRECISION = re.compile("_(int8|fp32)$")


def draw(report: dict[str, Any], path: Path) -> None:
    peers = {f"{name}, {precision}": report[name]["median_ms"] for name, precision in report["precisions"].items()}
    decoder = report.get("decoder", {})

    def token_times(beams: int) -> dict[str, float]:
        times = decoder.get(f"beams_{beams}_ms", {})
        return {f"{_PRECISION.sub('', name)}, {decoder['weight_bits'][name]} bits": ms for name, ms in times.items()}

    panels = {
        f"File to caption, {report['tokens']} tokens (ms)": peers,
        "The engine's stages (ms)": report.get("stages_ms"),
        "The image encoder (ms)": report.get("encoder", {}).get("median_ms"),
        "A token, greedy (ms)": decoder and token_times(1) | {"bandwidth floor": decoder["floor_ms"]},
        "A token, 4 beams (ms)": token_times(4),
        "Frames a second": {f"{size} at once": rate for size, rate in report.get("frames_per_s", {}).items()},
    }
    shown = {title: bars for title, bars in panels.items() if bars}
    heights = [len(bars) + 1.2 for bars in shown.values()]
    figure = Figure((7, 0.4 + 0.3 * sum(heights)), layout="constrained")
    figure.suptitle(f"{report['model']} {report['precision']}, {report['threads']} threads, {report['machine']['cpu']}")
    grid = figure.subplots(len(shown), height_ratios=heights, squeeze=False)
    for (axes,), (title, bars) in zip(grid, shown.items(), strict=True):
        ours = [name.startswith("engine") for name in bars]
        colours = [_OURS if own or not any(ours) else _OTHERS for own in ours]
        names = [name.replace("_", " ") for name in bars]
        axes.bar_label(axes.barh(names, list(bars.values()), color=colours), fmt="%.4g", padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.1, yinverted=True)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
