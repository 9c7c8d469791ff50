"""The `live` command: always the newest frame of a camera, or of a file played in real time."""

import json
import threading
import time
from argparse import Namespace
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import accumulate, count
from pathlib import Path

import cv2

from ...engine import InputError
from ...engine.frames import Frame, Unreadable, salvage_frames
from ...engine.io.records import ColourMatrix
from ..families.registry import REPORTERS
from ..reporting.smoothing import LiveSmoother
from ..reporting.terminal import as_text
from ..reporting.text import setup_of, sign_off, tell
from .caption import load_checked, read_options

Arrival = tuple[Frame | Unreadable, float]  # with the moment that it was due, on the monotonic clock


def live(args: Namespace) -> int:
    options = read_options(args)
    captioner = load_checked(args, options)
    reporter = REPORTERS[captioner.bundle.manifest.family]
    is_camera = args.source.isdecimal() or args.source.startswith("/dev/video")
    stop, smoother, latencies = threading.Event(), LiveSmoother(), Latencies()
    statuses: Counter[str] = Counter()
    arrivals = camera(args.source) if is_camera else play_file(Path(args.source), stop, options.colour_matrix)
    newest = NewestFrame(arrivals, stop, args.seconds)
    with closing(newest), suppress(KeyboardInterrupt):  # which is how a camera is stopped
        for frame, due in newest:
            (result,) = captioner.caption_many(
                iter([options.apply(frame)]), **options.decoding
            )  # a failure is a result
            latency = 1000 * (time.monotonic() - due)
            latencies.add(latency)
            statuses[result.status] += 1
            smoothed = None
            if result.grade:
                labels = list(result.grade.probabilities)
                smoothed = labels[smoother.update(frame.time_s or 0, labels.index(result.grade.label))]
            if args.json:
                figures = {"steady_grade": smoothed, "dropped": newest.dropped, "latency_ms": round(latency, 1)}
                print(json.dumps(result.to_dict() | figures), flush=True)
            else:
                grade = f"steady grade: {reporter.grade_name(smoothed)} | " if smoothed else ""
                print(f"{as_text(result, reporter)}\n  {grade}{newest.dropped} dropped | {latencies}", flush=True)
    if newest.error:
        statuses["error"] += newest.errors
        tell(f"lesioncap: {newest.error}")
    if done := statuses.total() - newest.errors:
        tell(f"{done} of {newest.arrived} frames captioned, {newest.arrived - done} dropped; {latencies}.")
    sign_off(setup_of(captioner), statuses)
    return 1 if statuses["error"] else 0


def camera(device: str) -> Iterator[Arrival]:
    """Yields a camera's frames, given its number or its /dev/video path. A URL is never opened."""
    number = device.removeprefix("/dev/video")
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    if not number.isdecimal() or len(number) > 2 or not (capture := cv2.VideoCapture(int(number))).isOpened():
        raise InputError(f"Camera {device} cannot be opened; check that it is connected and not in use.")
    try:
        started = None
        for index in count():
            grabbed, picture = capture.read()
            if not grabbed:
                raise InputError(f"Camera {device} stopped giving frames.")
            now = time.monotonic()
            started = started or now
            yield (
                Frame(cv2.cvtColor(picture, cv2.COLOR_BGR2RGB), f"camera {number}", index, round(now - started, 4)),
                now,
            )
    finally:
        capture.release()


def play_file(path: Path, stop: threading.Event, matrix: ColourMatrix | None) -> Iterator[Arrival]:
    """Yields a recording's frames, each at its own time. If decoding falls behind, that counts as latency."""
    started = None
    for frame in salvage_frames(path, colour_matrix=matrix):
        if isinstance(frame, Unreadable):
            yield frame, time.monotonic()
            continue
        if frame.time_s is None:
            raise InputError(f"{path} has no times to play it by; use `caption` for it.")
        started = started or time.monotonic()
        stop.wait(started + frame.time_s - time.monotonic())
        yield frame, started + frame.time_s


class NewestFrame:
    """Reads a source on its own thread into one slot, where each frame replaces any that was not taken."""

    def __init__(self, arrivals: Iterator[Arrival], stop: threading.Event, seconds: float | None = None) -> None:
        self.arrived = self.dropped = self.errors = 0
        self.error: str | None = None  # the latest
        self._slot: tuple[Frame, float] | None = None
        self._failure: Exception | None = None
        self._stop, self._changed, self._ended = stop, threading.Condition(), False
        self._thread = threading.Thread(target=self._read, args=(arrivals, seconds), daemon=True)
        self._thread.start()

    def _read(self, arrivals: Iterator[Arrival], seconds: float | None) -> None:
        try:
            for frame, due in arrivals:
                if isinstance(frame, Unreadable):
                    self.error, self.errors = frame.reason, self.errors + 1
                elif self._stop.is_set() or (seconds and (frame.time_s or 0) >= seconds):
                    break
                else:
                    with self._changed:
                        self.arrived += 1
                        self.dropped += self._slot is not None
                        self._slot = frame, due
                        self._changed.notify()
        except InputError as error:
            self.error, self.errors = str(error), self.errors + 1
        except Exception as error:  # raised again where the frames are used
            self._failure = error
        with self._changed:
            self._ended = True
            self._changed.notify()

    def __iter__(self) -> Iterator[tuple[Frame, float]]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._slot or self._ended)
                taken, self._slot = self._slot, None
            if taken is None:
                break
            yield taken
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._stop.set()
        self._thread.join(2)


class Latencies:
    """A histogram of latencies by the millisecond, so that its memory does not grow with a run's length."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, milliseconds: float) -> None:
        self._counts[round(milliseconds)] += 1

    def percentile(self, percent: int) -> int:
        """Returns the nearest-rank percentile, in milliseconds."""
        values = sorted(self._counts)
        cumulative = list(accumulate(self._counts[value] for value in values))
        return values[bisect_left(cumulative, percent * cumulative[-1] / 100)]

    def __str__(self) -> str:
        return "latency " + ", ".join(f"p{percent} {self.percentile(percent)} ms" for percent in (50, 95, 99))
