"""What a report shows, as JSON. Its size is bounded."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from ....engine import Result
from ....engine.frames import Frame, Unreadable
from ....engine.result import NOTICE
from ..reporter import Reporter
from ..series import Point, Series
from ..study import Study
from ..text import printable
from .card import card, picture
from .listing import listing
from .plot import plot_data, x_of

MAX_SERIES, MAX_PICTURES, MAX_PROBLEMS = 50, 200, 100
_PICTURE_BYTES = 14_000_000  # of them all, which base64 makes a third more
_SPACED = 24  # pictures along a recording, besides its key frames, its episodes and those that were kept
_UNJUDGED = 3  # pictures of a recording that has no judged frame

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


def about(model: dict[str, Any], reporter: Reporter) -> dict[str, Any]:
    """Returns what heads every page, given a record's `model`."""
    return {"notice": NOTICE, "model": model, "glossary": reporter.glossary}


def report_data(study: Study, result: Lookup, pictures: Pictures, reporter: Reporter) -> dict[str, Any]:
    """Returns the data that viewer/report.js draws.

    `result` finds a point's whole result, and `pictures` reads the frames of the few points that are shown.
    """
    ranked = study.worst_first()
    readable = [series for series in ranked if any(point.status != "error" for point in series.points)]
    selections = _select(readable[:MAX_SERIES])
    most_bytes = _PICTURE_BYTES // max(sum(len(selection.points) for selection in selections), 1)
    points = [point for series in study.series for point in series.points]
    errors = islice((point for point in points if point.status == "error"), MAX_PROBLEMS)
    others = f" and {len(ranked) - 1:,} more" if len(ranked) > 1 else ""
    return about(result(points[0]).model if points else {}, reporter) | {
        "name": printable(ranked[0].name + others) if ranked else "",
        "created": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %z}",
        "frames": study.statuses,
        "headline": printable(study.headline()),
        "series_count": len(ranked),
        "list": listing(study, result, reporter),
        "series": [selection.data(result, pictures, reporter, most_bytes) for selection in selections],
        "problems": [printable(result(point).reason or "") for point in errors],
        "notes": [printable(note) for note in (study.passed_over_in_words(), *study.notes[:MAX_PROBLEMS]) if note],
    }


class _Selection:
    """The frames of a series that get a picture."""

    def __init__(self, series: Series) -> None:
        self.series, self.episodes = series, series.episodes()
        self.reasons: dict[Point, str] = dict(series.key_frames) if len(series.points) > 1 else {}
        self.reasons |= {point: "kept by the operator" for point in series.points if point.ref in series.kept}
        for episode in self.episodes:
            self.reasons.setdefault(episode.typical, episode.name)
        self.points: list[Point] = []

    @property
    def wanted(self) -> int:
        if not self.series.recording:
            return len(self.series.points)
        return min(len(self.reasons) + (_SPACED if self.series.judged else _UNJUDGED), len(self.series.points))

    def data(self, result: Lookup, pictures: Pictures, reporter: Reporter, most_bytes: int) -> dict[str, Any]:
        series, x, places = self.series, x_of(self.series), {point: at for at, point in enumerate(self.points)}
        drawn = {point: picture(frame, most_bytes) for point, frame in pictures(series, self.points)}
        cards = [
            card(result(point), reporter, drawn.get(point), series.title(point))
            | {"ref": point.ref, "key": self.reasons.get(point), "importance": -places[point], "x": x(point)}
            for point in series.ordered
            if point in places
        ]
        summary = series.summary()
        episodes = [episode for episode in self.episodes if episode.typical in places]
        return summary | {
            "ref": series.points[0].ref,
            "name": printable(series.name),
            "grades": [[reporter.grade_name(label), count] for label, count in (summary["grades"] or {}).items()],
            "plot": plot_data(series, episodes),
            "cards": cards,
        }


def _select(all_series: list[Series]) -> list[_Selection]:
    """Shares the pictures out evenly. What one series does not need goes to the others."""
    selections, left = [_Selection(series) for series in all_series], MAX_PICTURES
    for done, selection in enumerate(sorted(selections, key=lambda selection: selection.wanted)):
        limit = min(selection.wanted, left // (len(selections) - done))
        selection.points = selection.series.sample(limit, selection.reasons)
        left -= len(selection.points)
    return selections
