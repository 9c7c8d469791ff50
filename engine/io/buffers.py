"""Frames as capture cards and video interfaces give them: a buffer, its stride and its pixel format."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, get_args

import cv2
import numpy as np

from ..errors import InputError
from .records import ColourMatrix, check_size

PixelFormat = Literal["rgb", "bgr", "bgra", "bgrx", "grey", "uyvy", "yuy2", "nv12"]
ColourRange = Literal["limited", "full"]

_BYTES = {"rgb": 3, "bgr": 3, "bgra": 4, "bgrx": 4, "grey": 1, "uyvy": 2, "yuy2": 2, "nv12": 1}  # of a pixel
_TO_RGB = {"bgr": cv2.COLOR_BGR2RGB, "bgra": cv2.COLOR_BGRA2RGB, "bgrx": cv2.COLOR_BGRA2RGB, "grey": cv2.COLOR_GRAY2RGB}
_PACKED = {"uyvy": (1, 0, 3, 2), "yuy2": (0, 1, 2, 3)}  # where two pixels' four bytes hold Y0, U, Y1 and V
_YUV = (*_PACKED, "nv12")
_RED_AND_BLUE = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}  # their shares of luma


@dataclass(frozen=True, eq=False)
class PixelBuffer:
    """One 8-bit frame in any object with the buffer protocol, top row first. Alpha is ignored.

    YUV needs its `matrix` and `range`, since a wrong guess would change the colour of the tissue. NV12's chroma plane
    follows the luma's last row with the same stride, unless `chroma` holds it.
    """

    data: Any = field(repr=False)
    width: int
    height: int
    format: PixelFormat
    stride: int | None = None  # bytes from one row to the next; by default there is no padding
    matrix: ColourMatrix | None = None
    range: ColourRange | None = None
    chroma: Any = field(default=None, repr=False)
    chroma_stride: int | None = None

    def __post_init__(self) -> None:
        if self.format not in get_args(PixelFormat):
            raise InputError(f"A pixel format is one of {', '.join(get_args(PixelFormat))}, not {self.format!r}.")
        numbers = (self.width, self.height, self.stride or 1, self.chroma_stride or 1)
        if not all(isinstance(number, int | np.integer) and number > 0 for number in numbers):
            raise InputError("A pixel buffer's width, height and strides must be whole numbers above 0.")
        check_size(int(self.width), int(self.height))
        if self.format in _YUV:
            if self.matrix not in _RED_AND_BLUE or self.range not in get_args(ColourRange):
                raise InputError(
                    f"{self.format} needs its matrix ({', '.join(_RED_AND_BLUE)}) and its range (limited, full)."
                )
            if self.width % 2 or (self.format == "nv12" and self.height % 2):
                raise InputError(
                    f"A {self.format} frame of {self.width} x {self.height} has half a chroma sample over."
                )
        elif self.range == "limited":
            raise InputError(f"{self.format} pixels must have the full range, from 0 to 255.")
        self._planes()

    def rgb(self) -> np.ndarray:
        """Returns uint8 (height, width, 3). For `rgb` that is a view of the buffer."""
        first, *chroma = self._planes()
        if self.format not in _YUV:
            return first if self.format == "rgb" else cv2.cvtColor(first, _TO_RGB[self.format])
        yuv = np.empty((self.height, self.width, 3), np.uint8)
        if chroma:
            enlarged = cv2.resize(chroma[0], (self.width, self.height), interpolation=cv2.INTER_LINEAR)
            cv2.mixChannels([first, enlarged], [yuv], [0, 0, 1, 1, 2, 2])
        else:
            y0, u, y1, v = _PACKED[self.format]
            sources = [byte for target, source in enumerate((y0, u, v, y1, u, v)) for byte in (source, target)]
            cv2.mixChannels([first], [yuv.reshape(self.height, -1, 6)], sources)
        return cv2.transform(yuv, _from_yuv(self.matrix, self.range), yuv)

    def paint(self, layer: np.ndarray) -> None:
        """Blends an RGBA picture of the frame's size, with premultiplied alpha, into the buffer itself."""
        first, *chroma = self._planes()
        if not all(plane.flags.writeable for plane in (first, *chroma)):
            raise InputError("The pixel buffer is read-only, so nothing can be drawn in it.")
        if (points := cv2.findNonZero(cv2.extractChannel(layer, 3))) is None:
            return
        xs, ys = points.reshape(-1, 2).astype(np.intp).T
        alpha = layer[ys, xs, 3] / 255
        colours = (layer[ys, xs, :3] / alpha[:, None]).clip(0, 255)

        def blend(plane: np.ndarray, place: tuple[Any, ...], values: np.ndarray) -> None:
            plane[place] = (plane[place] * (1 - alpha) + values * alpha).round().clip(0, 255)

        if self.format in _YUV:
            y, u, v = cv2.transform(colours[:, None], _to_yuv(self.matrix, self.range))[:, 0].T
            if chroma:
                blend(first, (ys, xs, 0), y)
                for channel, values in enumerate((u, v)):
                    blend(chroma[0], (ys // 2, xs // 2, channel), values)
            else:
                y0, u_at, y1, v_at = _PACKED[self.format]
                for byte, values in ((np.where(xs % 2, y1, y0), y), (u_at, u), (v_at, v)):
                    blend(first, (ys, xs // 2, byte), values)
        elif self.format == "grey":
            blend(first, (ys, xs, 0), colours.max(1))
        else:
            for channel, values in enumerate(colours.T if self.format == "rgb" else colours.T[::-1]):
                blend(first, (ys, xs, channel), values)
            if self.format == "bgra":  # so that a clear buffer becomes a layer to show over the video
                blend(first, (ys, xs, 3), np.array(255))

    def _planes(self) -> list[np.ndarray]:
        """Views (rows, samples, bytes) of the buffer. A packed YUV sample is two pixels."""
        width, height = int(self.width), int(self.height)
        data, stride = _as_bytes(self.data), int(self.stride or width * _BYTES[self.format])
        shape = (height, width // 2, 4) if self.format in _PACKED else (height, width, _BYTES[self.format])
        planes = [_plane(data, shape, stride, f"{width} x {height} {self.format} pixels")]
        if self.format == "nv12":
            rest = data[stride * height :] if self.chroma is None else _as_bytes(self.chroma)
            what = f"the chroma of {width} x {height} nv12 pixels"
            planes.append(_plane(rest, (height // 2, width // 2, 2), int(self.chroma_stride or stride), what))
        return planes


def _as_bytes(buffer: Any) -> np.ndarray:
    try:
        return np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise InputError(
            f"Pixels must be in one contiguous buffer, which this {type(buffer).__name__} is not."
        ) from None


def _plane(data: np.ndarray, shape: tuple[int, int, int], stride: int, what: str) -> np.ndarray:
    rows, row_bytes = shape[0], shape[1] * shape[2]
    if stride < row_bytes:
        raise InputError(f"A row of {what} takes {row_bytes:,} bytes, and the stride is only {stride:,}.")
    if len(data) < (needed := stride * (rows - 1) + row_bytes) or stride > max(len(data), row_bytes):
        raise InputError(f"At a stride of {stride:,}, {what} take {needed:,} bytes, and there are {len(data):,}.")
    return np.ndarray(shape, np.uint8, data, strides=(stride, shape[2], 1))


@cache
def _to_yuv(matrix: str, colour_range: str) -> np.ndarray:
    """The affine map (3, 4) from R, G and B."""
    red, blue = _RED_AND_BLUE[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    rows = np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    if colour_range == "full":
        return np.c_[rows, [0, 128, 128]]
    return np.c_[rows * [[219], [224], [224]] / 255, [16, 128, 128]]


@cache
def _from_yuv(matrix: str, colour_range: str) -> np.ndarray:
    return np.linalg.inv(np.r_[_to_yuv(matrix, colour_range), [[0, 0, 0, 1]]])[:3]
