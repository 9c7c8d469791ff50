"""A live run so far, in a bounded number of points."""

from dataclasses import replace
from typing import Any

from msgspec.structs import replace as replace_fields

from ...engine import Result
from ..reporting.html.plot import plot_data
from ..reporting.series import Point, Series

_MAX_POINTS = 300
_MAX_RECENT = 200


class Timeline:
    """Each second's median frame stands for it. As the run grows, the more severe of two neighbours stands for both."""

    def __init__(self, series_type: type[Series]) -> None:
        self._recent = series_type("", recording=True)  # of this second
        self._spans: dict[int, Point] = {}
        self._span_s, self._second = 1, 0

    def add(self, result: Result) -> bool:
        """Returns whether the plot has changed."""
        second = int(result.time_s or 0)
        changed = bool(self._recent.points) and (second != self._second or len(self._recent.points) > _MAX_RECENT)
        if changed:
            judged = [point for point in self._recent.points if point.status == "ok"]
            points = sorted(judged or self._recent.points, key=self._recent.sort_key)
            self._put(points[len(points) // 2])
            self._recent.points.clear()
        self._second = second
        self._recent.add(result, result.frame)
        return changed

    def _put(self, point: Point) -> None:
        span = int(point.time_s or 0) // self._span_s
        self._spans[span] = max(self._spans.get(span, point), point, key=self._recent.sort_key)
        if len(self._spans) > _MAX_POINTS:
            points, self._spans, self._span_s = self._spans.values(), {}, 2 * self._span_s
            for earlier in points:
                self._put(earlier)

    def plot(self) -> dict[str, Any] | None:
        points = [replace_fields(point, time_s=float(span * self._span_s)) for span, point in self._spans.items()]
        return plot_data(replace(self._recent, points=points))
