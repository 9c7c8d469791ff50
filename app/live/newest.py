"""The newest frame of a live source."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...engine import InputError
from ...engine.frames import Frame, Unreadable
from .sources import Arrival, LiveSource

SAMPLING = "the newest frame whenever the model was free"
_RETRY_S = 1.0
_POLL_S = 0.1  # between two looks at `stop`
_MAX_PROBLEMS = 1000  # that wait to be taken


class NewestFrame:
    """Reads a source on its own thread into one slot, where each frame replaces any that was not taken.

    `watcher` is given every frame, and the reason whenever the source is lost. With one, a camera or an RTSP source
    that was lost is opened again until `stop` is set.
    """

    def __init__(
        self,
        source: LiveSource,
        stop: threading.Event,
        seconds: float | None = None,
        watcher: Callable[[Frame | str], None] | None = None,
    ) -> None:
        self.arrived = self.dropped = 0
        self._source, self._stop, self._seconds, self._watcher = source, stop, seconds, watcher
        self._slot: tuple[Frame, float] | None = None
        self._problems: deque[Arrival] = deque(maxlen=_MAX_PROBLEMS)
        self._failure: Exception | None = None
        self._changed, self._ended = threading.Condition(), False
        self._origin: float | None = None  # when the first frame was due
        self._next_index = 0
        self._arrived_at = self._interval_s = 0.0  # of the newest frame, and since the one before it
        self._thread = threading.Thread(target=self._read, name="lesioncap-source", daemon=True)
        self._thread.start()

    def _read(self) -> None:
        try:
            while self._read_until_lost() and not self._stop.wait(_RETRY_S) and not self._is_over(self._elapsed()):
                pass
        except Exception as error:  # raised again where the frames are used
            self._failure = error
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _read_until_lost(self) -> bool:
        """Returns whether to open the source again. Indices and times then run on from the earlier ones."""
        first_index, first_time = self._next_index, None
        try:
            for frame, due in self._source.arrivals(self._stop):
                if first_time is None:
                    first_time = 0 if self._origin is None else self._elapsed()
                    self._origin = self._origin or due
                time_s = None if frame.time_s is None else round(first_time + frame.time_s, 6)
                if self._stop.is_set() or self._is_over(time_s or 0):
                    break
                self._put(replace(frame, index=first_index + frame.index, time_s=time_s), due)
        except InputError as error:
            if first_time is not None or not self.arrived:  # a failed attempt to open it again is no news
                self._put(Unreadable(self._source.name, self._next_index, str(error)), time.monotonic())
            return bool(self._watcher and self.arrived and (self._source.is_camera or self._source.is_rtsp))
        return False

    def _elapsed(self) -> float:
        return time.monotonic() - (self._origin or 0)

    def _is_over(self, time_s: float) -> bool:
        return bool(self._seconds and time_s >= self._seconds)

    def _put(self, frame: Frame | Unreadable, due: float) -> None:
        self._next_index = frame.index + 1
        with self._changed:
            if isinstance(frame, Frame):
                self.arrived += 1
                self._interval_s, self._arrived_at = time.monotonic() - self._arrived_at, time.monotonic()
                self.dropped += self._slot is not None
                self._slot = replace(frame, sampling=SAMPLING), due
            else:
                self._problems.append((frame, due))
            self._changed.notify()
        if self._watcher and (isinstance(frame, Frame) or frame.time_s is None):
            self._watcher(frame if isinstance(frame, Frame) else frame.reason)

    def __iter__(self) -> Iterator[Arrival]:
        """Yields the newest frame whenever it is asked, and each failure, in the source's order."""
        while not self._stop.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._slot or self._problems or self._ended, _POLL_S)
                if self._watcher and self._slot and not self._ended:
                    self._await_imminent_frame()
                taken: Arrival | None = self._slot
                if self._problems and not (taken and taken[0].index < self._problems[0][0].index):
                    taken = self._problems.popleft()
                else:
                    self._slot = None
                if self._ended and taken is None:
                    break
            if taken:
                yield taken
        if self._failure:
            raise self._failure

    def _await_imminent_frame(self) -> None:
        """On a screen, outlines fit the video better for a frame that is about to come than for one about to go."""
        if self._interval_s < _POLL_S and time.monotonic() - self._arrived_at > self._interval_s / 2:
            self._changed.wait(self._interval_s)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(1)
