"""A series' plot, as `plot` in viewer/plot.js takes it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import groupby, pairwise
from statistics import median
from typing import Any

from ..series import Episode, Point, Series

_COLUMNS = 400
_GAP_STEPS = 4  # a longer wait for a frame, in usual steps, is a gap


def x_of(series: Series) -> Callable[[Point], float | None]:
    """Returns the function from a point to its place along the series' axis."""
    if series.axis != "image":
        return lambda point: getattr(point, series.axis)
    numbers = {point.ref: number for number, point in enumerate(series.ordered, 1)}
    return lambda point: numbers[point.ref]


def plot_data(series: Series, episodes: Sequence[Episode] = ()) -> dict[str, Any] | None:
    """Returns a series' plot, with those episodes shaded. Frames share columns, whose values the family picks."""
    if len(series.judged) < 2 or not (plot := series.plot()):
        return None
    x = x_of(series)
    placed = [(at, point) for point in series.ordered if (at := x(point)) is not None]
    first, last = min(at for at, _ in placed), max(at for at, _ in placed)
    columns: list[dict[str, Any]] = []
    breaks = _breaks(series)
    for _, group in groupby(placed, key=lambda pair: round((pair[0] - first) / (last - first or 1) * _COLUMNS)):
        positions, points = zip(*group, strict=True)
        judged = [point for point in points if point.status == "ok"]
        if points[0].ref in breaks:  # a column with no values ends each line
            columns.append({"x": positions[0], "unsuitable": 0})
        column = {"x": positions[0], "unsuitable": round(1 - len(judged) / len(points), 2)}
        columns.append(column | (plot.column(judged) if judged else {}))
    return {
        "axis": series.axis,
        "range": [first, last],
        "panels": [asdict(panel) for panel in plot.panels],
        "legend": plot.legend,
        "bands": [
            {"span": [x(episode.points[0]), x(episode.points[-1])], "style": episode.style, "name": episode.name}
            for episode in episodes
            if episode.style != "lesser"
        ],
        "columns": columns,
    }


def _breaks(series: Series) -> set[int]:
    """Returns the `ref` of each point of a recording that follows missing frames, which have no record."""
    timed = [point for point in series.points if point.time_s is not None] if series.recording else []
    steps = {later.ref: (later.time_s or 0) - (earlier.time_s or 0) for earlier, later in pairwise(timed)}
    usual = median(steps.values()) if steps else 0
    return {ref for ref, step in steps.items() if step > _GAP_STEPS * usual > 0}
