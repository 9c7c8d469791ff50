"""A run's results, reduced to a few numbers a frame and grouped into series. A family's subclass summarises each."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Generic, Literal, Self, TypeVar, cast

import msgspec
import numpy as np

from ...engine import Result
from ..batch.inputs import Input
from .text import clock

# Every entry of `summary.json` has these keys. They are null unless its family fills them in.
_SUMMARY_KEYS = ("grades", "observed", "worst_sustained", "least_lumen", "greatest_burden")


class Point(msgspec.Struct, frozen=True, gc=False):
    """What a series keeps of one frame. A family's subclass adds its own measurements."""

    ref: int  # the key by which its whole result is found again
    number: int  # of its input
    frame: int
    status: str
    time_s: float | None = None
    position_mm: float | None = None


P = TypeVar("P", bound=Point)


@dataclass(frozen=True)
class Panel:
    """One panel of a series' plot: a line through the value that each column holds under `field`."""

    name: str
    field: str
    low: float = 0
    high: float | None = None  # None fits the values
    ticks: Sequence[tuple[float, str]] | None = None  # each value and its label; None takes round numbers
    stepped: bool = False


@dataclass(frozen=True)
class Plot:
    """How a series is plotted."""

    panels: Sequence[Panel]
    column: Callable[[list[Any]], dict[str, Any]]  # takes the judged points that share a column, and gives its values
    highlight: Sequence[Point] = ()  # a run of points to shade
    legend: Sequence[tuple[str, str]] = ()  # each entry's CSS class and text


@dataclass
class Series(Generic[P]):
    """One recording, or the stills of one folder or DICOM series. Add all its frames before reading its summary.

    On its own it only counts frames. A family overrides the methods from `measure` to `plot`.
    """

    name: str
    recording: bool
    points: list[P] = field(default_factory=list)
    sources: dict[int, Input] = field(default_factory=dict)

    def measure(self, point: Point, result: Result) -> P:
        """Returns the point with the family's measurements of that result added."""
        return cast(P, point)

    @cached_property
    def key_frames(self) -> dict[P, str]:
        """The points that a report shows first, each with the reason."""
        return {}

    def findings(self) -> list[str]:
        """Returns the summary's sentences, for a series with a judged frame. They name no file."""
        return [f"{len(self.judged):,} of {len(self.points):,} frames were captioned."]

    def summary_fields(self) -> dict[str, Any]:
        """Returns the family's part of the series' entry in `summary.json`."""
        return {}

    def point_fields(self, point: P) -> dict[str, Any]:
        """Returns the measurements that `summary.json` gives wherever it names that point."""
        return {}

    def severity(self, point: P) -> float:
        """Returns how severe a judged point is, from 0 up. A crowded report keeps the most severe series."""
        return 0

    def plot(self) -> Plot | None:
        """Returns how to plot a series that has two or more judged frames, or None for no plot."""
        return None

    def add(self, result: Result, ref: int, number: int = 0, source: Input | None = None) -> None:
        """Adds a frame's result. `ref` finds the result again, and `number` is its input's index in the run."""
        position_mm = None
        if source:
            self.sources[number] = source
            position_mm = source.position_mm(result.time_s)
        point = Point(ref, number, result.frame, sys.intern(result.status), result.time_s, position_mm)
        self.points.append(self.measure(point, result))

    def by_input(self) -> Iterator[Self]:
        """Yields a series for each input file."""
        if len(self.sources) == 1:
            yield self
            return
        for number, points in groupby(self.ordered, key=lambda point: point.number):
            yield replace(self, points=list(points), sources={number: self.sources[number]})

    @cached_property
    def ordered(self) -> list[P]:
        """The points in order. Stills go by their number in a DICOM series, then by name with 2 before 10."""

        def sort_key(point: P) -> tuple[Any, ...]:
            source = self.sources[point.number]
            parts = re.split(r"(\d+)", source.path.name)
            return source.contents.number, [int(part) if index % 2 else part for index, part in enumerate(parts)]

        return sorted(self.points, key=sort_key) if len(self.sources) > 1 else self.points

    @cached_property
    def judged(self) -> list[P]:
        """The points whose status is `ok`, in order."""
        return [point for point in self.ordered if point.status == "ok"]

    @cached_property
    def axis(self) -> Literal["position_mm", "time_s", "frame", "image"]:
        """The most informative x axis that every judged frame has a value for."""
        if not self.recording:
            return "image"
        if self.judged and all(point.position_mm is not None for point in self.judged):
            return "position_mm"
        return "time_s" if self.judged and all(point.time_s is not None for point in self.judged) else "frame"

    def sample(self, limit: int) -> list[P]:
        """Returns the key frames, then evenly spaced others up to `limit`.

        Unsuitable frames are included only if all frames fit, or if none was judged.
        """
        readable = [point for point in self.ordered if point.status != "error"]
        pool = self.judged if self.judged and len(readable) > limit else readable
        others = [point for point in pool if point not in self.key_frames]
        count = max(min(limit - len(self.key_frames), len(others)), 0)
        return [*self.key_frames, *(others[at] for at in np.linspace(0, len(others) - 1, count).round().astype(int))]

    def title(self, point: P) -> str:
        """Returns where a point lies, in words: its file, or its position or time and its frame."""
        if not self.recording:
            name = self.sources[point.number].path.name if self.sources else f"image {point.ref + 1}"
            return name + (f", frame {point.frame}" if point.frame else "")
        if point.position_mm is not None:
            return f"{point.position_mm:.1f} mm, frame {point.frame}"
        return ("" if point.time_s is None else f"{clock(point.time_s)}, ") + f"frame {point.frame}"

    def locate(self, point: P) -> dict[str, Any]:
        """Returns a point as `summary.json` names it."""
        source = str(self.sources[point.number].path) if self.sources else None
        where = {"source": source, "frame": point.frame, "time_s": point.time_s, "position_mm": point.position_mm}
        return where | self.point_fields(point)

    def conclusions(self) -> list[str]:
        """Returns the summary in sentences, the most important first."""
        return self.findings() if self.judged else ["No frame could be judged."]

    def summary(self) -> dict[str, Any]:
        """Returns the series' entry in `summary.json`."""
        statuses = Counter(point.status for point in self.points)
        return {
            "name": self.name,
            "recording": self.recording,
            "frames": {status: statuses[status] for status in ("ok", "unsuitable", "error")},
            "conclusions": self.conclusions(),
            **dict.fromkeys(_SUMMARY_KEYS),
            **self.summary_fields(),
            "key_frames": [{"why": why, **self.locate(point)} for point, why in self.key_frames.items()],
        }


class Study:
    """All the series of a run."""

    def __init__(self, series_type: type[Series]) -> None:
        self._series_type = series_type
        self._series: dict[Hashable, Series] = {}
        self.statuses: Counter[str] = Counter()

    def add(self, result: Result, ref: int, number: int, source: Input) -> None:
        """Adds a frame's result to its series. The arguments are those of `Series.add`."""
        key = number if source.is_recording else (source.path.parent, source.contents.series)
        if key not in self._series:
            self._series[key] = self._series_type(str(source.path), source.is_recording)
        elif number not in self._series[key].sources:  # several stills go by their folder's name
            self._series[key].name = str(source.path.parent)
        self._series[key].add(result, ref, number, source)
        self.statuses[result.status] += 1

    @property
    def series(self) -> list[Series]:
        return list(self._series.values())
