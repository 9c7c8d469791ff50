"""An upload to its results. This runs on the pool's threads, whose frames the engine batches."""

import io
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from ...engine import Captioner, Frame, InputError, Result, Token
from ...engine.frames import READABLE, open_frames, read_contents
from ...engine.io.images import open_image
from ...engine.io.records import Contents
from ...engine.io.signatures import kind_of
from ..batch.inputs import Input
from .admission import Limits
from .metrics import Metrics
from .uploads import Upload

_NAME = Path("upload")  # never opened
_STILL = Contents("image")


@dataclass(frozen=True)
class Service:
    captioner: Captioner
    limits: Limits
    metrics: Metrics

    def records(self, upload: Upload, source: Input, cancel: threading.Event) -> dict[str, Any] | list[dict[str, Any]]:
        """Returns the upload's record, or a list wherever the file has several frames, however few are sampled."""
        records = [source.record(result) for result in self._results(upload, source, cancel)]
        return records if source.contents.frames > 1 else records[0]

    def events(self, upload: Upload, source: Input, cancel: threading.Event) -> Iterator[dict[str, object]]:
        """Yields each frame's record as it is ready. For a single frame, its tokens come first."""
        for item in self._items(upload, source, cancel, tokens=True):
            yield {"token": item} if isinstance(item, Token) else {"record": source.record(item)}

    def _results(self, upload: Upload, source: Input, cancel: threading.Event) -> list[Result]:
        return [item for item in self._items(upload, source, cancel) if isinstance(item, Result)]

    def _items(
        self, upload: Upload, source: Input, cancel: threading.Event, tokens: bool = False
    ) -> Iterator[Token | Result]:
        options, captioner = upload.options, self.captioner
        options["cancel"] = cancel
        frames = map(
            self.allowed, open_frames(upload.file, every=upload.every, colour_matrix=upload.choices.colour_matrix)
        )
        items: Iterable[Token | Result]
        if source.contents.frames > 1:
            if upload.mask is not None:
                raise InputError("A mask goes with one frame, and this file holds several.")
            items = captioner.caption_many(frames, **options)
        else:
            # A still's size is known already, and the engine counts its decoding in `timing_ms`.
            frame = upload.file if source.contents is _STILL else _only(frames)
            items = captioner.stream(frame, **options) if tokens else [captioner.caption(frame, **options)]
        for item in items:
            if isinstance(item, Result):
                self.metrics.frames.labels(item.status).inc()
            yield item

    def inspect(self, upload: Upload) -> Input:
        """Reads the upload's headers, and refuses one that is over a limit before any pixel is decoded."""
        self.check_mask(upload.mask)
        if isinstance(upload.file, bytes):
            return Input(_NAME, self._contents(upload.file, "upload"))
        self._check(upload.file.shape[0] * upload.file.shape[1], 1)
        return Input(_NAME, _STILL)

    def check_mask(self, mask: bytes | None) -> None:
        if mask is not None and self._contents(mask, "mask") is not _STILL:
            raise InputError("The mask must be one image, such as a PNG.")

    def check_header(self, source: Input) -> None:
        """Refuses an image whose header is over a limit. Other files are held to them frame by frame."""
        if source.data and source.contents.kind == "image":
            self._contents(source.data, "upload")

    def _contents(self, data: bytes, name: str) -> Contents:
        if (kind := kind_of(io.BytesIO(data))) is None:
            raise HTTPException(415, f"The {name} is {f'not a {READABLE}' if data else 'empty'}.")
        if kind == "image":
            # Damage is left for the engine to put into words.
            pixels, pages = 0, None
            with suppress(Exception):
                image = open_image(io.BytesIO(data))
                pixels, pages = image.width * image.height, None if getattr(image, "is_animated", False) else 1
                if not pages:
                    image.seek(self.limits.frames)  # counting a TIFF's pages would walk them all
                    pages = self.limits.frames + 1
            self._check(pixels, pages or 0)
            if pages == 1:
                return _STILL
        contents = read_contents(data)
        self._check(0, contents.frames)
        return contents

    def allowed(self, frame: Frame, number: int | None = None) -> Frame:
        """Returns a decoded frame if it is within the limits, which a header may have understated.

        `number` is how many frames it makes. By default, those that sampling left out count too.
        """
        self._check(frame.pixels.shape[0] * frame.pixels.shape[1], number or frame.index + 1)
        return frame

    def _check(self, pixels: int, frames: int) -> None:
        if pixels > self.limits.pixels:
            raise HTTPException(413, f"A frame has up to {self.limits.pixels:,} pixels here, and this has {pixels:,}.")
        if frames > self.limits.frames:
            raise HTTPException(413, f"An upload has up to {self.limits.frames:,} frames; split this one.")


def _only(frames: Iterator[Frame]) -> Frame:
    frame = next(frames, None)
    if frame is None or next(frames, None):
        raise InputError("The file states one frame, and holds another number.")
    return frame
