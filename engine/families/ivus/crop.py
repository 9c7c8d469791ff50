"""An intravascular ultrasound frame to the network's input: the square about the catheter, in grey."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from ...io.interlacing import progressive
from ...io.pixels import Box, Pixels, resample, resize, square_size, to_grey
from ...runtime.task import ModelInput

_SHORT_SIDE, _CELL = 448, 8  # of the picture in which the catheter is sought, and of its cells
_MAX_CELLS = 200  # along the long side
_FLAT = 8.0  # a cell's mean squared gradient, below which it has no texture
_FILLS = 0.8  # a disc that reaches this share of the way to a square frame's edge is taken to fill it


@dataclass(frozen=True)
class IvusCrop(ModelInput):
    """The ultrasound picture. Its `image` is grey."""

    concentric: float  # 1 where all texture curves about the centre, 0 where its direction is unrelated to it
    coloured: float  # the share of its lit pixels that are not grey

    def tensors(self) -> dict[str, np.ndarray]:
        return {"image": self.image}


def crop_ivus(frame: Pixels, size: int, aspect: float = 1.0) -> IvusCrop:
    """`aspect` is a pixel's width over its height."""
    grey = progressive(to_grey(frame))
    (left, top, right, bottom), concentric = find_picture(grey, aspect)
    colours = cv2.split(resample(frame[top:bottom, left:right], (64, 64), cv2.INTER_NEAREST))
    high, low = np.maximum.reduce(colours), np.minimum.reduce(colours)
    lit = high > 40
    coloured = float((lit & (high - low > 20)).sum() / lit.sum().clip(1))
    return IvusCrop(resize(grey[top:bottom, left:right], size), (left, top, right, bottom), concentric, coloured)


def find_picture(grey: Pixels, aspect: float = 1.0) -> tuple[Box, float]:
    """The box of the ultrasound picture on a console's screen, and how concentric its texture is.

    Speckle is drawn out along circles about the catheter, so the catheter is where the gradients point.
    """
    height, width = grey.shape
    shown = square_size(width, height, aspect)
    cell = max(min(shown) * _CELL / _SHORT_SIDE, max(shown) / _MAX_CELLS)
    columns, rows = (max(round(side / cell), 1) for side in shown)
    small = resample(grey, (columns * _CELL, rows * _CELL), cv2.INTER_AREA if cell > 2 * _CELL else cv2.INTER_LINEAR)
    dx, dy = (cv2.Sobel(small, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
    xx, yy, xy = (cv2.resize(p, (columns, rows), interpolation=cv2.INTER_AREA) for p in (dx * dx, dy * dy, dx * dy))
    cos, sin = (xx - yy) / (xx + yy + _FLAT), 2 * xy / (xx + yy + _FLAT)  # of twice the gradient's angle

    reach = min(rows, columns) // 2
    kernel_cos, kernel_sin, distance = _rays(reach)
    weight = (distance <= 0.8 * reach) / (distance + 16)
    votes = sum(
        cv2.filter2D(plane, -1, kernel * weight, borderType=cv2.BORDER_CONSTANT)
        for plane, kernel in ((cos, kernel_cos), (sin, kernel_sin))
    )
    x, y = cv2.minMaxLoc(np.asarray(votes))[3]
    x, y = _sharpen(x, y, cos, sin, 0.7 * reach)

    room = min(x, y, columns - 1 - x, rows - 1 - y, reach)
    around = np.s_[y - room : y + room + 1, x - room : x + room + 1]
    kernel_cos, kernel_sin, distance = _rays(room)
    rings = distance.round().astype(int).ravel()
    textured = np.bincount(rings, (xx + yy)[around].ravel() > _FLAT) / np.bincount(rings)
    # On a screen, text and other views lie past the picture. A square frame has none, and may be dark at its rim.
    radius = int((textured[: room + 1] - (0.2 if rows == columns else 0.45)).cumsum().argmax())
    weight = distance * (distance <= radius)  # near the catheter the beams are close, and speckle is not drawn out
    agreement = ((cos[around] * kernel_cos + sin[around] * kernel_sin) * weight).sum()
    concentric = float(agreement / max((np.hypot(cos[around], sin[around]) * weight).sum(), 1.0))

    half = min(rows, columns) / 2
    centred = max(abs(x + 0.5 - columns / 2), abs(y + 0.5 - rows / 2)) < 0.2 * half
    if rows == columns and centred and radius > _FILLS * half - 1:
        return (0, 0, width, height), concentric
    left, right = (round(edge * width / columns) for edge in (x - radius, x + radius + 1))
    top, bottom = (round(edge * height / rows) for edge in (y - radius, y + radius + 1))
    left, top = min(left, width - 1), min(top, height - 1)
    return (left, top, max(right, left + 1), max(bottom, top + 1)), concentric


def _sharpen(x: float, y: float, cos: np.ndarray, sin: np.ndarray, reach: float) -> tuple[int, int]:
    """Moves a point to where the gradients' lines meet. The votes lean toward an artery that lies off centre."""
    ys, xs = np.indices(cos.shape, np.float32)
    strength = np.hypot(cos, sin).clip(1e-6)
    cos, sin = cos / strength, sin / strength
    for _ in range(4):
        squared = ((xs - x) ** 2 + (ys - y) ** 2).clip(1)
        agreement = (cos * ((xs - x) ** 2 - (ys - y) ** 2) + sin * 2 * (xs - x) * (ys - y)) / squared
        weight = strength**2 * agreement.clip(0) ** 2 * ((reach / 2) ** 2 < squared) * (squared < reach**2)
        a, b, c = weight * (1 - cos), -weight * sin, weight * (1 + cos)  # of the direction across each line
        matrix = np.array([[a.sum() + 1, b.sum()], [b.sum(), c.sum() + 1]])  # the ones hold a point with no lines
        x, y = np.linalg.solve(matrix, [(a * xs + b * ys).sum() + x, (b * xs + c * ys).sum() + y]).tolist()
    return int(np.clip(round(x), 0, cos.shape[1] - 1)), int(np.clip(round(y), 0, len(cos) - 1))


@lru_cache(64)
def _rays(reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cell of a square: the cosine and sine of twice its angle about the middle, and its distance."""
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1].astype(np.float32)
    squared = (x * x + y * y).clip(1e-6)
    return (x * x - y * y) / squared, 2 * x * y / squared, np.sqrt(squared)
