"""The summary of a colonoscopy: its highest grade, the worst grade that is sustained, and its findings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby, pairwise
from statistics import median_low
from typing import Any

from msgspec.structs import asdict

from ....engine import Result
from ....engine.families.colitis.observed import LESIONS, LEVELS
from ...reporting.smoothing import STALE_S, smooth_recording
from ...reporting.study import Panel, Plot, Point, Series
from ...reporting.text import clock

SUSTAINED_S, SUSTAINED_FRAMES = 2.0, 3
KEY_FRAMES = 3
_LESION_NAMES = {"mucosal": "mucosal bleeding", "luminal": "luminal bleeding"}


class GradePoint(Point, frozen=True, gc=False):
    rank: int = 0  # the index of its grade among the labels
    expected_rank: float = 0  # under the grades' probabilities
    supplied: str | None = None  # the caller's own grade, where it differs
    observed: tuple[tuple[str, str], ...] = ()  # each finding that its caption states, and the level
    conflicting: bool = False  # its caption disagrees with its grade


@cache
def _shared(observed: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    """Returns one copy of each combination, of which there are few, however long the recording."""
    return observed


@dataclass(frozen=True)
class Segment:
    """Consecutive frames whose smoothed grade is at least `label`."""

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

    def _duration(self, points: Sequence[GradePoint]) -> float:
        return self._seconds(points[-1]) - self._seconds(points[0])

    @cached_property
    def stretches(self) -> list[list[GradePoint]]:
        """The judged frames, split wherever the view was lost for long."""
        times = [self._seconds(point) for point in self.points if point.status != "error"]
        step = median_low([later - earlier for earlier, later in pairwise(times)] or [0])
        parts: list[list[GradePoint]] = []
        for point in self.judged:
            if not parts or self._seconds(point) - self._seconds(parts[-1][-1]) > max(STALE_S, 1.5 * step):
                parts.append([])
            parts[-1].append(point)
        return parts

    @cached_property
    def smoothed(self) -> list[list[int]]:
        """The temporally smoothed rank of each point of each stretch."""
        return [
            smooth_recording([self._seconds(point) for point in part], [point.rank for point in part])
            for part in self.stretches
        ]

    def _runs(self, rank: int) -> Iterator[list[GradePoint]]:
        """Yields each run of points whose smoothed rank is at least `rank`."""
        for part, ranks in zip(self.stretches, self.smoothed, strict=True):
            for reached, run in groupby(zip(part, ranks, strict=True), key=lambda pair: pair[1] >= rank):
                if reached:
                    yield [point for point, _ in run]

    @cached_property
    def worst(self) -> Segment | None:
        """The longest run at the highest smoothed grade that lasts. In a short clip, a quarter of it is enough."""
        if not (self.recording and self.judged):
            return None
        needed = min(SUSTAINED_S, self._duration(self.judged) / 4) - 1e-3
        for rank in reversed(range(len(self.labels))):
            runs = [run for run in self._runs(rank) if len(run) >= SUSTAINED_FRAMES and self._duration(run) >= needed]
            runs = [run for run in runs if any(point.rank == rank for point in run)]
            if runs:
                return Segment(self.labels[rank], max(runs, key=self._duration))
        return None

    @cached_property
    def highest(self) -> list[GradePoint]:
        """The frames of the highest grade seen, the most severe first."""
        top = max((point.rank for point in self.judged), default=0)
        return sorted((point for point in self.judged if point.rank == top), key=self.severity, reverse=True)

    @cached_property
    def key_frames(self) -> dict[GradePoint, str]:
        if not self.worst:
            return dict.fromkeys(self.highest[:KEY_FRAMES], "highest grade")
        # The most severe of each third, so that they are not three copies of one view.
        typical = [point for point in self.worst.points if point.rank == self.labels.index(self.worst.label)]
        keys = {}
        for _, third in groupby(enumerate(typical), key=lambda pair: KEY_FRAMES * pair[0] // len(typical)):
            keys[max((point for _, point in third), key=self.severity)] = "worst sustained segment"
        if self.highest[0].rank != typical[0].rank:
            keys[self.highest[0]] = "highest grade, not sustained"
        return keys

    def findings(self) -> list[str]:
        found, total = [], len(self.judged)
        if self.worst:
            first, last = self.worst.points[0], self.worst.points[-1]
            span = f"from frame {first.frame} to {last.frame}"
            if self.axis != "frame":
                span = f"from {clock(self._seconds(first))} to {clock(self._seconds(last))}"
            found.append(f"Worst sustained grade: MES {self.worst.label}, {span}.")
        label = self.labels[self.highest[0].rank]
        if not self.worst or label != self.worst.label:
            brief = ", but not sustained" if self.recording and total > 1 else ""
            found.append(f"Highest grade: MES {label}, in {len(self.highest):,} of {total:,} frames{brief}.")
        found += self._findings_seen()
        if conflicting := sum(point.conflicting for point in self.judged):
            found.append(f"The caption disagrees with the grade in {conflicting:,} of {total:,} frames.")
        for supplied, count in Counter(point.supplied for point in self.judged if point.supplied).items():
            found.append(f"The supplied grade, MES {supplied}, differs in {count:,} of {total:,} frames.")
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

        def frames(count: int) -> str:
            return f" in {count:,} of {total:,} frames" if total > 1 else ""

        for name, counts in reversed(self.observed.items()):
            seen = [level for level in reversed(LEVELS[name][1:]) if counts[level]]
            if name in LESIONS:
                lesions += [_LESION_NAMES.get(x, x) + frames(counts[x]) for x in seen] or [f"no {name} seen"]
            elif seen:
                others.insert(0, f"{seen[0]} {name}{frames(counts[seen[0]])}")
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
            ranks = (rank for stretch in self.smoothed for rank in stretch)
            smoothed = {point.ref: rank for point, rank in zip(self.judged, ranks, strict=True)}
            legend += [("raw", "Each frame"), ("smoothed", "Smoothed grade")]
        if self.worst:
            legend.append(("segment", "Worst sustained segment"))

        def column(points: list[GradePoint]) -> dict[str, Any]:
            line = max(smoothed[point.ref] for point in points) if smoothed else None
            return {"dots": sorted({point.rank for point in points}), "smoothed": line}

        ticks = [(rank, f"MES {label}") for rank, label in enumerate(self.labels)]
        panel = Panel("Grade", "smoothed", -0.4, len(self.labels) - 0.6, ticks, stepped=True)
        return Plot([panel], column, self.worst.points if self.worst else (), legend)
