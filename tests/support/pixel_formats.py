"""Frames in a capture card's formats. FFmpeg makes the YUV ones, so they do not share our conversion."""

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from lesioncap.engine import PixelBuffer

FORMATS = ("rgb", "bgr", "bgra", "bgrx", "grey", "uyvy", "yuy2", "nv12")
_MATRICES = {"bt601": Colorspace.ITU601, "bt709": Colorspace.ITU709, "bt2020": Colorspace.BT2020}
_YUV = {"uyvy": "uyvy422", "yuy2": "uyvy422", "nv12": "nv12"}


def as_buffer(rgb, pixel_format, padding=0, matrix="bt709", colour_range="limited"):
    """A writable buffer, whose rows are padded with 0xAB. YUV takes an even width and height."""
    height, width = rgb.shape[:2]
    stated = {}
    if pixel_format in _YUV:
        stated = {"matrix": matrix, "range": colour_range}
        levels = ColorRange.MPEG if colour_range == "limited" else ColorRange.JPEG
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24").reformat(
            format=_YUV[pixel_format], dst_colorspace=_MATRICES[matrix], dst_color_range=levels
        )
        row_bytes = width if pixel_format == "nv12" else 2 * width
        rows = np.vstack([np.frombuffer(p, np.uint8).reshape(-1, p.line_size)[:, :row_bytes] for p in frame.planes])
        if pixel_format == "yuy2":  # FFmpeg's own path to it rounds down
            rows = rows.reshape(height, -1, 2)[..., ::-1].reshape(height, -1)
    else:
        channels = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "grey": [1]}.get(pixel_format, [2, 1, 0, 3])
        rows = np.dstack([rgb, np.zeros((height, width), np.uint8)])[..., channels].reshape(height, -1)
    padded = np.pad(rows, ((0, 0), (0, padding)), constant_values=0xAB)
    return PixelBuffer(bytearray(padded.tobytes()), width, height, pixel_format, padded.shape[1], **stated)
