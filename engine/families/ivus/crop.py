"""An intravascular ultrasound frame to the network's input: the square about the catheter, in grey."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from ...io.interlacing import progressive
from ...io.pixels import Box, Pixels, resample, resize, square_size, to_grey
from ...runtime.task import ModelInput

STRIDE = 4  # pixels of the network's input to a cell of the segmenter's grid
_SHORT_SIDE, _CELL = 448, 8  # of the picture in which the catheter is sought, and of its cells
_MAX_CELLS = 200  # along the long side
_FLAT = 8.0  # a cell's mean squared gradient, below which it has no texture
_CURVED = 0.15  # the least mean agreement of a ring's gradients with its radii, within the picture
_SECTORS, _SURROUNDS = 24, 0.65  # the share of directions from the catheter in which there must be texture
_MARGIN = 1.12  # a picture may fade out before its rim
_CENTRED = 0.1  # of the way to a square frame's edge
_FILLS = 0.6  # a disc that reaches this share of the way to a square frame's edge is taken to fill it


@dataclass(frozen=True)
class IvusCrop(ModelInput):
    """The ultrasound picture, in grey. The catheter is at the middle of `image`, which is black past a cut edge."""

    detail: np.ndarray  # `image` at twice its size, for close-ups
    window: Box  # the cells of the segmenter's grid that `box` fills
    concentric: float  # 1 where all texture curves about the centre, 0 where its direction is unrelated to it
    coloured: float  # the share of its lit pixels that are not grey, away from the rim and the catheter

    def tensors(self) -> dict[str, np.ndarray]:
        return {"image": self.image}

    @property
    def grid(self) -> int:
        return len(self.image) // STRIDE

    def catheter(self, shape: tuple[int, ...]) -> tuple[float, float]:
        """The catheter's (x, y) in a picture of `box` that has this shape."""
        left, top, right, bottom = self.window
        return (self.grid / 2 - left) * shape[1] / (right - left), (self.grid / 2 - top) * shape[0] / (bottom - top)

    def shares(self, pixels: np.ndarray, zoom: int = 1) -> np.ndarray:
        """How much of each cell a boolean picture of `box` covers, to 255, on a grid `zoom` times as fine."""
        return _in_window(pixels.view(np.uint8) * np.uint8(255), self.window, self.grid, zoom)

    def prompt(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A boolean picture of `box` as SAM's prompts: its box in `image`, and its share of each cell."""
        x, y, width, height = cv2.boundingRect(pixels.view(np.uint8))
        origin, end = STRIDE * np.reshape(self.window, (2, 2))
        corners = origin + np.array([[x, y], [x + width - 1, y + height - 1]]) * (end - origin) / pixels.shape[::-1]
        return corners.ravel().astype(np.float32), self.shares(pixels) / np.float32(255)


def crop_ivus(frame: Pixels, size: int, aspect: float = 1.0, mask: np.ndarray | None = None) -> IvusCrop:
    """`aspect` is a pixel's width over its height. The crop holds all that `mask` marks."""
    grey, grid = progressive(to_grey(frame)), size // STRIDE
    square, concentric = find_picture(grey, aspect)
    corners = np.reshape(square, (2, 2))
    if mask is not None and mask.any():
        x, y, width, height = cv2.boundingRect(mask)
        middle = corners.mean(0)
        half = corners[1] - middle
        half = half * max(np.abs(([[x, y], [x + width, y + height]] - middle) / half).max(), 1)
        corners = np.array([np.floor(middle - half), np.ceil(middle + half)], int)
    inside = corners.clip(0, grey.shape[::-1])
    start, end = ((inside - corners[0]) * grid / (corners[1] - corners[0])).round().astype(int)
    window = tuple(np.r_[np.minimum(start, grid // 2 - 1), np.maximum(end, grid // 2 + 1)].tolist())
    left, top, right, bottom = inside.ravel().tolist()
    image, detail = (_in_window(grey[top:bottom, left:right], window, grid, zoom) for zoom in (STRIDE, 2 * STRIDE))
    coloured = _coloured(frame[top:bottom, left:right], window, grid)
    return IvusCrop(image, (left, top, right, bottom), detail, window, concentric, coloured)


def close_up(square: np.ndarray, share: float, size: int) -> np.ndarray:
    """The middle `share` of a square picture's side, at `size` pixels. A share over 1 adds a black border."""
    cut = round(len(square) * (1 - share) / 2)
    if cut < 0:
        return resize(cv2.copyMakeBorder(square, -cut, -cut, -cut, -cut, cv2.BORDER_CONSTANT), size)
    return resize(square[cut : len(square) - cut, cut : len(square) - cut], size)


def _in_window(pixels: Pixels, window: Box, grid: int, zoom: int) -> np.ndarray:
    """A black square of `grid` cells, each `zoom` pixels wide, with the picture resized to fill `window`."""
    left, top, right, bottom = (zoom * edge for edge in window)
    resized = resize(pixels, (right - left, bottom - top))
    return cv2.copyMakeBorder(resized, top, zoom * grid - bottom, left, zoom * grid - right, cv2.BORDER_CONSTANT)


def _coloured(picture: Pixels, window: Box, grid: int) -> float:
    """Some consoles colour the catheter and a ring at the rim, so those are left out."""
    left, top, right, bottom = window
    colours = cv2.split(resample(picture, (right - left, bottom - top), cv2.INTER_NEAREST))
    high, low = np.maximum.reduce(colours), np.minimum.reduce(colours)
    distance = _rays(grid // 2)[2][top:bottom, left:right] / (grid / 2)
    lit = (high > 40) & (distance > 0.16) & (distance < 0.8)
    return float((lit & (high - low > 20)).sum() / lit.sum().clip(1))


def find_picture(grey: Pixels, aspect: float = 1.0) -> tuple[Box, float]:
    """The square about the catheter that holds the ultrasound picture, and how concentric its texture is.

    Speckle is drawn out along circles about the catheter, so the catheter is where the gradients point.
    Where the frame cuts the picture, the square reaches past the frame's edge.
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

    furthest = max(x, y, columns - 1 - x, rows - 1 - y)
    seen = np.s_[furthest - y : furthest - y + rows, furthest - x : furthest - x + columns]
    kernel_cos, kernel_sin, distance = (plane[seen] for plane in _rays(furthest))
    agreement = cos * kernel_cos + sin * kernel_sin
    radius = _radius(agreement, distance, reach, furthest)
    weight = distance * (distance <= radius)  # near the catheter the beams are close, and speckle is not drawn out
    concentric = float((agreement * weight).sum() / max((np.hypot(cos, sin) * weight).sum(), 1.0))
    # A sector scan's texture curves about its apex too, but lies to one side of it.
    ys, xs = np.nonzero((agreement > 0.3) & (distance > 0.15 * radius) & (distance < 0.7 * radius))
    counts = np.histogram(np.arctan2(ys - y, xs - x), _SECTORS, (-np.pi, np.pi))[0]
    concentric *= min(float(np.mean(counts > 0.06 * counts.max())) / _SURROUNDS, 1) ** 2

    half = min(rows, columns) / 2
    centred = max(abs(x + 0.5 - columns / 2), abs(y + 0.5 - rows / 2)) < _CENTRED * half
    if rows == columns and centred and radius > _FILLS * half - 1:
        return (0, 0, width, height), concentric
    radius = min(round(_MARGIN * radius), furthest)
    left, right = (round(edge * width / columns) for edge in (x - radius, x + radius + 1))
    top, bottom = (round(edge * height / rows) for edge in (y - radius, y + radius + 1))
    left, top = min(left, width - 1), min(top, height - 1)
    return (left, top, max(right, left + 1, 1), max(bottom, top + 1, 1)), concentric


def _radius(agreement: np.ndarray, distance: np.ndarray, reach: int, furthest: int) -> int:
    """The picture's, in cells. Text and other views lie past it, and far less of their texture circles the catheter."""
    rings = distance.round().astype(int).ravel()
    cells = np.bincount(rings)[: furthest + 1]
    curved = np.bincount(rings, agreement.ravel())[: furthest + 1] / cells
    least = max(np.percentile(curved[: reach + 1], 80) / 2, _CURVED)
    curved[: reach // 3] = 1
    return int(((curved - least) * cells / np.arange(1, furthest + 2)).cumsum().argmax())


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


@lru_cache(32)
def _rays(reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cell of a square: the cosine and sine of twice its angle about the middle, and its distance."""
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1].astype(np.float32)
    squared = (x * x + y * y).clip(1e-6)
    return (x * x - y * y) / squared, 2 * x * y / squared, np.sqrt(squared)
