"""The files that a command's arguments stand for."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from ...engine import InputError, Result
from ...engine.frames import READABLE, NamedBytes, read_contents
from ...engine.io.folders import IMAGE_SUFFIXES, REPEATED, walk
from ...engine.io.records import Contents
from ...engine.io.signatures import kind_of
from ...engine.sampling import Every

OVERLAY = ".overlay.png"  # how an overlay's name ends
# A file with one of these endings is reported if it cannot be read. Any other is taken only for what it holds.
_EXPECTED = {
    *IMAGE_SUFFIXES,
    *(".dcm", ".dicom", ".ima", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".m2ts", ".mts", ".flv", ".mxf"),
}
_STILL, _UNKNOWN = Contents("image"), Contents(None)


@dataclass(frozen=True, slots=True)
class Input:
    """One input file, and what its header says."""

    path: Path
    contents: Contents
    stamp: tuple[int, ...] = ()  # of the file as it was found; empty for a pipe or an upload
    problem: str | None = None  # why it will not be opened
    data: NamedBytes | None = field(default=None, repr=False)  # of a file in memory, whose path is never opened

    @property
    def source(self) -> Path | NamedBytes:
        """What its frames are read from."""
        return self.path if self.data is None else self.data

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.data is None else io.BytesIO(self.data)

    def changed(self) -> bool:
        """Returns whether the file has been altered, replaced or removed since it was found."""
        return bool(self.stamp) and stamp_of(self.path) != self.stamp

    @property
    def is_recording(self) -> bool:
        return self.contents.kind == "video" or (self.contents.kind == "dicom" and self.contents.frames > 1)

    def position_mm(self, time_s: float | None) -> float | None:
        """Returns the distance along the vessel at that time, or None without a motorised pullback."""
        pullback = self.contents.pullback
        return None if pullback is None or time_s is None else round(pullback.position_mm(time_s), 4)

    def sampled_frames(self, every: Every) -> int:
        """Returns about how many frames that sampling takes."""
        frames = self.contents.frames
        spans = int((self.contents.duration_s or 0) / every.seconds) + 1 if every.seconds else frames
        return min(spans, -(-frames // every.frames))

    def record(self, result: Result, number: int = 0) -> dict[str, Any]:
        """Returns the `--json` record of one of its frames. `number` is its index in the run."""
        position = self.position_mm(result.time_s)
        return result.to_dict() | {"input": number} | ({} if position is None else {"position_mm": position})


@dataclass
class Inputs:
    """Every file that was named, or lies under a folder that was, is in one of the two lists."""

    files: list[Input] = field(default_factory=list)
    passed_over: list[tuple[Path, str]] = field(default_factory=list)  # each with the reason


def stamp_of(path: Path) -> tuple[int, ...]:
    """Returns a regular file's size, times and mode. Unlike the time of writing, that of change cannot be set."""
    if not os.path.isfile(path):  # noqa: PTH113 - it raises for nothing
        return ()
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode


def find_inputs(paths: list[Path]) -> Inputs:
    """Returns the files that the paths name or hold, each once. A DICOMDIR stands for its folder.

    A file that is named outright is kept even if unreadable, and becomes an error record.
    """
    paths = [path.parent if path.name.upper() == "DICOMDIR" and path.is_file() else path for path in paths]
    inputs, named = Inputs(), {os.path.realpath(path) for path in paths if not path.is_dir()}
    seen = set(named)
    for path in paths:
        if path.is_dir():
            _search(path, seen, inputs)
        elif (real := os.path.realpath(path)) in named:
            named.remove(real)
            _take(Input(path, _UNKNOWN, stamp_of(path)), inputs)
        else:
            inputs.passed_over.append((path, REPEATED))
    return inputs


def inputs_in_memory(files: Iterable[NamedBytes]) -> Inputs:
    """As `find_inputs`, for files in memory. One whose name has a folder counts as found in that folder."""
    inputs = Inputs()
    for data in files:
        unread = Input(Path(data.name), _UNKNOWN, data=data)
        (_take_from_folder if len(unread.path.parts) > 1 else _take)(unread, inputs)
    return inputs


def _take(unread: Input, inputs: Inputs) -> None:
    inputs.files.append(_inspect(unread) or unread)


def _take_from_folder(unread: Input, inputs: Inputs) -> None:
    if unread.path.name.endswith(OVERLAY):
        inputs.passed_over.append((unread.path, "an overlay from an earlier run"))
    elif (found := _inspect(unread)) and found.contents.frames:
        inputs.files.append(found)
    else:
        why = "DICOM, but no image" if found else "not an image, DICOM file or video"
        inputs.passed_over.append((unread.path, why))


def _search(folder: Path, seen: set[str], inputs: Inputs) -> None:
    before, entries = len(inputs.files), walk(folder, seen)
    for entry in entries:
        path = entry.path
        if entry.problem:
            inputs.files.append(Input(path, _UNKNOWN, problem=entry.problem))
        elif entry.passed_over:
            inputs.passed_over.append((path, entry.passed_over))
        else:
            _take_from_folder(Input(path, _UNKNOWN, stamp_of(path)), inputs)
    if len(inputs.files) == before and not any(entry.passed_over == REPEATED for entry in entries):
        raise InputError(f"{folder} holds no {READABLE}.")


def _inspect(unread: Input) -> Input | None:
    """Returns a file with its header's contents, or None if neither its name nor its first bytes promise frames."""
    if not unread.stamp and unread.data is None:  # a pipe can be read only once
        return replace(unread, contents=_STILL)
    try:
        with unread.open() as file:
            kind = kind_of(file)
        if kind is None and unread.path.suffix.lower() not in _EXPECTED:
            return None
        return replace(unread, contents=_STILL if kind == "image" else read_contents(unread.source))
    except (OSError, InputError):  # reading its frames gives the sentence, in its place among the results
        return unread
