"""A decoded video frame to upright, progressive RGB."""

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import Colorspace, VideoReformatter

from ..interlacing import deinterlaced
from ..records import ColourMatrix

_MATRICES = {"bt601": Colorspace.ITU601, "bt709": Colorspace.ITU709, "bt2020": Colorspace.BT2020}
_UNTAGGED = (2, 3)  # H.273's unspecified and reserved
_HD_WIDTH, _SD_HEIGHT = 1280, 576


class VideoPixels:
    def __init__(self, aspect: float, matrix: ColourMatrix | None) -> None:
        """`aspect` is a stored pixel's width over its height. `matrix` overrules the stream's own."""
        self._aspect, self._matrix, self._reformatter = aspect, matrix, VideoReformatter()

    def rgb(self, frame: av.VideoFrame) -> tuple[np.ndarray, float]:
        """Returns uint8 (height, width, 3), and the width of one of those pixels over its height."""
        converted = self._reformatter.reformat(frame, format="rgb24", src_colorspace=self._colours(frame), threads=1)
        pixels, aspect = converted.to_ndarray(), self._aspect
        if frame.interlaced_frame:
            pixels = deinterlaced(pixels)
        (right_x, right_y), (down_x, down_y) = _display_axes(frame)
        if abs(right_y) > abs(right_x):
            pixels, aspect, right_x, down_y = pixels.swapaxes(0, 1), 1 / aspect, down_x, right_y
        return np.ascontiguousarray(pixels[:: -1 if down_y < 0 else 1, :: -1 if right_x < 0 else 1]), aspect

    def _colours(self, frame: av.VideoFrame) -> Colorspace | None:
        """Returns the matrix to convert by, or None for the frame's own. With no tag, players go by the size."""
        if frame.format.is_rgb or frame.format.has_palette:
            return None
        if self._matrix:
            return _MATRICES[self._matrix]
        high_definition = frame.width >= _HD_WIDTH or frame.height > _SD_HEIGHT
        return Colorspace.ITU709 if high_definition and frame.colorspace in _UNTAGGED else None


def _display_axes(frame: av.VideoFrame) -> list[list[int]]:
    """Returns where the display matrix sends a step to the right and a step down. It may turn, and mirror too."""
    # `frame.side_data` would make a reference cycle, which keeps the frame until the garbage collector runs.
    side_data = SideDataContainer(frame)  # type: ignore[call-arg]
    if (matrix := side_data.get(Type.DISPLAYMATRIX)) is None:
        return [[1, 0], [0, 1]]
    return np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
