"""Which frames of a recording are read."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from .errors import InputError

MAX_FRAMES = 1_000_000  # in one file: nine hours at 30 a second


@dataclass(frozen=True)
class Every:
    """One frame in so many, or the first frame of each span of so many seconds."""

    frames: int = 1
    seconds: float | None = None

    def __post_init__(self) -> None:
        if self.frames < 1 or (self.seconds is not None and not (self.frames == 1 and 1e-6 <= self.seconds < math.inf)):
            raise InputError("Sample by a whole number of frames or by a number of seconds, above 0.")

    @property
    def in_words(self) -> str | None:
        """The sampling as a record states it, or None where every frame is read."""
        if self.seconds is not None:
            return f"one frame every {self.seconds:g} s"
        return f"one frame in {self.frames}" if self.frames > 1 else None


EVERY_FRAME = Every()


def check_count(frames: int) -> None:
    """Raises `InputError` for a file with too many frames."""
    if frames > MAX_FRAMES:
        raise InputError(f"a file has up to {MAX_FRAMES:,} frames, and this one has more; split it")


@dataclass
class Cursor:
    """A reader's position in one source, and the frames that it should decode.

    The choice of a frame never depends on `start`, so adjacent ranges join up exactly.
    """

    every: Every = EVERY_FRAME
    start: int = 0
    stop: int | None = None
    only: Mapping[int, float | None] | None = None  # these frames alone: their times, by index
    index: int = 0  # of the frame being read, and so of a failure

    def fit_to(self, frames: int) -> None:
        """Takes the number of frames that a source states. A still is not sampled, so its record must not say so."""
        if frames == 1:
            self.every = EVERY_FRAME

    def covers(self, index: int) -> bool:
        return self.start <= index and (self.stop is None or index < self.stop)

    def pick[T](self, timed: Iterable[tuple[float | None, T]]) -> Iterator[tuple[int, float | None, T]]:
        """Takes every frame's time and item, in order, and yields the index, time and item of the selected ones."""
        last = -1
        for time_s, item in timed:
            check_count(self.index + 1)
            span = self._span(time_s)
            if span > last and self.covers(self.index) and (self.only is None or self.index in self.only):
                yield self.index, time_s, item
            last, self.index = max(span, last), self.index + 1
            if self.index == self.stop:
                return

    def _span(self, time_s: float | None) -> int:
        """Returns the number of the sampling interval that the current frame falls in."""
        if self.every.seconds is None:
            return self.index // self.every.frames
        if time_s is None and self.index:
            raise InputError("its frames have no times, so sample it by frames and not by seconds")
        return int(((time_s or 0) + 5e-4) // self.every.seconds)  # containers round times to a millisecond
