"""A run's results, grouped into series, and what can be said of them all."""

from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from ...engine import Result
from ...engine.result import NOTICE
from ..batch.inputs import Input
from .series import Series, coverage


class Study:
    """All the series of a run. Add all its frames before reading its summary."""

    def __init__(self, series_type: type[Series], passed_over: Sequence[tuple[Path, str]] = ()) -> None:
        self._series_type, self.passed_over = series_type, passed_over
        self._series: dict[Hashable, Series] = {}
        self.statuses: Counter[str] = Counter()
        self.notes: list[str] = []  # on what its outputs lack
        self.lacks_an_output = False  # a whole one that was due

    @classmethod
    def of(cls, series: Series) -> "Study":
        """Returns a study of that one series."""
        study = cls(type(series))
        study._series[series.name] = series
        study.statuses.update(point.status for point in series.points)
        return study

    def so_far(self) -> "Study":
        """Returns a copy whose summary may be read while frames are still being added to this one."""
        study = Study(self._series_type, self.passed_over)
        study._series = {key: series.so_far() for key, series in self._series.items()}
        study.statuses = self.statuses.copy()
        return study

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

    @property
    def has_dicom(self) -> bool:
        return any(source.contents.kind == "dicom" for series in self.series for source in series.sources.values())

    def worst_first(self) -> list[Series]:
        """Returns the series, with those that have no judged frame last."""
        return sorted(self.series, key=lambda series: series.rank() if series.judged else (), reverse=True)

    def headline(self) -> str:
        """Returns one sentence on the whole run: the worst that was seen, where, and what was not seen."""
        if len(self._series) == 1:
            return self.series[0].conclusions()[0]
        judged = [series for series in self.worst_first() if series.judged]
        sentence = self._series_type.overall(judged) if judged else "No frame could be judged"
        if judged and (others := len(self._series) - len(judged)):
            sentence += f"; {others:,} more series could not be judged"
        patients = {source.contents.patient for series in self.series for source in series.sources.values()} - {""}
        return f"{sentence}{coverage(self.series)}" + (
            f"; they are of {len(patients):,} patients." if len(patients) > 1 else "."
        )

    def passed_over_in_words(self) -> str | None:
        """Returns a sentence that counts the files which were passed over, if there are any."""
        reasons = Counter(why for _, why in self.passed_over)
        counts = "; ".join(f"{count:,} {why}" for why, count in reasons.most_common())
        return f"Files passed over: {counts}." if reasons else None

    def summary(self, model: dict[str, Any]) -> dict[str, Any]:
        """Returns what `summary.json` holds, given a record's `model`."""
        return {
            "headline": self.headline(),
            "series": [series.summary() for series in self.series],
            "passed_over": [{"source": str(path), "reason": why} for path, why in self.passed_over],
            "notes": self.notes,
            "model": model,
            "notice": NOTICE,
        }
