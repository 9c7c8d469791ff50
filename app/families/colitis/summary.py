"""The summary of a colonoscopy: its highest grade, the worst grade that is sustained, and its findings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby, pairwise
from typing import Any, Self

from msgspec.structs import asdict

from ....engine import Result
from ....engine.families.colitis.text.observed import LESIONS, LEVELS
from ...reporting.series import Episode, Panel, Plot, Point, Series
from ...reporting.smoothing import STALE_S, smooth_recording
from ...reporting.text import clock

SUSTAINED_S = 1.95  # two seconds, less the jitter of sampling
COMMON = 5  # a grade that fills one judged frame in so many leads, however it is scattered
KEY_FRAMES = 3
_LESION_NAMES = {"mucosal": "mucosal bleeding", "luminal": "luminal bleeding"}


class GradePoint(Point, frozen=True, gc=False):
    rank: int = 0  # the index of its grade among the labels
    expected_rank: float = 0  # under the grades' probabilities
    supplied: str | None = None  # the caller's own grade, where it differs
    observed: tuple[tuple[str, str], ...] = ()  # each finding that its caption states, and the level
    conflicting: bool = False  # its grade and findings disagree


@cache
def _shared(observed: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    """Returns one copy of each combination, of which there are few, however long the recording."""
    return observed


@dataclass(frozen=True)
class Segment:
    """The frames of one episode that are graded `label` or worse."""

    label: str
    points: list[GradePoint]


@dataclass
class GradeSeries(Series[GradePoint]):
    labels: tuple[str, ...] = ()  # the model's grades, known from the first judged frame on

    def measure(self, point: Point, result: Result) -> GradePoint:
        if not (grade := result.grade):
            return GradePoint(**asdict(point))
        self.labels = tuple(grade.probabilities)
        expected_rank = sum(rank * share for rank, share in enumerate(grade.probabilities.values()))
        rank = self.labels.index(grade.label)
        observed = _shared(tuple((name, level) for name, level in (result.observed or {}).items() if level))
        return GradePoint(
            **asdict(point),
            rank=rank,
            expected_rank=expected_rank,
            supplied=grade.supplied,
            observed=observed,
            conflicting=bool(result.conflicts),
        )

    def _seconds(self, point: GradePoint) -> float:
        """Returns a point's time. Frames with no times count as a second apart, so only neighbours are smoothed."""
        return float(point.frame if self.axis == "frame" else point.time_s or 0)

    @cached_property
    def smoothed(self) -> list[int]:
        """The temporally smoothed rank of each judged point."""
        return smooth_recording([self._seconds(point) for point in self.judged], [point.rank for point in self.judged])

    @cached_property
    def durations(self) -> list[float]:
        """The seconds that each judged point stands for: those to the nearer of the samples beside it."""
        timed = [point for point in self.points if self.axis == "frame" or point.time_s is not None]
        steps = [self._seconds(later) - self._seconds(earlier) for earlier, later in pairwise(timed)]
        return [
            min(steps[max(at - 1, 0) : at + 1], default=0) for at, point in enumerate(timed) if point.status == "ok"
        ]

    def _episodes(self, ranks: Sequence[int], rank: int) -> Iterator[tuple[float, list[GradePoint]]]:
        """Takes a rank for each judged point. Yields each episode at `rank` or worse: its seconds and its points.

        Only milder mucosa ends one. A lost view says nothing, however long it lasts.
        """
        points: list[GradePoint] = []
        seconds = milder = 0.0
        for point, its_rank, duration in zip(self.judged, ranks, self.durations, strict=True):
            if its_rank >= rank:
                points.append(point)
                seconds, milder = seconds + duration, 0.0
            elif points and (milder := milder + duration) >= STALE_S:
                yield seconds, points
                points, seconds = [], 0.0
        if points:
            yield seconds, points

    def _longest(self, ranks: Sequence[int], rank: int) -> tuple[float, list[GradePoint]]:
        episodes = (pair for pair in self._episodes(ranks, rank) if any(point.rank == rank for point in pair[1]))
        return max(episodes, key=lambda pair: (pair[0], len(pair[1])), default=(0, []))

    @cached_property
    def worst(self) -> Segment | None:
        """The longest episode of the highest grade that lasts, or that is common."""
        if not self.recording:
            return None
        raw = [point.rank for point in self.judged]
        for rank in reversed(range(len(self.labels))):
            seconds, points = self._longest(self.smoothed, rank)
            if seconds < SUSTAINED_S:
                common = COMMON * sum(its_rank >= rank for its_rank in raw) >= len(raw)
                points = self._longest(raw, rank)[1] if common else []
            if points:
                return Segment(self.labels[rank], points)
        return None

    def _leading_rank(self) -> int:
        return self.labels.index(self.worst.label) if self.worst else self.highest[0].rank

    def rank(self) -> tuple[float, ...]:
        return self._leading_rank(), self.highest[0].rank, self.severity(self.highest[0])

    def sort_key(self, point: GradePoint) -> tuple[float, ...]:
        return (point.rank, point.rank, self.severity(point)) if point.status == "ok" else ()

    def result(self) -> str:
        leading, highest = self._leading_rank(), self.highest[0].rank
        return f"MES {self.labels[leading]}" + (f", briefly MES {self.labels[highest]}" if highest > leading else "")

    @classmethod
    def overall(cls, all_series: Sequence[Self]) -> str:
        worst, total = all_series[0], len(all_series)
        leading, highest = worst._leading_rank(), max(series.highest[0].rank for series in all_series)
        alike = sum(series._leading_rank() == leading for series in all_series)
        where = f"above all in {worst.name}" if alike > 1 else f"namely {worst.name}"
        sentence = f"Worst grade overall: MES {worst.labels[leading]}, in {alike:,} of {total:,} series, {where}"
        if highest > leading:
            brief = next(series for series in all_series if series.highest[0].rank == highest)
            sentence += f", with MES {worst.labels[highest]} seen briefly in {brief.name}"
        return sentence

    @cached_property
    def highest(self) -> list[GradePoint]:
        """The frames of the highest grade seen, the most severe first."""
        top = max((point.rank for point in self.judged), default=0)
        return sorted((point for point in self.judged if point.rank == top), key=self.severity, reverse=True)

    @cached_property
    def key_frames(self) -> dict[GradePoint, str]:
        if not self.worst:
            return dict.fromkeys(self.with_pictures(self.highest)[:KEY_FRAMES], "highest grade")
        # The most severe of each third, so that they are not three copies of one view.
        rank = self.labels.index(self.worst.label)
        typical = self.with_pictures([point for point in self.worst.points if point.rank == rank])
        keys = {}
        for _, third in groupby(enumerate(typical), key=lambda pair: KEY_FRAMES * pair[0] // len(typical)):
            keys[self._typical([point for _, point in third])] = "worst sustained segment"
        if self.highest[0].rank != typical[0].rank:
            keys[self.highest[0]] = "highest grade, not sustained"
        return keys

    def _typical(self, points: Sequence[GradePoint]) -> GradePoint:
        return max(self.with_pictures(points), key=self.severity)

    def episodes(self) -> list[Episode[GradePoint]]:
        """Those of each grade but the mildest. The worst sustained segment comes first, then the longest."""
        if not (self.recording and self.judged):
            return []
        found, leading = [], self._leading_rank()
        if self.worst:
            typical = next(iter(self.key_frames))
            found.append(Episode("worst sustained segment", self.worst.points, typical, "worst"))
        for rank in reversed(range(1, len(self.labels))):
            for _, points in sorted(self._episodes(self.smoothed, rank), key=lambda pair: -pair[0]):
                own = [point for point in points if point.rank == rank]
                if own and not (rank == leading and self.worst and points[0] in self.worst.points):
                    name = f"episode of MES {self.labels[rank]}"
                    found.append(Episode(name, points, self._typical(own), "severe" if rank >= leading else "lesser"))
        return found

    def _frames(self, count: int) -> str:
        """Returns in how many frames something was seen, unless there is only one."""
        return f" in {count:,} of {len(self.judged):,} frames" if len(self.judged) > 1 else ""

    def _grade_seen(self) -> str:
        """Returns the first sentence: the grade that leads, and any higher one that did not last."""
        top, total = self.highest[0], len(self.judged)
        highest = f"MES {self.labels[top.rank]}, in {len(self.highest):,} of {total:,} frames"
        if total == 1:
            return f"Grade: MES {self.labels[top.rank]}."
        if not self.worst:
            return f"Highest grade: {highest}."
        first, last = self.worst.points[0], self.worst.points[-1]
        start, end = (f"frame {p.frame}" if self.axis == "frame" else clock(self._seconds(p)) for p in (first, last))
        sentence = f"Worst sustained grade: MES {self.worst.label}, from {start} to {end}"
        if first is last:  # one sample cannot show that it lasted
            sentence = f"Worst grade: MES {self.worst.label}, at {start}"
        return f"{sentence}, and briefly {highest}." if top.rank > self._leading_rank() else f"{sentence}."

    def findings(self) -> list[str]:
        found = [self._grade_seen(), *self._findings_seen()]
        if conflicting := sum(point.conflicting for point in self.judged):
            found.append(f"The grade and the findings disagree{self._frames(conflicting)}.")
        for supplied, count in Counter(point.supplied for point in self.judged if point.supplied).items():
            found.append(f"The supplied grade, MES {supplied}, differs{self._frames(count)}.")
        return found

    @cached_property
    def observed(self) -> dict[str, dict[str, int]]:
        """For each finding that captions state, the number of frames at each level."""
        counts = Counter(pair for point in self.judged for pair in point.observed)
        stated = {name for name, _ in counts}
        return {name: {level: counts[name, level] for level in LEVELS[name]} for name in LEVELS if name in stated}

    def _findings_seen(self) -> list[str]:
        """Returns a sentence on the lesions, the worst first, and one on the worst of the other findings."""
        total = len(self.judged)
        lesions: list[str] = []
        others: list[str] = []
        for name, counts in reversed(self.observed.items()):
            seen = [level for level in reversed(LEVELS[name][1:]) if counts[level]]
            if name in LESIONS:
                lesions += [_LESION_NAMES.get(x, x) + self._frames(counts[x]) for x in seen] or [f"no {name} seen"]
            elif seen:
                others.insert(0, f"{seen[0]} {name}{self._frames(counts[seen[0]])}")
        parts = (("Lesions", lesions), ("Mucosa, at its worst" if total > 1 else "Mucosa", others))
        return [f"{title}: {'; '.join(phrases)}." for title, phrases in parts if phrases]

    def summary_fields(self) -> dict[str, Any]:
        ranks = Counter(point.rank for point in self.judged)
        fields: dict[str, Any] = {"grades": {label: ranks[rank] for rank, label in enumerate(self.labels)} or None}
        fields["observed"] = self.observed or None
        if self.worst:
            start, end = self.locate(self.worst.points[0]), self.locate(self.worst.points[-1])
            fields["worst_sustained"] = {"label": self.worst.label, "start": start, "end": end}
        return fields

    def severity(self, point: GradePoint) -> float:
        return point.expected_rank

    def plot(self) -> Plot:
        smoothed: dict[int, int] = {}
        legend = []
        if self.recording:
            smoothed = {point.ref: rank for point, rank in zip(self.judged, self.smoothed, strict=True)}
            legend += [("raw", "Each frame"), ("smoothed", "Smoothed grade")]

        def column(points: list[GradePoint]) -> dict[str, Any]:
            line = max(smoothed[point.ref] for point in points) if smoothed else None
            return {"dots": sorted({point.rank for point in points}), "smoothed": line}

        ticks = [(rank, f"MES {label}") for rank, label in enumerate(self.labels)]
        panel = Panel("Grade", "smoothed", -0.4, len(self.labels) - 0.6, ticks, stepped=True)
        return Plot([panel], column, legend)
