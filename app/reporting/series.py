"""One series' results, reduced to a few numbers a frame. A family's subclass summarises them."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, Self, cast

import msgspec
import numpy as np

from ...engine import Result
from ...engine.io.records import Contents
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
    legend: Sequence[tuple[str, str]] = ()  # each entry's CSS class and text


@dataclass(frozen=True)
class Episode[P: Point]:
    """A stretch of a recording that a report shades and shows a picture of."""

    name: str
    points: Sequence[P]
    typical: P
    style: Literal["worst", "severe", "lesser"]  # the last are not shaded


@dataclass
class Series[P: Point]:
    """One recording, or the stills of one folder or DICOM series. Add all its frames before reading its summary.

    On its own it only counts frames. A family overrides the methods from `measure` to `plot`.
    """

    name: str
    recording: bool
    points: list[P] = field(default_factory=list)
    sources: dict[int, Input] = field(default_factory=dict)
    sampling: str | None = None  # as its records state it
    kept: set[int] = field(default_factory=set)  # the `ref` of each frame that the operator kept
    pictured: Container[int] | None = None  # and of each that has a picture, where frames cannot be read again

    def measure(self, point: Point, result: Result) -> P:
        """Returns the point with the family's measurements of that result added."""
        return cast(P, point)

    @cached_property
    def key_frames(self) -> dict[P, str]:
        """The points that a report shows first, each with the reason."""
        return {}

    def episodes(self) -> list[Episode[P]]:
        """Returns a recording's episodes, the most important first."""
        return []

    def findings(self) -> list[str]:
        """Returns the summary's sentences, for a series with a judged frame. They name no file.

        The first must stand alone, and never understate the worst that was seen. What was not seen is added to it.
        """
        return [f"Frames captioned: {len(self.judged):,}."]

    def result(self) -> str:
        """Returns the result of a series with a judged frame in a few words, for a list of series."""
        return "captioned"

    @classmethod
    def overall(cls, all_series: Sequence[Self]) -> str:
        """Takes series with judged frames, the worst first, and returns a sentence on them all with no full stop."""
        return f"{len(all_series):,} series were captioned"

    def rank(self) -> tuple[float, ...]:
        """Returns a key by which a series with a judged frame sorts after milder ones."""
        return (max(map(self.severity, self.judged)),)

    def summary_fields(self) -> dict[str, Any]:
        """Returns the family's part of the series' entry in `summary.json`."""
        return {}

    def point_fields(self, point: P) -> dict[str, Any]:
        """Returns the measurements that `summary.json` gives wherever it names that point."""
        return {}

    def severity(self, point: P) -> float:
        """Returns how severe a judged point is, from 0 up."""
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
        self.sampling = self.sampling or result.sampling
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

    def so_far(self) -> Self:
        """Returns a copy whose summary may be read while frames are still being added to this one."""
        return replace(self, points=list(self.points))

    def with_pictures(self, points: Sequence[P]) -> Sequence[P]:
        """Returns those of the points that have a picture, or all if none has."""
        return points if self.pictured is None else [p for p in points if p.ref in self.pictured] or points

    def sample(self, limit: int, first: Iterable[P] = ()) -> list[P]:
        """Returns the key frames, then `first`, then others up to `limit`: evenly spaced, or the worst stills.

        Unsuitable frames are included only if all frames fit, or if none was judged.
        """
        chosen = dict.fromkeys([*self.key_frames, *first])
        readable = [point for point in self.ordered if point.status != "error"]
        pool = self.judged if self.judged and len(readable) > limit else readable
        others = [point for point in self.with_pictures(pool) if point not in chosen]
        count = max(min(limit - len(chosen), len(others)), 0)
        if self.recording or not self.judged:
            others = [others[at] for at in np.linspace(0, len(others) - 1, count).round().astype(int)]
        else:
            others = sorted(others, key=self.sort_key, reverse=True)[:count]
        return [*chosen, *others][: max(limit, 1)]

    def sort_key(self, point: P) -> tuple[float, ...]:
        """Returns a key by which a point sorts after milder ones. It compares with any series' `rank`."""
        return (self.severity(point),) if point.status == "ok" else ()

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
        first, *others = self.findings() if self.judged else ["No frame could be judged."]
        return [f"{first.removesuffix('.')}{coverage([self])}.", *others]

    @property
    def is_cut_short(self) -> bool:
        """Whether it is a recording that ends in an error which is no one frame's."""
        last = self.points[-1]
        return self.recording and len(self.points) > 1 and last.status == "error" and last.time_s is None

    def end_in_words(self) -> str:
        """Returns how far a recording that is cut short was read, and how long its header says that it is."""
        last = self.points[-2]
        stated = self.sources[last.number].contents if self.sources else Contents(None)
        if last.time_s is None:
            return f"frame {last.frame}" + (f" of {stated.frames:,}" if stated.frames > last.frame + 1 else "")
        length = stated.duration_s or 0
        return clock(last.time_s) + (f" of {clock(length)}" if length > last.time_s else "")

    def summary(self) -> dict[str, Any]:
        """Returns the series' entry in `summary.json`."""
        statuses = Counter(point.status for point in self.points)
        return {
            "name": self.name,
            "recording": self.recording,
            "frames": {status: statuses[status] for status in ("ok", "unsuitable", "error")},
            "sampling": self.sampling,
            "result": self.result() if self.judged else None,
            "conclusions": self.conclusions(),
            **dict.fromkeys(_SUMMARY_KEYS),
            **self.summary_fields(),
            "key_frames": [{"why": why, **self.locate(point)} for point, why in self.key_frames.items()],
        }


def coverage(all_series: Sequence[Series]) -> str:
    """Returns the clauses that say what was not seen, each after a semicolon. There are none if all was."""
    statuses = Counter(point.status for series in all_series for point in series.points)
    cut = [series for series in all_series if series.is_cut_short]
    judged, total = statuses["ok"], statuses.total() - len(cut)
    samplings = sorted({series.sampling for series in all_series if series.sampling})
    clauses = []
    if judged < total or samplings:
        left_out = {"unsuitable": statuses["unsuitable"], "unreadable": statuses["error"] - len(cut)}
        reasons = ", ".join(f"{count:,} {why}" for why, count in left_out.items() if count)
        clause = f"{'only ' if 0 < 2 * judged < total else ''}{judged:,} of {total:,} frames were judged"
        clause += f" ({reasons})" if reasons else ""
        clauses.append(clause + (f", sampling {' or '.join(samplings)}" if samplings else ""))
    if cut and len(all_series) == 1:
        clauses.append(f"the file could not be read past {cut[0].end_in_words()}")
    elif cut:
        clauses.append(f"{len(cut):,} of the recordings could not be read to the end")
    return "".join(f"; {clause}" for clause in clauses)
