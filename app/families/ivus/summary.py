"""The summary of an IVUS pullback: its least lumen area and its greatest plaque burden."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_high
from typing import Any, Self

from msgspec.structs import asdict

from ....engine import Result
from ...reporting.series import Panel, Plot, Point, Series
from ...reporting.text import area
from .basis import basis

_NEAR = {"position_mm": 1, "time_s": 2, "frame": 60}  # further apart, two frames may show different vessels
_DENSE = 0.1  # within this share of that, the next samples but one are neighbours too
_MAX_BASES = 4  # every record has its own
_LUMEN_SHARE, _BURDEN_SLACK = 0.75, 0.1  # how far a frame may lie beyond what its neighbours bear out


class VesselPoint(Point, frozen=True, gc=False):
    plaque_px: int = 0
    lumen_px: int = 0  # 0 where no lumen was measured
    lumen_mm2: float | None = None
    burden: float = 0
    in_doubt: bool = False


@dataclass
class VesselSeries(Series[VesselPoint]):
    """A model that segments no lumen gives only the plaques' area."""

    bases: dict[str, None] = field(default_factory=dict)  # sentences on what its areas rest on, each once

    def measure(self, point: Point, result: Result) -> VesselPoint:
        if len(self.bases) < _MAX_BASES:
            self.bases |= dict.fromkeys(basis(result))
        plaque_px = sum(region.area_px or 0 for region in result.regions)
        if not ((vessel := result.vessel) and vessel.lumen_area_px):
            return VesselPoint(**asdict(point), plaque_px=plaque_px)
        return VesselPoint(
            **asdict(point),
            plaque_px=plaque_px,
            lumen_px=vessel.lumen_area_px,
            lumen_mm2=vessel.lumen_area_mm2,
            burden=vessel.plaque_burden,
            in_doubt=bool(result.doubt),
        )

    @cached_property
    def measured(self) -> list[VesselPoint]:
        """The judged points that have a lumen."""
        return [point for point in self.judged if point.lumen_px]

    @cached_property
    def trusted(self) -> list[VesselPoint]:
        """The measured points that may set an extreme: those whose contours are not in doubt, unless all are."""
        return [point for point in self.measured if not point.in_doubt] or self.measured

    @cached_property
    def in_mm(self) -> bool:
        return bool(self.measured) and all(point.lumen_mm2 is not None for point in self.measured)

    def lumen_area(self, point: VesselPoint) -> float:
        """Returns the area in mm² if every measured frame has a scale, and otherwise in pixels."""
        return (point.lumen_mm2 or 0) if self.in_mm else point.lumen_px

    def _neighbours(self, index: int, reach: int, share: float = 1) -> list[VesselPoint]:
        """Returns the trusted points `reach` places either side of `index`, if they lie close. Stills have none."""
        if not self.recording:
            return []
        points, here = self.trusted, getattr(self.trusted[index], self.axis)
        around = (points[at] for at in (index - reach, index + reach) if 0 <= at < len(points))
        return [other for other in around if abs(getattr(other, self.axis) - here) <= share * _NEAR[self.axis]]

    def _expected(self, index: int, value: Callable[[VesselPoint], float]) -> float:
        """Returns the lowest value that a trusted point's neighbours bear out: their median, or their trend's."""
        near, next_near = self._neighbours(index, 1), self._neighbours(index, 2)
        median = median_high(map(value, [self.trusted[index], *near, *self._neighbours(index, 2, _DENSE)]))
        if len(near + next_near) < 4:
            return median
        return min(median, max(2 * value(one) - value(two) for one, two in zip(near, next_near, strict=True)))

    @cached_property
    def least_lumen(self) -> VesselPoint:
        points, size = enumerate(self.trusted), self.lumen_area
        return min((point for at, point in points if size(point) >= _LUMEN_SHARE * self._expected(at, size)), key=size)

    @cached_property
    def greatest_burden(self) -> VesselPoint:
        def room(point: VesselPoint) -> float:
            return 1 - point.burden

        points = enumerate(self.trusted)
        return min((point for at, point in points if room(point) >= self._expected(at, room) - _BURDEN_SLACK), key=room)

    @cached_property
    def key_frames(self) -> dict[VesselPoint, str]:
        if not self.measured:
            plaques = [point for point in self.judged if point.plaque_px]
            return {max(plaques, key=lambda point: point.plaque_px): "largest plaque area"} if plaques else {}
        if self.least_lumen == self.greatest_burden:
            return {self.least_lumen: "least lumen area, greatest burden"}
        return {self.least_lumen: "least lumen area", self.greatest_burden: "greatest burden"}

    def _lumen(self, point: VesselPoint) -> str:
        return area(point.lumen_px, point.lumen_mm2 if self.in_mm else None)

    def _at(self, point: VesselPoint) -> str:
        return f" at {self.title(point)}" if self.recording else ""

    def findings(self) -> list[str]:
        if not self.measured:
            plaques = sum(point.plaque_px > 0 for point in self.judged)
            return [f"Plaque in {plaques:,} of {len(self.judged):,} frames.", *self.bases]
        least, greatest = self.least_lumen, self.greatest_burden
        if len(self.measured) == 1:
            doubt = "; the contours are in doubt" if least.in_doubt else ""
            figures = f"{self._lumen(least)}{self._at(least)}, with a plaque burden of {least.burden:.0%}"
            return [f"Lumen area: {figures}{doubt}.", *self._doubts(), *self.bases]
        first = f"Least lumen area: {self._lumen(least)}{self._at(least)}, with a plaque burden of {least.burden:.0%}"
        if round(greatest.burden, 2) > round(least.burden, 2):
            first += f", which reaches {greatest.burden:.0%} elsewhere"
        if doubted := sum(point.in_doubt for point in self.measured):
            first += f"; the contours are in doubt in {doubted:,} of {len(self.measured):,} frames"
            first += "" if least.in_doubt else ", which do not count"
        second = f"Greatest plaque burden: {greatest.burden:.0%}{self._at(greatest)}."
        return [f"{first}.", second, *self._doubts(), *self.bases]

    def _doubts(self) -> list[str]:
        """Returns sentences on the extremes that are in doubt, or that neighbouring frames do not bear out."""

        def left_out(point: VesselPoint) -> str:
            why = "contours are in doubt" if point not in self.trusted else "neighbours differ"
            return f"{self._at(point)} is left out, as its {why}."

        found = []
        narrowest, fullest = min(self.measured, key=self.lumen_area), max(self.measured, key=lambda p: p.burden)
        if self.lumen_area(narrowest) < self.lumen_area(self.least_lumen):
            found.append(f"A lumen of {self._lumen(narrowest)}{left_out(narrowest)}")
        if fullest.burden > self.greatest_burden.burden:
            found.append(f"A burden of {fullest.burden:.0%}{left_out(fullest)}")
        if self.recording and not self._neighbours(self.trusted.index(self.least_lumen), 1):
            found.append("No frame was measured near enough to the least lumen to confirm it.")
        return found

    def result(self) -> str:
        if not self.measured:
            return "plaque" if any(point.plaque_px for point in self.judged) else "no plaque"
        figures = f"lumen {self._lumen(self.least_lumen)}, burden {self.greatest_burden.burden:.0%}"
        return f"{figures}, in doubt" if self.least_lumen.in_doubt else figures

    def rank(self) -> tuple[float, ...]:
        if not self.measured:
            return 0, 0, max(point.plaque_px for point in self.judged)
        return not self.greatest_burden.in_doubt, self.greatest_burden.burden

    def sort_key(self, point: VesselPoint) -> tuple[float, ...]:
        if point.status != "ok":
            return ()
        return (not point.in_doubt, point.burden) if point.lumen_px else (0, 0, point.plaque_px)

    @classmethod
    def overall(cls, all_series: Sequence[Self]) -> str:
        worst, total = all_series[0], len(all_series)
        if not worst.measured:
            return f"Plaque in {sum(series.result() == 'plaque' for series in all_series):,} of {total:,} series"
        sentence = f"Greatest plaque burden of {total:,} series: {worst.greatest_burden.burden:.0%}, in {worst.name}"
        doubted = [series for series in all_series if series.measured and series.least_lumen.in_doubt]
        counted = all_series if worst in doubted else [series for series in all_series if series not in doubted]
        if scaled := [series for series in counted if series.in_mm]:  # areas in pixels cannot be compared
            least = min(scaled, key=lambda series: series.lumen_area(series.least_lumen))
            among = "" if len(scaled) == total else f" of the {len(scaled):,} with a scale"
            sentence += f"; least lumen area{among}: {least._lumen(least.least_lumen)}, in {least.name}"
        if doubted:
            sentence += f"; every contour is in doubt in {len(doubted):,} series"
            sentence += "" if worst in doubted else ", which do not count"
        return sentence

    def summary_fields(self) -> dict[str, Any]:
        if not self.measured:
            return {}
        return {"least_lumen": self.locate(self.least_lumen), "greatest_burden": self.locate(self.greatest_burden)}

    def point_fields(self, point: VesselPoint) -> dict[str, Any]:
        if not point.lumen_px:
            return {}
        return {"lumen_area_px": point.lumen_px, "lumen_area_mm2": point.lumen_mm2, "plaque_burden": point.burden}

    def severity(self, point: VesselPoint) -> float:
        return 0 if point.in_doubt else point.burden + (1 if point.plaque_px else 0)

    def plot(self) -> Plot:
        if not self.measured:
            return Plot([Panel("Plaque area (px)", "plaque")], _plaque_column)
        lumen = Panel(f"Lumen area ({'mm²' if self.in_mm else 'px'})", "lumen")
        return Plot([lumen, Panel("Plaque burden (%)", "burden", high=100)], self._vessel_column)

    def _vessel_column(self, points: list[VesselPoint]) -> dict[str, Any]:
        all_in_doubt = self.least_lumen.in_doubt
        measured = [point for point in points if point.lumen_px and (all_in_doubt or not point.in_doubt)]
        if not measured:
            return {}
        burden = round(100 * max(point.burden for point in measured), 1)
        return {"lumen": min(map(self.lumen_area, measured)), "burden": burden}


def _plaque_column(points: list[VesselPoint]) -> dict[str, Any]:
    return {"plaque": max(point.plaque_px for point in points)}
