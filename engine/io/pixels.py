"""Pixel geometry, and the operations that preprocessing starts with, for pixels on the host or on a GPU."""

from typing import Protocol, Self

import cv2
import numpy as np

Box = tuple[int, int, int, int]  # left, top, right, bottom; the last two exclusive
Polygons = list[list[list[int]]]  # contours of (x, y) points, filled by the even-odd rule


class DevicePixels(Protocol):
    """An 8-bit RGB or grey picture on a GPU. Cropping it and making it grey copy nothing."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, crop: tuple[slice, slice]) -> Self: ...

    def grey(self) -> Self: ...

    def resized(self, size: tuple[int, int], interpolation: int) -> np.ndarray:
        """A host array of `size` (width, height), by OpenCV's nearest, bilinear or shrinking area interpolation."""


Pixels = np.ndarray | DevicePixels


def square_size(width: int, height: int, aspect: float) -> tuple[int, int]:
    """The size of a picture once its pixels, `aspect` times as wide as high, are made square. No side shrinks."""
    return round(width * max(aspect, 1)), round(height * max(1 / aspect, 1))


def to_grey(pixels: Pixels) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if isinstance(pixels, np.ndarray) else pixels.grey()


def resample(pixels: Pixels, size: tuple[int, int], interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """The pixels at `size` (width, height), on the host."""
    if not isinstance(pixels, np.ndarray):
        return pixels.resized(size, interpolation)
    return pixels if pixels.shape[1::-1] == size else cv2.resize(pixels, size, interpolation=interpolation)


def resize(pixels: Pixels, size: int | tuple[int, int]) -> np.ndarray:
    """To a square's side, or a width and a height.

    It shrinks by area averaging, so that fine texture does not alias, and enlarges bicubically.
    """
    width, height = (size, size) if isinstance(size, int) else size
    shrunk = resample(pixels, (min(pixels.shape[1], width), min(pixels.shape[0], height)), cv2.INTER_AREA)
    return resample(shrunk, (width, height), cv2.INTER_CUBIC)
