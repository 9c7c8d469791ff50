"""Uploaded files as one study, with what `caption --out` would write. Nothing is written to disk."""

import base64
import io
import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from starlette.exceptions import HTTPException

from ....engine import Cancelled, Frame, InputError
from ....engine.frames import READABLE, NamedBytes, Unreadable, salvage_frames
from ....engine.sampling import EVERY_FRAME, Every
from ...batch.in_memory import StudyInMemory
from ...batch.inputs import Input, inputs_in_memory
from ...reporting.html import report_html
from ...reporting.html.card import card, picture
from ...reporting.html.plot import plot_data
from ...reporting.text import printable
from ..service import Service
from ..uploads import Upload

MAX_FILES = 5000
AUTOMATIC = "auto"
_ENOUGH_FRAMES = 300  # automatic sampling takes no more, until that would leave over a second between two
_SECONDS = (0.1, 0.2, 0.5, 1)
_PROGRESS_S = 0.5  # between two lines of progress
_PREVIEW_SIDE = 512


def automatic_sampling(source: Input) -> Every:
    """Returns the densest sampling that keeps a recording short to caption."""
    frames = source.contents.frames
    if frames <= _ENOUGH_FRAMES:
        return EVERY_FRAME
    if not source.contents.duration_s:
        return Every(-(-frames // _ENOUGH_FRAMES))
    samplings = [Every(seconds=seconds) for seconds in _SECONDS]
    return next((every for every in samplings if source.sampled_frames(every) <= _ENOUGH_FRAMES), samplings[-1])


class UploadedStudy:
    """As on the command line, a file or a frame that cannot be read is an `error` record and the rest go on."""

    def __init__(self, service: Service, uploads: list[Upload]) -> None:
        self._service, self._upload = service, uploads[0]  # they share their options
        found = inputs_in_memory(upload.file for upload in uploads if isinstance(upload.file, NamedBytes))
        self._inputs, self._study = found.files, StudyInMemory(service.captioner.bundle.manifest, found.passed_over)
        self.total = sum(source.sampled_frames(self._every(source)) for source in self._inputs)
        if not self._inputs:
            raise InputError(f"{found.passed_over[0][0].parts[0]} holds no {READABLE}.")
        if self.total > service.limits.frames:
            raise HTTPException(
                413,
                f"That would caption {self.total:,} frames, and this server takes up to {service.limits.frames:,}; "
                "take fewer frames a second, or fewer files.",
            )
        if self._upload.mask is not None and (len(self._inputs) > 1 or self._inputs[0].contents.frames > 1):
            raise InputError("A mask goes with one frame, and there are several here.")
        service.check_mask(self._upload.mask)
        service.captioner.check(**self._upload.options)

    def report(self, cancel: threading.Event) -> dict[str, Any]:
        """Captions every frame, and returns the report's data."""
        deque(self._caption(cancel), 0)
        return self._study.report(self._upload.choices.colour_matrix)

    def events(self, cancel: threading.Event) -> Iterator[dict[str, Any]]:
        """Yields `progress` now and then, the `report`, and last the `files` to download."""
        yield {"progress": {"done": 0, "total": self.total}}
        due = time.monotonic()
        for frame in self._caption(cancel):
            if (began := time.monotonic()) >= due and len(self._study.results) < self.total:
                yield {"progress": self._progress(frame)}
                due = time.monotonic() + max(_PROGRESS_S, 10 * (time.monotonic() - began))
        objects = self._dicom_objects(cancel)  # first, since the report says what they lack
        data = self._study.report(self._upload.choices.colour_matrix)
        yield {"report": data}
        texts = {
            "report.html": report_html(data),
            "results.jsonl": self._study.json_lines(),
            "results.csv": self._study.table(),
            "summary.json": json.dumps(self._study.summary(), indent=1),
        }
        yield {"files": {name: {"text": text} for name, text in texts.items()} | objects}

    def _every(self, source: Input) -> Every:
        return automatic_sampling(source) if self._upload.choices.every == AUTOMATIC else self._upload.every

    def _caption(self, cancel: threading.Event) -> Iterator[Frame | Unreadable]:
        """Adds each frame's result to the study, and then yields the frame."""
        waiting: deque[tuple[int, Frame | Unreadable]] = deque()

        def frames() -> Iterator[Frame | Unreadable]:
            for number, source in enumerate(self._inputs):
                for frame in self._frames(source):
                    waiting.append((number, frame))
                    yield frame

        options = self._upload.options
        options["cancel"] = cancel
        for result in self._service.captioner.caption_many(frames(), **options):
            number, frame = waiting.popleft()
            self._service.metrics.frames.labels(result.status).inc()
            self._study.add(result, number, self._inputs[number])
            yield frame

    def _frames(self, source: Input) -> Iterator[Frame | Unreadable]:
        service, index, matrix = self._service, 0, self._upload.choices.colour_matrix
        try:
            service.check_header(source)
            for frame in salvage_frames(source.source, every=self._every(source), colour_matrix=matrix):
                yield service.allowed(frame, len(self._study.results) + 1) if isinstance(frame, Frame) else frame
                index = frame.index + 1
        except (HTTPException, InputError) as error:
            yield Unreadable(str(source.path), index, f"{source.path}: {getattr(error, 'detail', error)}")

    def _progress(self, frame: Frame | Unreadable) -> dict[str, Any]:
        study, result = self._study.so_far(), self._study.results[-1]
        series = study.series[-1]
        drawn = picture(frame, side=_PREVIEW_SIDE) if isinstance(frame, Frame) else None
        return {
            "done": len(self._study.results),
            "total": self.total,
            "headline": printable(study.headline()),
            "plot": plot_data(series),
            "card": card(result, self._study.reporter, drawn, series.title(series.points[-1])),
        }

    def _dicom_objects(self, cancel: threading.Event) -> dict[str, Any]:
        with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
            for name, content in self._study.dicom_objects():
                if cancel.is_set():
                    raise Cancelled("The report was cancelled.")
                archive.writestr(name, content)
        return {"dicom.zip": {"base64": base64.b64encode(file.getvalue()).decode()}} if archive.namelist() else {}
