"""The Python side of the C library. api.cpp calls these functions, and lesioncap.h documents their values."""

import itertools
import os
import threading
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from typing import Any, get_args

import msgspec

from ...app.reporting.reporter import Reporter
from ...app.reporting.text import as_sentences
from ...app.values import parse_findings
from ...engine import Cancelled, Captioner, DeviceError, InputError, ModelError, PixelBuffer, Result, TimedOut
from ...engine.frames import Source
from ...engine.io.buffers import ColourRange, PixelFormat
from ...engine.io.records import ColourMatrix
from ...engine.options import Options
from ..overlays import paint_outlines, reporter_of

_MAX_FILE_BYTES = 2**30  # of one frame's file, which is above that of any frame within the pixel limit
_INTERNAL_ERROR = 9


class InvalidArgument(Exception):
    pass


class Closed(Exception):
    def __init__(self) -> None:
        super().__init__("The model is closed.")


class WrongEnvironment(Exception):
    pass


# A subclass comes before its base.
_CODES = {
    InvalidArgument: 1,
    InputError: 2,
    ModelError: 3,
    DeviceError: 4,
    TimedOut: 6,
    Cancelled: 5,
    Closed: 7,
    WrongEnvironment: 8,
}

_handles = itertools.count(1)
_models: dict[int, Captioner] = {}
_cancels: dict[int, threading.Event] = {}


def describe(error: BaseException | None) -> tuple[int, bytes]:
    """Returns an exception's code and sentence. An unexpected one's message is left out, as it may quote a frame."""
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), _INTERNAL_ERROR)
    sentence = f"lesioncap failed with {type(error).__name__}." if code == _INTERNAL_ERROR else str(error)
    return code, sentence.replace("\0", "").encode(errors="backslashreplace")


def open_model(name: bytes | None, device: bytes | None, threads: int, release: str) -> int:
    if release != (installed := version("lesioncap")):
        raise WrongEnvironment(f"The library is of {release} and its environment of {installed}; run `lesioncap sdk`.")
    if threads < 0:
        raise InputError(f"threads must be 0 or more, not {threads}.")
    captioner = Captioner.load(
        None if name is None else os.fsdecode(name), os.fsdecode(device or b"auto"), threads or None
    )
    captioner.warm_up()
    _models[handle := next(_handles)] = captioner
    return handle


def close_model(handle: int) -> None:
    if (captioner := _models.pop(handle, None)) is None:
        raise Closed
    captioner.close()


def create_cancel() -> int:
    _cancels[handle := next(_handles)] = threading.Event()
    return handle


def request_cancel(handle: int) -> None:
    _cancel(handle).set()


def free_cancel(handle: int) -> None:
    _cancel(handle)
    _cancels.pop(handle, None)


def _cancel(handle: int) -> threading.Event:
    if (event := _cancels.get(handle)) is None:
        raise InvalidArgument("`cancel` has been freed.")
    return event


def keywords(
    beams: int,
    min_tokens: int,
    max_tokens: int,
    timeout_s: float,
    mm_per_pixel: float,
    findings: bytes | None,
    mask_path: bytes | None,
    cancel: int,
) -> Options:
    return Options(
        beams=beams or None,
        min_tokens=min_tokens,
        max_tokens=max_tokens or None,
        timeout=timeout_s or None,
        mm_per_pixel=mm_per_pixel or None,
        findings=parse_findings(findings.decode(errors="replace")) if findings else None,
        mask=os.fsdecode(mask_path) if mask_path else None,
        cancel=_cancel(cancel) if cancel else None,
    )


def file_bytes(data: memoryview) -> bytes:
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"One frame's file has up to {_MAX_FILE_BYTES:,} bytes, and `size` is {len(data):,}.")
    return bytes(data)


def pixel_buffer(
    data: memoryview,
    width: int,
    height: int,
    stride: int,
    pixel_format: int,
    matrix: int,
    colour_range: int,
    chroma: memoryview | None,
    chroma_stride: int,
) -> PixelBuffer:
    named = _named(PixelFormat, pixel_format), stride or None, _named(ColourMatrix, matrix)
    return PixelBuffer(data, width, height, *named, _named(ColourRange, colour_range), chroma, chroma_stride or None)


def _named(literal: Any, number: int) -> Any:
    """The header numbers each of these from 1, in the order of its `Literal`. 0 is none."""
    names = (None, *get_args(literal))
    if not 0 <= number < len(names):
        raise InputError(f"{number} is not the value of any of {', '.join(get_args(literal))}.")
    return names[number]


def caption(handle: int, source: Source, options: Options, on_token: Callable[[bytes], bool] | None) -> tuple[Any, ...]:
    """Returns the fields of api.cpp's `lesioncap_result`."""
    if (captioner := _models.get(handle)) is None:
        raise Closed
    try:
        result = _streamed(captioner, source, options, on_token) if on_token else captioner.caption(source, **options)
    except Cancelled:
        if handle not in _models:
            raise Closed from None
        raise
    reporter, record = reporter_of(captioner), result.to_dict()
    if result.source:  # a path need not be UTF-8
        record["source"] = os.fsencode(result.source).decode(errors="backslashreplace")
    return (
        (reporter, result),
        msgspec.json.encode(record),
        result.status,
        result.reason,
        result.caption,
        result.grade and result.grade.label,
        as_sentences(reporter.phrases(result)) or None,
        tuple((region.kind, region.position, *region.box, region.weight) for region in result.regions),
    )


def _streamed(captioner: Captioner, source: Source, options: Options, on_token: Callable[[bytes], bool]) -> Result:
    with closing(captioner.stream(source, **options)) as items:
        while not isinstance(item := next(items), Result):
            if on_token(item.text.encode()):
                raise Cancelled("The token callback cancelled the caption.")
        return item


def draw_overlay(drawable: tuple[Reporter, Result], buffer: PixelBuffer) -> None:
    paint_outlines(drawable[0], buffer, drawable[1])
