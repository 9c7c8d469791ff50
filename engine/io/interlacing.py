"""Frames whose two fields were taken at different moments, so that anything that moved is combed."""

import cv2
import numpy as np

from .pixels import Pixels, resample

_COLUMNS = 32  # enough to tell by
_COMBED = 1.3  # progressive frames score about 0.5, noise 1, and a movement of four pixels 2


def progressive(pixels: Pixels) -> Pixels:
    """Returns the frame, deinterlaced if it is combed. Capture cards and stills seldom say that they are interlaced."""
    height, width = pixels.shape[:2]
    if height < 8:
        return pixels
    lines = resample(pixels, (min(_COLUMNS, width), height), cv2.INTER_NEAREST)

    def roughness(step: int) -> float:
        """Returns how far each line is from the mean of those `step` above and below it."""
        between = cv2.addWeighted(lines[: -2 * step], 0.5, lines[2 * step :], 0.5, 0)
        return cv2.norm(lines[step:-step], between, cv2.NORM_L1) / between.size

    if roughness(1) <= _COMBED * roughness(2) + 0.1:  # a combed line is more like the next but one than the next
        return pixels
    return deinterlaced(resample(pixels, (width, height), cv2.INTER_NEAREST))


def deinterlaced(pixels: np.ndarray) -> np.ndarray:
    """Keeps the top field, and holds each line of the other between its neighbours: a vertical median filter.

    It needs no other frame, so a result does not depend on which frames are sampled.
    """
    top, pixels = pixels[::2], pixels.copy()
    if len(top) > 1:
        above, below, between = top[:-1], top[1:], pixels[1:-1:2]
        between[...] = cv2.min(cv2.max(between, cv2.min(above, below)), cv2.max(above, below))
    if len(pixels) % 2 == 0:
        pixels[-1] = pixels[-2]
    return pixels
