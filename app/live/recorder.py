"""`live --out`: the files that `caption --out` writes, for frames that cannot be read again."""

import io
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...engine import Frame, Result
from ...engine.bundle.manifest import Manifest
from ...engine.families.registry import PIPELINES
from ...engine.frames import read_frame
from ...engine.io.pixels import resize
from ...engine.io.records import Contents
from ..batch.inputs import Input, find_inputs
from ..batch.journal import Journal, Record, writing
from ..batch.reports import read_again, write_reports
from ..batch.run import tell_summary
from ..families.registry import REPORTERS
from ..reporting.csv import Table
from ..reporting.html.card import PICTURE_SIDE, jpeg
from ..reporting.overlay import Backdrop, overlay_png
from ..reporting.series import Point, Series
from ..reporting.study import Study
from ..reporting.text import tell
from .sources import LiveSource

_PICTURE_S = 1.0  # each span of this length keeps its key frames' pictures
_OVERLAY_S = 10.0
_MAX_WAITING = 16  # results that the disk may be behind by


@dataclass
class _Entry:
    frame: Frame | None
    result: Result
    extra: Record  # the fields that `live` adds to a record
    kept: bool = False


class Recorder:
    """It writes on a thread of its own, one result behind, so that the newest can still be marked as kept."""

    def __init__(
        self, folder: Path, source: LiveSource, manifest: Manifest, overlays: int | None, stack: ExitStack
    ) -> None:
        self._reporter, self._source, self._most_overlays = REPORTERS[manifest.family], source, overlays
        stack.enter_context(writing(folder))
        table, result_type = Table(self._reporter, manifest.labels), PIPELINES[manifest.family].result_type
        self._journal = Journal(folder, os.urandom(16).hex(), table, result_type, stack)  # no live run continues
        self._input = Input(Path(source.name.replace("://", " ")), Contents("video"))
        if (path := source.path) and path.is_file() and source.typed != "-":
            (self._input,) = find_inputs([path]).files
        self._study = Study(self._reporter.series_type)
        # A file with no name, so that no picture outlives the run, however that ends.
        self._spool = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._spooled: dict[int, tuple[int, int, tuple[int, int], float]] = {}  # by ref: offset, length and geometry
        self._candidates: dict[Point, Frame] = {}  # this span's key frames so far
        self._span, self._overlay_due = -1, 0.0
        self._overlays: list[str] = []
        self._newest: _Entry | None = None
        self._lock = threading.Lock()
        self._writer = stack.enter_context(ThreadPoolExecutor(1, "lesioncap-recorder"))
        self._waiting: list[Future[None]] = []

    @property
    def lacks_an_output(self) -> bool:
        return self._study.lacks_an_output

    def add(self, frame: Frame | None, result: Result, extra: Record) -> None:
        """Takes the newest result. An earlier failure to write is raised here."""
        self._replace_newest(_Entry(frame, result, extra))
        while self._waiting and (self._waiting[0].done() or len(self._waiting) > _MAX_WAITING):
            self._waiting.pop(0).result()

    def keep_newest(self) -> tuple[Frame, Result] | None:
        """Marks the newest result as kept, and returns it with its frame. Any thread may call it."""
        with self._lock:
            if not (self._newest and self._newest.frame):
                return None
            self._newest.kept = True
            return self._newest.frame, self._newest.result

    def finish(self) -> None:
        """Writes the rest of the records, and then the reports."""
        self._replace_newest(None)
        for write in self._waiting:
            write.result()
        self._spool_candidates()
        tell_summary(self._study)
        pictures = partial(read_again, self._source.matrix) if self._input.stamp else self._spooled_pictures
        write_reports(self._journal, self._study, self._reporter, pictures)
        self._journal.finish(self._overlays)
        tell(f"Report: {self._journal.path('report.html')}")

    def _replace_newest(self, entry: _Entry | None) -> None:
        with self._lock:
            earlier, self._newest = self._newest, entry
        if earlier:
            self._waiting.append(self._writer.submit(self._write, earlier))

    def _write(self, entry: _Entry) -> None:
        frame, result = entry.frame, entry.result
        record: Record = self._input.record(result) | entry.extra | ({"kept": True} if entry.kept else {})
        overlay = overlay_png(Backdrop.of(frame), result, self._reporter) if frame and self._is_drawn(entry) else None
        ref = self._journal.add(record, overlay)
        self._study.add(result, ref, 0, self._input)
        (series,) = self._study.series
        if overlay:
            self._overlays.append(Path(record["overlay"]).name)
        if entry.kept:
            series.kept.add(ref)
        if not self._input.stamp:
            series.name, series.pictured = self._source.name, self._spooled.keys()
            if frame:
                self._consider(series, frame, entry.kept)

    def _is_drawn(self, entry: _Entry) -> bool:
        if entry.kept or self._most_overlays is None:
            return True
        if len(self._overlays) >= self._most_overlays or (entry.result.time_s or 0) < self._overlay_due:
            return False
        self._overlay_due = (entry.result.time_s or 0) + _OVERLAY_S
        return True

    def _consider(self, series: Series, frame: Frame, kept: bool) -> None:
        """Holds on to the newest point's frame while it is one of its span's key frames."""
        point = series.points[-1]
        if kept:
            self._spool_picture(point, frame)
        if (span := int((point.time_s or 0) // _PICTURE_S)) != self._span:
            self._spool_candidates()
            self._span = span
        self._candidates[point] = frame
        stills = replace(series, recording=False, points=list(self._candidates), sources={}, pictured=None)
        first_of_each_reason = {reason: key for key, reason in reversed(stills.key_frames.items())}
        self._candidates = {key: self._candidates[key] for key in first_of_each_reason.values() or [point]}

    def _spool_candidates(self) -> None:
        for point, frame in self._candidates.items():
            self._spool_picture(point, frame)
        self._candidates = {}

    def _spool_picture(self, point: Point, frame: Frame) -> None:
        data, (height, width) = jpeg(Backdrop.of(frame, (1, PICTURE_SIDE)).pixels, 92), frame.pixels.shape[:2]
        self._spooled[point.ref] = self._spool.seek(0, io.SEEK_END), len(data), (width, height), frame.pixel_aspect
        self._spool.write(data)

    def _spooled_pictures(self, _: Series, points: list[Point]) -> Iterator[tuple[Point, Frame]]:
        for point in points:
            if point.ref in self._spooled:
                offset, length, size, aspect = self._spooled[point.ref]
                self._spool.seek(offset)
                yield point, Frame(resize(read_frame(self._spool.read(length)), size), pixel_aspect=aspect)
