"""What the live page shows. It holds only the newest of everything, so a slow browser misses frames and delays none."""

import base64
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import msgspec

from ...engine import Frame, Result
from ...engine.io.pixels import resample, square_size
from ..reporting.html.card import card, geometry, jpeg, picture
from ..reporting.overlay import Backdrop, overlay_png, region_colour
from ..reporting.reporter import Reporter
from ..reporting.text import clock, printable
from .timeline import Timeline

_QUALITY = 85
FRESH_S = 1.0  # how old a result's frame may be, and how long a source may be silent
_OLDEST_S = 3.0  # the first, however slow the model


@dataclass(frozen=True)
class Captioned:
    frame: Frame
    result: Result
    due: float  # when its frame was, on the monotonic clock
    steady_grade: str | None

    @property
    def fresh_for_s(self) -> float:
        """Until the next result is overdue. A slow model is given longer, but never for a backlog."""
        return (
            self.due + max(FRESH_S, min(3 * self.result.timing_ms.get("total", 0) / 1000, _OLDEST_S)) - time.monotonic()
        )


class Seen(msgspec.Struct, frozen=True):
    """What a page has already: the number of each part's latest change."""

    frame: int = 0
    result: int = 0
    plot: int = 0
    source: int = 0


class Screen:
    """The source's thread and the model's write to it, and the server's read from it."""

    def __init__(self, reporter: Reporter, keep_newest: Callable[[], tuple[Frame, Result] | None] | None) -> None:
        """`keep_newest` is the recorder's, where there is one."""
        self.keep_newest = keep_newest
        self.on_change: Callable[[], object] = lambda: None
        self.latest = Seen()
        self._reporter, self._timeline, self._lock = reporter, Timeline(reporter.series_type), threading.Lock()
        self._frame: Frame | None = None
        self._arrived = 0.0
        self._captioned: Captioned | None = None
        self._plot: dict[str, Any] | None = None
        self._problem: str | None = None
        self._colours: dict[str, tuple[int, int, int]] = {}
        self._ended = False

    def watch(self, news: Frame | str) -> None:
        """Takes each of the source's frames, or why it is lost."""
        if isinstance(news, Frame):
            self._frame, self._arrived, self._problem = news, time.monotonic(), None
        else:
            self._problem = printable(news)
        self._changed("frame" if isinstance(news, Frame) else "source")

    def show(self, captioned: Captioned) -> None:
        self._captioned = captioned
        self._changed("result")
        if self._timeline.add(captioned.result):
            self._plot = self._timeline.plot()
            self._changed("plot")

    def end(self) -> None:
        self._ended = True
        self._changed("source")

    def _changed(self, part: str) -> None:
        with self._lock:
            self.latest = msgspec.structs.replace(self.latest, **{part: getattr(self.latest, part) + 1})
        self.on_change()

    def news(self, seen: Seen, width: int) -> bytes:
        """Returns a line of JSON with what has changed, and then any new frame as a JPEG of at most that width."""
        latest, frame = self.latest, self._frame
        state: dict[str, Any] = {"ended": self._ended, "problem": self._problem}
        data = b""
        if frame and latest.frame != seen.frame:
            data, state["frame"] = _video_jpeg(frame, width), geometry(frame)
            state["frame"]["fresh_for_ms"] = 1000 * (self._arrived + FRESH_S - time.monotonic())
        latest = msgspec.structs.replace(self.latest, frame=latest.frame)  # a result may have come meanwhile
        if latest.plot != seen.plot:
            state["plot"] = self._plot
        if (captioned := self._captioned) and latest.result != seen.result:
            state["result"] = self._result(captioned)
        return msgspec.json.encode(state | {"seen": latest, "sent_ms": 1000 * time.time()}) + b"\n" + data

    def _result(self, captioned: Captioned) -> dict[str, Any]:
        steady = captioned.steady_grade
        shown = card(captioned.result, self._reporter, None, "The latest result")
        for outline in (outline for outline in shown["outlines"] if "region" in outline):
            # By kind, and not by weight, so that a lesion keeps its colour from frame to frame.
            kind = captioned.result.regions[outline["region"]].kind
            outline["colour"] = self._colours.setdefault(kind, region_colour(len(self._colours)))
        return {
            "card": shown,
            "steady_grade": steady and self._reporter.grade_name(steady),
            "age_ms": 1000 * (time.monotonic() - captioned.due),
            "fresh_for_ms": 1000 * captioned.fresh_for_s,
            **geometry(captioned.frame),
        }

    def keep(self) -> dict[str, Any] | None:
        """Keeps the newest captioned frame. Returns its card and its overlay, or None if no result is fresh."""
        captioned = self._captioned
        if not captioned or captioned.fresh_for_s < 0 or self._ended:
            return None
        if not (kept := self.keep_newest() if self.keep_newest else (captioned.frame, captioned.result)):
            return None
        frame, result = kept
        answer: dict[str, Any] = {
            "card": card(result, self._reporter, picture(frame), f"{clock(result.time_s or 0)}, frame {result.frame}")
        }
        if not self.keep_newest:  # nothing is recording, so the browser saves it
            answer["overlay"] = base64.b64encode(overlay_png(Backdrop.of(frame), result, self._reporter)).decode()
        return answer


def _video_jpeg(frame: Frame, most_width: int) -> bytes:
    height, width = frame.pixels.shape[:2]
    width, height = square_size(width, height, frame.pixel_aspect)
    shrink = max(width / most_width, 1)
    size = max(round(width / shrink), 1), max(round(height / shrink), 1)
    return jpeg(resample(frame.pixels, size, cv2.INTER_LINEAR), _QUALITY)
