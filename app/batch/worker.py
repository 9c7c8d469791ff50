"""The worker: ranges of frames to results and overlays. It writes no file, so it may run on any machine."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...engine import Captioner, Result
from ...engine.families.colitis.text.prompt import check_findings
from ...engine.frames import Frame, Unreadable, salvage_frames
from ...engine.io.prefetch import prefetch
from ...engine.io.records import ColourMatrix
from ...engine.sampling import EVERY_FRAME, Every
from ..families.registry import REPORTERS
from ..reporting.overlay import Backdrop, overlay_png
from .inputs import Input

_PREFETCHED = 4  # frames; the engine holds a batch of its own


@dataclass(frozen=True)
class Options:
    """All that decides a run's outputs, besides its inputs and its model."""

    decoding: Mapping[str, Any] = field(default_factory=dict)  # keywords of `Captioner.caption`
    every: Every = EVERY_FRAME
    mm_per_pixel: float | None = None
    findings: Mapping[str, str] | None = None
    mask: Path | None = None
    overlays: int | None = 0  # the most for one recording; None draws every frame
    listed: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # findings by file, which `findings` overrule
    colour_matrix: ColourMatrix | None = None

    def apply(self, frame: Frame) -> Frame:
        """Returns the frame with this run's scale, findings and mask."""
        frame = frame.with_scale(self.mm_per_pixel) if self.mm_per_pixel else frame
        listed = self.listed.get(str(Path(frame.source).resolve()), {}) if self.listed and frame.source else {}
        findings = {**listed, **check_findings(self.findings or {})}
        return replace(frame, findings=findings or None, mask=self.mask)

    def part(self, source: Input, index: int) -> int:
        """Returns the part of an input that a frame lies in. Each part's first frame gets an overlay."""
        return index * self.overlays // source.contents.frames if self.overlays and source.is_recording else index


@dataclass(frozen=True)
class Unit:
    """A range of one input's frames."""

    number: int  # the input's index in the run
    input: Input
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Outcome:
    """One frame's result and overlay, with its input's index in the run."""

    number: int
    result: Result
    overlay: bytes | None = None  # a PNG


def caption_units(captioner: Captioner, units: Iterable[Unit], options: Options) -> Iterator[Outcome]:
    """Yields an outcome for each frame of the units, in order. Files are prefetched on another thread."""
    reporter = REPORTERS[captioner.bundle.manifest.family]
    waiting: deque[tuple[int, Backdrop | None]] = deque()

    def frames(read: Iterator[tuple[int, Backdrop | None, Frame | Unreadable]]) -> Iterator[Frame | Unreadable]:
        for number, backdrop, frame in read:
            waiting.append((number, backdrop))
            yield frame

    with closing(prefetch(_read(units, options), _PREFETCHED)) as read:
        for result in captioner.caption_many(frames(read), **options.decoding):
            number, backdrop = waiting.popleft()
            if backdrop and result.status != "error":
                yield Outcome(number, result, overlay_png(backdrop, result, reporter))
            else:
                yield Outcome(number, result)


def _read(units: Iterable[Unit], options: Options) -> Iterator[tuple[int, Backdrop | None, Frame | Unreadable]]:
    for unit in units:
        path, last = unit.input.path, -1
        if unit.input.problem:
            yield unit.number, None, Unreadable(str(path), 0, unit.input.problem)
            continue
        for frame in salvage_frames(
            path, every=options.every, start=unit.start, stop=unit.stop, colour_matrix=options.colour_matrix
        ):
            if isinstance(frame, Unreadable):
                yield unit.number, None, frame
                continue
            part = options.part(unit.input, frame.index)
            drawn = options.overlays != 0 and part > last
            yield unit.number, Backdrop.of(frame) if drawn else None, options.apply(frame)
            last = part
