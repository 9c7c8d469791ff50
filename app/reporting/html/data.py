"""What a report shows, as JSON. Its size is bounded, but for a line on each series."""

import base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from itertools import groupby, islice, pairwise
from statistics import median
from typing import Any

import cv2

from ....engine import Result
from ....engine.frames import Frame, Unreadable
from ....engine.result import NOTICE
from ..overlay import Backdrop
from ..reporter import Reporter
from ..series import Point, Series
from ..study import Study
from ..text import printable

MAX_SERIES, MAX_PICTURES, MAX_PROBLEMS = 20, 60, 100
_PER_RECORDING = 12  # pictures
_COLUMNS = 400  # of a plot
_GAP_STEPS = 4  # a longer wait for a frame, in usual steps, is a gap
_WIDTHS = (1, 640)

Lookup = Callable[[Point], Result]
Pictures = Callable[[Series, list[Point]], Iterable[tuple[Point, Frame]]]


def report_of(
    frames: Sequence[Frame | Unreadable], results: Sequence[Result], reporter: Reporter, name: str
) -> dict[str, Any]:
    """Returns the report's data for frames in memory, as one series: a recording if they have times."""
    series = reporter.series_type(name, any(result.time_s is not None for result in results))
    for ref, result in enumerate(results):
        series.add(result, ref)

    def pictures(_: Series, points: list[Point]) -> Iterable[tuple[Point, Frame]]:
        return [(point, frame) for point in points if isinstance(frame := frames[point.ref], Frame)]

    return report_data(Study.of(series), lambda point: results[point.ref], pictures, reporter)


def report_data(study: Study, result: Lookup, pictures: Pictures, reporter: Reporter) -> dict[str, Any]:
    """Returns the data that report.js draws.

    `result` finds a point's whole result, and `pictures` reads the frames of the few points that are shown.
    """
    ranked = study.worst_first()
    shown = [series for series in ranked if any(point.status != "error" for point in series.points)][:MAX_SERIES]
    points = [point for series in study.series for point in series.points]
    errors = islice((point for point in points if point.status == "error"), MAX_PROBLEMS)
    share = MAX_PICTURES // max(len(shown), 1)
    return {
        "notice": NOTICE,
        "model": result(points[0]).model if points else {},
        "frames": study.statuses,
        "headline": printable(study.headline()),
        "listed": [_listed(series) for series in ranked],
        "series": [_series(series, share, result, pictures, reporter) for series in shown],
        "problems": [printable(result(point).reason or "") for point in errors],
        "notes": [printable(note) for note in (study.passed_over_in_words(), *study.notes[:MAX_PROBLEMS]) if note],
    }


def _listed(series: Series) -> dict[str, str]:
    result = series.result() if series.judged else "not judged"
    return {"name": printable(series.name), "result": result, "conclusion": series.conclusions()[0]}


def _series(series: Series, share: int, result: Lookup, pictures: Pictures, reporter: Reporter) -> dict[str, Any]:
    most = _PER_RECORDING if series.recording else MAX_PICTURES
    shown = series.sample(min(share, most if series.judged or not series.recording else 3))
    if len(shown) == len(series.points):  # all are there, so they keep their order
        shown = series.ordered
    drawn = {point: picture(frame) for point, frame in pictures(series, shown)}
    numbers = {point.ref: number for number, point in enumerate(series.ordered, 1)} if series.axis == "image" else {}

    def x(point: Point) -> float | None:
        return numbers[point.ref] if numbers else getattr(point, series.axis)

    cards = [
        card(result(point), reporter, drawn.get(point), series.title(point))
        | {"key": series.key_frames.get(point), "x": x(point)}
        for point in shown
    ]
    summary = series.summary()
    grade_names = {label: reporter.grade_name(label) for label in summary["grades"] or ()}
    return summary | {
        "name": printable(series.name),
        "grade_names": grade_names,
        "plot": _plot(series, x),
        "cards": cards,
    }


def picture(frame: Frame) -> dict[str, Any]:
    """Returns a frame as a small JPEG, with the full size in which a record's coordinates are given."""
    small = cv2.cvtColor(Backdrop.of(frame, _WIDTHS).pixels, cv2.COLOR_RGB2BGR)
    jpeg = base64.b64encode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()).decode()
    return {"url": f"data:image/jpeg;base64,{jpeg}", "size": frame.pixels.shape[1::-1], "aspect": frame.pixel_aspect}


def card(result: Result, reporter: Reporter, drawn: dict[str, Any] | None, title: str) -> dict[str, Any]:
    """Returns one frame's part of the report, as `card` in report.js takes it."""
    labels = result.grade.probabilities if result.grade else ()
    return {
        "title": printable(title),
        "record": result.to_dict(),
        "remarks": reporter.remarks(result),
        "contours": {contour.name: contour.polygons for contour in reporter.contours(result)},
        "grade_names": {label: reporter.grade_name(label) for label in labels},
        "picture": drawn,
    }


def _plot(series: Series, x: Callable[[Point], float | None]) -> dict[str, Any] | None:
    """Returns a series' plot, given each point's x. Frames share columns, and the family picks each one's values."""
    if len(series.judged) < 2 or not (plot := series.plot()):
        return None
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
        "segment": [x(plot.highlight[0]), x(plot.highlight[-1])] if plot.highlight else None,
        "columns": columns,
    }


def _breaks(series: Series) -> set[int]:
    """Returns the `ref` of each point of a recording that follows missing frames, which have no record."""
    timed = [point for point in series.points if point.time_s is not None] if series.recording else []
    steps = {later.ref: (later.time_s or 0) - (earlier.time_s or 0) for earlier, later in pairwise(timed)}
    usual = median(steps.values()) if steps else 0
    return {ref for ref, step in steps.items() if step > _GAP_STEPS * usual > 0}
