"""Many results as one study."""

import os
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..app.batch.in_memory import StudyInMemory
from ..app.batch.inputs import Input, find_inputs, inputs_in_memory
from ..app.reporting.html import report_html
from ..engine import Captioner, InputError, Result
from ..engine.frames import NamedBytes
from ..engine.io.records import Contents


class Study:
    """Add one model's results, each recording's in order, and read any output at any time. Use it from one thread."""

    def __init__(self, captioner: Captioner) -> None:
        self._study = StudyInMemory(captioner.bundle.manifest)
        self._inputs: dict[Hashable, tuple[int, Input]] = {}
        self._last_times: dict[int, float] = {}

    def add(self, result: Result, file: str | os.PathLike[str] | bytes | None = None) -> None:
        """`file` is the path or the bytes that the result is of, and by default its `source`.

        Results with no file form a recording for each `source` if they have times, and are otherwise stills.
        """
        if file is None and result.source and Path(result.source).is_file():
            file = result.source
        key: Hashable
        if file is None:
            key = len(self._study.results) if result.time_s is None else (result.source,)
        else:
            key = os.fspath(file)
        if key not in self._inputs:
            self._inputs[key] = len(self._inputs), self._input(result, file)
        number, source = self._inputs[key]
        if result.time_s is not None:
            if result.time_s < self._last_times.get(number, result.time_s):
                raise InputError(f"Add the frames of {source.path} in order, and each recording once.")
            self._last_times[number] = result.time_s
        self._study.add(replace(result, heat=None), number, source)

    def _input(self, result: Result, file: str | os.PathLike[str] | bytes | None) -> Input:
        number = len(self._inputs) + 1
        if isinstance(file, bytes):
            return inputs_in_memory([NamedBytes.of(Path(result.source or f"file {number}").name, file)]).files[0]
        if file is not None:
            if not Path(file).is_file():
                raise InputError(f"{os.fspath(file)} is not a file.")
            return find_inputs([Path(file)]).files[0]
        if result.time_s is None:
            return Input(Path(result.source or f"image {number}"), Contents("image"))
        return Input(Path(result.source or "recording"), Contents("video"))

    def summary(self) -> dict[str, Any]:
        """Returns what `summary.json` holds. Its `headline` is one sentence on the whole study."""
        return self._study.summary()

    def report(self) -> str:
        """Returns the HTML report. It has pictures of the frames that came from files."""
        return report_html(self._study.report())

    def dicom(self) -> dict[str, bytes]:
        """Returns each DICOM input's Structured Report, and for IVUS its Segmentations, as files by name.

        Raises `InputError` if an input has changed, or lacks what they must refer to.
        """
        objects = dict(self._study.dicom_objects())
        if self._study.lacks_an_output:
            raise InputError(self.summary()["notes"][0])
        return objects
