"""A study whose results stay in memory, and all that `caption --out` would write of it."""

import io
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...engine import Result
from ...engine.bundle.manifest import Manifest
from ...engine.io.records import ColourMatrix
from ..families.registry import REPORTERS
from ..reporting.csv import Table
from ..reporting.html import report_data
from ..reporting.series import Point
from ..reporting.study import Study
from .inputs import Input
from .reports import read_again


class StudyInMemory:
    """Frames may still be added after any output has been read."""

    def __init__(self, manifest: Manifest, passed_over: Sequence[tuple[Path, str]] = ()) -> None:
        self.reporter, self._labels = REPORTERS[manifest.family], manifest.labels
        self.results: list[Result] = []
        self.lacks_an_output = False  # one of the DICOM objects that were last asked for
        self._study = Study(self.reporter.series_type, passed_over)
        self._origins: list[tuple[int, Input]] = []  # of each result

    def add(self, result: Result, number: int, source: Input) -> None:
        """`number` is the index of the result's input."""
        self._study.add(result, len(self.results), number, source)
        self.results.append(result)
        self._origins.append((number, source))

    def so_far(self) -> Study:
        study = self._study.so_far()
        study.notes = self._study.notes
        for series in study.series:
            if Path(series.name) == Path():  # stills that came with no folder
                series.name = f"{series.title(series.ordered[0])} and {len(series.sources) - 1:,} more"
        return study

    def summary(self) -> dict[str, Any]:
        return self.so_far().summary(self.results[0].model if self.results else {})

    def report(self, matrix: ColourMatrix | None = None) -> dict[str, Any]:
        """Returns the report's data. Its pictures are read from the inputs again."""
        return report_data(self.so_far(), self._result, partial(read_again, matrix), self.reporter)

    def records(self) -> Iterator[dict[str, Any]]:
        pairs = zip(self.results, self._origins, strict=True)
        return (source.record(result, number) for result, (number, source) in pairs)

    def json_lines(self) -> str:
        return "".join(f"{json.dumps(record)}\n" for record in self.records())

    def table(self) -> str:
        """Returns `results.csv`, which opens with the mark by which spreadsheets know UTF-8."""
        table, sheet = Table(self.reporter, self._labels), io.StringIO(newline="")
        table.writer(sheet).writerows(map(table.row, self.records()))
        return f"\ufeff{sheet.getvalue()}"

    def dicom_objects(self) -> Iterator[tuple[str, bytes]]:
        """Yields each object's name and file. From then on, the summary and the report note what they lack."""
        if self._study.has_dicom:
            from ..reporting.dicom import derived_objects  # pydicom is slow to load

            self._study.notes.clear()
            yield from derived_objects(study := self.so_far(), self._result, self.reporter)
            self.lacks_an_output = study.lacks_an_output

    def _result(self, point: Point) -> Result:
        return self.results[point.ref]
