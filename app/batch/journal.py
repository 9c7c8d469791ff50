"""The one writer of a run's records. `results.jsonl` is the truth: a run continues from its last whole line."""

import errno
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from ...engine import LesioncapError, Result
from ...engine.files import atomic
from ..reporting.csv import Table
from ..reporting.text import tell
from .inputs import OVERLAY

_STATE = ".lesioncap"
_NAMES = ("results.jsonl", "results.csv", "summary.json", "report.html", "dicom")

Record = dict[str, Any]


class _State(msgspec.Struct):
    """What `.lesioncap/` keeps of a run."""

    key: str
    files: list[str]  # all that it wrote; empty until it has finished
    sizes: dict[str, int] = msgspec.field(default_factory=dict)  # of those that hold its results


class _Place(msgspec.Struct):
    """Where a record stands in its run."""

    input: int
    frame: int


def numbered(name: str, number: int, ending: str | None = None) -> str:
    """Returns the name with its number before its ending: `report.html`, `report-2.html` and so on."""
    ending = Path(name).suffix if ending is None else ending
    return f"{name.removesuffix(ending)}{f'-{number}' if number > 1 else ''}{ending}"


def is_output(path: Path, folder: Path) -> bool:
    """Returns whether a path is, or lies in, something that a run writes to `folder`."""
    path, folder = path.absolute(), folder.absolute()
    if not path.is_relative_to(folder) or path == folder:
        return False
    name = path.relative_to(folder).parts[0]
    return name.endswith(OVERLAY) or re.sub(r"-\d+(?=\.|$)", "", name) in (*_NAMES, _STATE)


def short_stem(path: Path) -> str:
    """Returns a file's stem, cut to leave room for an ending. The numbers that end a DICOM name are no extension."""
    stem = path.name if path.suffix[1:].isdecimal() else path.stem
    return re.sub("[?:]", "_", stem.lstrip(".").encode(errors="replace")[:150].decode(errors="ignore"))


class FreeNames:
    """Gives out paths in a folder that do not exist yet, since two inputs may share a name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._taken: dict[str, int] = {}  # only for names that collide, which then need not be counted up again

    def __call__(self, stem: str, ending: str) -> Path:
        name = stem + ending
        numbers = count(self._taken.get(name, 0) + 1)
        number = next(n for n in numbers if not _exists(self._folder / numbered(name, n, ending)))
        if number > 1:
            self._taken[name] = number
        return self._folder / numbered(name, number, ending)


def _exists(path: Path) -> bool:
    return path.exists() or path.is_symlink()


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns an `OSError` into a sentence that names the folder and says how to continue."""
    try:
        yield
    except BrokenPipeError:  # of standard output
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if full else (error.strerror or "it failed").lower()
        remedy = "Free some space" if full else "Put that right"
        raise LesioncapError(
            f"Cannot write to {folder}: {cause}. {remedy} and run the same command, which continues from here."
        ) from None


class Journal:
    """A run in a folder. `key` stands for its inputs and settings: another key makes a new run beside it."""

    def __init__(self, folder: Path, key: str, table: Table, result_type: type[Result], stack: ExitStack) -> None:
        self.folder, self._state, self._free = folder, folder / _STATE, FreeNames(folder)
        self._state.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self._state / "lock", timeout=0))
        except Timeout:
            raise LesioncapError(
                f"Another run is writing to {folder}; wait for it, or choose another folder."
            ) from None
        self._key, self._table, self._result_type = key, table, result_type
        self._number, self.finished = self._earlier_run() or self._new_run()
        self._pending = self._state / f"overlay-{self._number}"
        self._lines = stack.enter_context(self.path("results.jsonl").open("rb" if self.finished else "r+b"))
        if not self.finished:  # the table is made again from the records, so the two cannot differ
            self._csv = stack.enter_context(
                self.path("results.csv").open("w", encoding="utf-8-sig", errors="backslashreplace", newline="")
            )
            self._rows = table.writer(self._csv)

    def path(self, name: str, number: int | None = None) -> Path:
        return self.folder / numbered(name, number or self._number)

    def _earlier_run(self) -> tuple[int, bool] | None:
        """Returns the number of a run with this key that is still whole, and whether it finished."""
        numbers = (int(path.stem) for path in self._state.glob("*.json") if path.stem.isdecimal())
        for number in sorted(numbers, reverse=True):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                state = msgspec.json.decode((self._state / f"{number}.json").read_bytes(), type=_State)
                if state.key == self._key:
                    if self._is_whole(number, state):
                        return number, bool(state.files)
                    tell(f"The run of {self.path('results.jsonl', number)} is no longer whole, so it is done again.")
        return None

    def _is_whole(self, number: int, state: _State) -> bool:
        try:
            count, last = 0, (-1, -1)
            with self.path("results.jsonl", number).open("rb") as lines:
                for place in (msgspec.convert(json.loads(line), _Place) for line in lines if line.endswith(b"\n")):
                    if not last < (place.input, place.frame) < (last[0] + 2, 0):  # each input has a record
                        return False
                    count, last = count + 1, (place.input, place.frame)
            if not state.files:
                return True
            sizes = {name: (self.folder / name).stat().st_size for name in (*state.files, *state.sizes)}
            summary = json.loads(self.path("summary.json", number).read_bytes())
            summarised = sum(sum(series["frames"].values()) for series in summary["series"])
            return count == summarised and state.sizes.items() <= sizes.items()
        except (FileNotFoundError, ValueError, msgspec.ValidationError, LookupError, TypeError):
            return False

    def _new_run(self) -> tuple[int, bool]:
        self._number = next(n for n in count(1) if not any(_exists(self.path(name, n)) for name in _NAMES))
        self._save([])
        self.path("results.jsonl").touch(exist_ok=False)
        return self._number, False

    def _save(self, files: list[str]) -> None:
        results = [*map(self.path, _NAMES), *self.path("dicom").glob("*")] if files else []
        sizes = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in results if path.is_file()}
        state = _State(self._key, files, sizes)
        with atomic(self._state / f"{self._number}.json") as path:
            path.write_text(json.dumps(msgspec.to_builtins(state)))

    def _records(self) -> Iterator[tuple[int, Record]]:
        """Yields each whole line's offset and record, and leaves the file at the end of the last."""
        offset = self._lines.seek(0)
        while (line := self._lines.readline()).endswith(b"\n"):
            yield offset, json.loads(line)
            offset += len(line)
        self._lines.seek(offset)

    def replay(self) -> Iterator[tuple[int, Record]]:
        """Yields the offset and record of each frame recorded before. Read it to its end before calling `add`."""
        record: Record = {}
        for offset, record in self._records():
            if not self.finished:
                self._rows.writerow(self._table.row(record))
            yield offset, record
        if not self.finished:
            self._lines.truncate()  # a line that the interruption tore
            if "overlay" in record and self._pending.exists() and not _exists(self._overlay(record)):
                self._pending.rename(self._overlay(record))

    def _overlay(self, record: Record) -> Path:
        return self.folder / Path(record["overlay"]).name

    def add(self, record: Record, overlay: bytes | None) -> int:
        """Appends a record and returns its offset. Its overlay is named last, so an interruption leaves no orphan."""
        if overlay:
            stem = short_stem(Path(record["source"])) + (f"-frame{record['frame']}" if record["frame"] else "")
            record["overlay"] = str(self._free(stem, OVERLAY))
            self._pending.write_bytes(overlay)
        offset = self._lines.tell()
        self._lines.write(f"{json.dumps(record)}\n".encode())
        self._lines.flush()
        if overlay:
            self._pending.rename(self._overlay(record))
        self._rows.writerow(self._table.row(record))
        self._csv.flush()
        return offset

    def result(self, offset: int) -> Result:
        """Returns the result at an offset. Call it only after the last `add`."""
        self._lines.seek(offset)
        return self.as_result(json.loads(self._lines.readline()))

    def as_result(self, record: Record) -> Result:
        try:
            return msgspec.convert(record, self._result_type)
        except msgspec.ValidationError:
            raise LesioncapError(f"{self._lines.name} has been altered; move it away to start again.") from None

    def finish(self, overlays: list[str]) -> None:
        """Marks the run as finished, and lists its files."""
        self._csv.flush()
        self._save([*(self.path(name).name for name in _NAMES if self.path(name).exists()), *overlays])
