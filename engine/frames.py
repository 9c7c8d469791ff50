"""Any accepted input to upright 8-bit RGB arrays."""

import io
import os
import select
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, Protocol, get_args

import numpy as np
from PIL import Image, UnidentifiedImageError

from .backends.cuda import require_cuda
from .errors import InputError
from .io.buffers import PixelBuffer
from .io.bugs import is_damage, is_own_bug
from .io.images import array_to_rgb, check_shape, image_contents, image_frames, pil_frame
from .io.records import ColourMatrix, Contents, Decoded, Scale
from .io.signatures import kind_of
from .sampling import EVERY_FRAME, Cursor, Every


class CudaArray(Protocol):
    """A PyCUDA, CuPy or PyTorch array on a GPU."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False)
class Frame:
    """An RGB frame, with its source, time and scale, and any findings or mask that the caller supplies."""

    pixels: np.ndarray  # RGB
    source: str | None = None
    index: int = 0  # within its source
    time_s: float | None = None
    scales: tuple[Scale, ...] = ()
    findings: Mapping[str, object] | None = None  # for a dual-branch model
    mask: "Source | None" = None  # for PlaqueCap, in place of the segmenter's
    pixel_aspect: float = 1.0  # a pixel's width over its height
    sampling: str | None = None  # how it was chosen from its source's frames, in words; None where all are read

    @property
    def options(self) -> dict[str, object]:
        """The family options that this frame carries."""
        return {"findings": self.findings, "mask": self.mask}

    def with_scale(self, mm_per_pixel: float) -> "Frame":
        """Returns the frame with a caller's scale in place of its own. It is that of an oblong pixel's shorter side."""
        across, down = max(self.pixel_aspect, 1), max(1 / self.pixel_aspect, 1)
        return replace(self, scales=(Scale((mm_per_pixel * across, mm_per_pixel * down)),))


@dataclass(frozen=True)
class Unreadable:
    """A placeholder for a frame that could not be read. It becomes a result with status `error`."""

    source: str | None
    index: int
    reason: str
    time_s: float | None = None


class NamedBytes(bytes):
    """A file in memory, with the name that its records and messages give."""

    name: str

    @classmethod
    def of(cls, name: str, data: bytes) -> "NamedBytes":
        named = cls(data)
        named.name = name
        return named


Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | PixelBuffer | CudaArray

READABLE = "JPEG, PNG, BMP, TIFF or WebP image, DICOM image or video"
_WRITER_SECONDS = 5  # for which a named pipe may have no writer yet


def source_name(source: Source) -> str | None:
    """Returns a source's path or name, or None for one that has neither."""
    if isinstance(source, NamedBytes):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def open_frames(
    source: Source,
    bgr: bool = False,
    *,
    every: Every = EVERY_FRAME,
    start: int = 0,
    stop: int | None = None,
    colour_matrix: ColourMatrix | None = None,
) -> Iterator[Frame]:
    """Yields each frame of a source, with its time and scale. Raises `InputError` for what cannot be read.

    `bgr` describes arrays only. `every` samples the whole source, and `start` and `stop` then cut by frame index.
    `colour_matrix` overrules a video's own.
    """
    for frame in _read(source, bgr, Cursor(every, start, stop), colour_matrix):
        if isinstance(frame, Unreadable):
            raise InputError(frame.reason)
        yield frame


def salvage_frames(
    source: Source,
    *,
    every: Every = EVERY_FRAME,
    start: int = 0,
    stop: int | None = None,
    colour_matrix: ColourMatrix | None = None,
) -> Iterator[Frame | Unreadable]:
    """As `open_frames`, but yields `Unreadable` in place of a damaged frame, and reads on where it can."""
    cursor = Cursor(every, start, stop)
    try:
        yield from _read(source, False, cursor, colour_matrix)
    except InputError as error:
        # Damage before `start` is another range's to report. A failure of the system may have met this one alone.
        if cursor.index >= start or getattr(error.__context__, "errno", None):
            yield Unreadable(source_name(source), max(cursor.index, start), str(error))


def revisit_frames(
    source: str | os.PathLike[str] | bytes, times: Mapping[int, float | None], colour_matrix: ColourMatrix | None = None
) -> Iterator[Frame]:
    """Yields frames that were read before, given their times by index. It seeks in a video where it can."""
    wanted = Cursor(stop=max(times) + 1, only=times)
    return (frame for frame in _read(source, False, wanted, colour_matrix) if isinstance(frame, Frame))


def read_frames(source: Source, bgr: bool = False) -> Iterator[np.ndarray]:
    """Yields each frame of a source as uint8 (height, width, 3)."""
    return (frame.pixels for frame in open_frames(source, bgr))


def read_contents(source: str | os.PathLike[str] | bytes) -> Contents:
    """Returns a file's kind, frame count and timing from its header, without decoding a frame."""
    with _as_input_errors(source), _opened(source) as file:
        kind = kind_of(file)
        if kind == "dicom":
            from .io.dicom import DicomFile

            return DicomFile(file).contents()
        if kind == "video":
            from .io.video import video_contents

            return video_contents(file)
        if kind is None:
            return Contents(None)
        return image_contents(file)


def only_frame(source: Source, bgr: bool = False) -> Frame:
    """Returns a source's only frame. Raises `InputError` if it has several."""
    return the_only(open_frames(source, bgr))


def the_only(frames: Iterator[Frame | Unreadable]) -> Frame:
    """Returns the one frame of a source's. Raises `InputError` if it is unreadable, or if there are more."""
    frame = next(frames)
    if isinstance(frame, Unreadable):
        raise InputError(frame.reason)
    if next(frames, None) is not None:
        raise InputError(f"{frame.source or 'The image'} holds several frames, where one is expected.")
    return frame


def read_frame(source: Source, bgr: bool = False) -> np.ndarray:
    """Returns the pixels of a source's only frame, as uint8 (height, width, 3)."""
    return only_frame(source, bgr).pixels


def frames_to_caption(source: Source | Frame, bgr: bool) -> Iterator[Frame | Unreadable]:
    """As `salvage_frames`, but it also takes a `Frame`, and leaves 8-bit colour that is on the GPU there.

    Such a frame's `pixels` are `DevicePixels`, which only preprocessing can read. What ends a source is raised.
    """
    given = source.pixels if isinstance(source, Frame) else source
    pixels = _left_on_device(given, bgr)
    if isinstance(source, Frame):
        return iter([replace(source, pixels=read_frame(given, bgr) if pixels is None else pixels)])
    return _read(source, bgr, Cursor(), None) if pixels is None else iter([Frame(pixels)])


def _read(source: Source, bgr: bool, cursor: Cursor, matrix: ColourMatrix | None) -> Iterator[Frame | Unreadable]:
    if matrix not in (None, *get_args(ColourMatrix)):
        raise InputError(f"colour_matrix is one of {', '.join(get_args(ColourMatrix))}, not {matrix!r}.")
    if hasattr(source, "__cuda_array_interface__"):
        source = _device_frames(source).download(source.__cuda_array_interface__)
    if isinstance(source, np.ndarray):
        yield from (Frame(array_to_rgb(source, bgr)) for _ in cursor.pick([(None, None)]))
        return
    if isinstance(source, PixelBuffer):
        yield from (Frame(source.rgb()) for _ in cursor.pick([(None, None)]))
        return
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise InputError(
            f"A frame is a path, bytes, a PIL image, an array or a PixelBuffer, not {type(source).__name__}."
        )
    name = source_name(source)
    with _as_input_errors(source):
        if isinstance(source, Image.Image):
            yield from (_as_frame(pil_frame(source), name, cursor) for _ in cursor.pick([(None, None)]))
            return
        with _opened(source) as file:
            yield from (_as_frame(decoded, name, cursor) for decoded in _decode(file, cursor, matrix))


def _as_frame(decoded: Decoded, name: str | None, cursor: Cursor) -> Frame | Unreadable:
    index, time_s = decoded.index, decoded.time_s
    if decoded.pixels is None:
        return Unreadable(name, index, f"Frame {index} of {name or 'the file'} is damaged.", time_s)
    aspect, sampling = decoded.pixel_aspect, cursor.every.in_words
    return Frame(decoded.pixels, name, index, time_s, decoded.scales, pixel_aspect=aspect, sampling=sampling)


def _decode(file: BinaryIO, cursor: Cursor, matrix: ColourMatrix | None) -> Iterator[Decoded]:
    """Yields the selected frames of a file. pydicom and PyAV are imported on demand, since they load slowly."""
    kind = kind_of(file)
    if kind == "dicom":
        from .io.dicom import DicomFile

        yield from DicomFile(file).frames(cursor, matrix)
    elif kind == "video":
        from .io.video import video_frames

        yield from video_frames(file, cursor, matrix)
    else:
        yield from image_frames(file, cursor)


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes) -> Iterator[BinaryIO]:
    if not isinstance(source, bytes) and Path(source).is_fifo():
        source = _piped(Path(source))
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        yield file if file.seekable() else io.BytesIO(file.read())


def _piped(path: Path) -> bytes:
    """Returns all that is written to a pipe. Opening one in the usual way would wait for a writer for ever."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        select.select([pipe], [], [], _WRITER_SECONDS)
        os.set_blocking(pipe.fileno(), True)
        if data := pipe.read():
            return data
    raise InputError("it is a pipe, and nothing was written to it")


@contextmanager
def _as_input_errors(source: Source) -> Iterator[None]:
    """Turns a decoder's failure into an `InputError` that names the source. A bug of ours passes through."""
    name = source_name(source) or "The image"
    try:
        yield
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a readable {READABLE}.") from None
    except (InputError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be used: {str(error).rstrip('.')}.") from None
    except Exception as error:
        if is_own_bug(error):
            raise
        cause = "it is truncated or damaged" if is_damage(error) else getattr(error, "strerror", "memory ran out")
        raise InputError(f"{name} cannot be read: {cause.lower()}.") from None


def _left_on_device(source: Source, bgr: bool) -> Any:
    if not hasattr(source, "__cuda_array_interface__"):
        return None
    return _device_frames(source).open_pixels(source, source.__cuda_array_interface__, bgr)


def _device_frames(array: Any) -> ModuleType:
    """Checks an array's shape, and returns the module that reads it, which needs CUDA to be imported."""
    check_shape(tuple(array.__cuda_array_interface__["shape"]))
    require_cuda()
    from .backends.cuda import frames

    return frames
