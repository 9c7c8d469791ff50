"""Cameras, streams and files, as frames that arrive in real time."""

import stat
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from os import fstat
from pathlib import Path
from urllib.parse import urlsplit

import cv2

from ...engine import InputError
from ...engine.frames import Frame, Unreadable, salvage_frames
from ...engine.io.records import ColourMatrix

Arrival = tuple[Frame | Unreadable, float]  # with the moment that it was due, on the monotonic clock
_DRIFT = 1e-3  # the most by which a sender's clock is taken to run slow


@dataclass(frozen=True)
class LiveSource:
    typed: str  # as the user gave it. It may hold a password
    matrix: ColourMatrix | None = None

    @property
    def is_camera(self) -> bool:
        return self.typed.isdecimal() or self.typed.startswith("/dev/video")

    @property
    def is_rtsp(self) -> bool:
        return self.typed.lower().startswith(("rtsp://", "rtsps://"))

    @property
    def path(self) -> Path | None:
        """The file that it plays, if it is one."""
        if self.typed == "-":
            return Path("/dev/stdin") if stat.S_ISREG(fstat(0).st_mode) else None
        return None if self.is_camera or self.is_rtsp else Path(self.typed)

    @property
    def name(self) -> str:
        """What records and messages call it. An address loses all but its host, since any other part may be secret."""
        if self.is_rtsp:
            return "rtsp://" + urlsplit("//" + self.typed.partition("://")[2].rpartition("@")[2]).netloc
        if self.is_camera:
            return f"camera {self.typed.removeprefix('/dev/video')}"
        return "standard input" if self.typed == "-" else self.typed

    def arrivals(self, stop: threading.Event) -> Iterator[Arrival]:
        """Opens the source and yields its frames. Losing it raises `InputError`."""
        if path := self.path:
            return _play_file(path, stop, self.matrix)
        return self._camera() if self.is_camera else self._stream()

    def _camera(self) -> Iterator[Arrival]:
        device, number = self.typed, self.typed.removeprefix("/dev/video")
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
                yield Frame(cv2.cvtColor(picture, cv2.COLOR_BGR2RGB), self.name, index, round(now - started, 4)), now
        finally:
            capture.release()

    def _stream(self) -> Iterator[Arrival]:
        """A frame is due by the stream's own clock, set by its promptest frame. So a backlog counts as latency."""
        from ...engine.io.video.stream import STANDARD_INPUT, stream_frames

        scheme, _, rest = self.typed.partition(":")
        address = f"{scheme.lower()}:{rest}" if self.is_rtsp else STANDARD_INPUT
        name, started, last = self.name, float("inf"), 0.0
        try:
            for decoded in stream_frames(address, self.matrix):
                index, time_s = decoded.index, decoded.time_s or 0
                started, last = min(started + _DRIFT * (time_s - last), time.monotonic() - time_s), time_s
                if decoded.pixels is None:
                    yield Unreadable(name, index, f"Frame {index} of {name} is damaged.", time_s), started + time_s
                else:
                    yield (
                        Frame(decoded.pixels, name, index, time_s, pixel_aspect=decoded.pixel_aspect),
                        started + time_s,
                    )
        except InputError as error:
            raise InputError(f"{name if self.is_rtsp else name.capitalize()} cannot be read: {error}.") from None
        if self.is_rtsp:
            raise InputError(f"{name} stopped giving frames.")


def _play_file(path: Path, stop: threading.Event, matrix: ColourMatrix | None) -> Iterator[Arrival]:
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
