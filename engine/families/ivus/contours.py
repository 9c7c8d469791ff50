"""The segmenter's logits to contours that an artery could have, and how far they are in doubt.

A contour is a radius along each ray from the lumen's centre. The segmenter's probability at a point is that of the
contour lying beyond it, so its sum along a ray is the expected radius. That moves less between frames than a threshold.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from .crop import STRIDE, IvusCrop

MAX_SPREAD = 0.25
_RAYS = 96
_STEP = 0.25  # cells between a ray's samples
_STIFFNESS = (0.005, 0.002)  # of the outer contour and the lumen's, against the rays' weights
_SHARPEST = 0.3  # cells: a ray's uncertainty counts as at least this
_CATHETER = 1.5  # cells about the catheter's centre that are always lumen
_MAX_CUT_SHARE = 0.08  # of the rays, on which the vessel may reach the picture's edge
_CLOSE_UP_SHARES = (0.25, 1.5)  # the least and the most of the picture's side that a close-up shows
_SUBPIXEL_BITS = 4
_DIRECTIONS = np.stack([f(np.arange(_RAYS) * (2 * np.pi / _RAYS)) for f in (np.cos, np.sin)], 1).astype(np.float32)


@dataclass(frozen=True)
class Contours:
    """Points (x, y) from the catheter, in cells of the segmenter's grid over the whole picture."""

    vessel: np.ndarray
    lumen: np.ndarray
    spread: float  # the area over which the contours are uncertain, as a share of the vessel's
    doubt: str | None

    @property
    def reach(self) -> float:
        """How far the vessel extends from the catheter."""
        return float(np.hypot(*self.vessel.T).max())

    def mask(self, crop: IvusCrop, size: tuple[int, int]) -> np.ndarray:
        """A mask of `size` (width, height) over the crop's box."""
        start, end = np.reshape(crop.window, (2, 2)) - crop.grid / 2
        mask = np.zeros(size[::-1], np.uint8)
        for label, points in enumerate((self.vessel, self.lumen), 1):
            pixels = (points - start) * size / (end - start) - 0.5
            outward = pixels - pixels.mean(0)
            pixels -= 0.5 * outward / np.hypot(*outward.T)[:, None].clip(1)  # OpenCV fills the outline's pixels too
            cv2.fillPoly(mask, [(pixels * 2**_SUBPIXEL_BITS).round().astype(np.int32)], label, shift=_SUBPIXEL_BITS)
        return mask


def close_up_share(reach: float, margin: float, grid: int) -> float:
    """The share of the picture's side that shows `margin` times a vessel's `reach` from the catheter, in cells."""
    pixels = STRIDE * grid  # of the detail's half side, on which a close-up is cut
    return round(float(np.clip(2 * margin * reach / grid, *_CLOSE_UP_SHARES)) * pixels) / pixels


def find_contours(logits: np.ndarray, crop: IvusCrop, share: float = 1) -> Contours | None:
    """Takes the vessel's and the lumen's logits (grid, grid, 2) over the middle `share` of the crop's image.

    Returns None where there is no lumen.
    """
    half = crop.grid / 2
    centre = _lumen_centre(logits[..., 1] > 0)
    if centre is None:
        return None
    distances = np.arange(_STEP / 2, 1.5 * half, _STEP, dtype=np.float32)
    points = centre + _DIRECTIONS[:, None] * distances[:, None]
    start, end = ((np.reshape(crop.window, (2, 2)) - half) / share).clip(-half, half)
    inside = ((points >= start) & (points <= end)).all(2)
    x, y = cv2.split(points + np.float32(half - 0.5))
    sampled = cv2.remap(logits, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).transpose(2, 0, 1)
    # It can only fall along a ray, which leaves out a vein or a branch beside the artery.
    beyond = np.minimum.accumulate((1 + np.tanh(sampled / 2)) / 2 * inside, 2)
    unsure = np.minimum(beyond, 1 - beyond)
    radii = np.array([*map(_smooth, beyond.sum(2) * _STEP, unsure.sum(2) * _STEP, _STIFFNESS)]).clip(0)
    radii[0] = radii.max(0)
    vessel, lumen = (centre + _DIRECTIONS * radius[:, None].astype(np.float32) for radius in radii)
    spread = float((unsure * distances).sum() * 4 * _STEP / max(np.square(radii[0]).sum(), 1))

    doubt, clearance = None, cv2.pointPolygonTest(lumen, (0, 0), True)
    if clearance < _CATHETER:
        lumen = cv2.convexHull(np.vstack([lumen, _CATHETER * _DIRECTIONS]))[:, 0]
        vessel = cv2.convexHull(np.vstack([vessel, lumen]))[:, 0]
    if clearance < 0:
        doubt = "The lumen that was found did not hold the catheter."
    elif np.mean(radii[0] > inside.sum(1) * _STEP - 0.5) > _MAX_CUT_SHARE:
        doubt = "The vessel runs past the edge of the picture."
    elif spread > MAX_SPREAD:
        doubt = "The lumen's edge or the outer contour is unclear."
    return Contours(vessel * share, lumen * share, spread, doubt)


def _lumen_centre(lumen: np.ndarray) -> np.ndarray | None:
    """The centroid, from the catheter, of the region that holds the catheter or lies nearest to it."""
    count, labels, _, centroids = cv2.connectedComponentsWithStats(lumen.view(np.uint8))
    if count == 1:
        return None
    middle, (ys, xs) = (len(lumen) - 1) / 2, np.nonzero(labels)
    nearest = np.hypot(xs - middle, ys - middle).argmin()
    return (centroids[labels[ys[nearest], xs[nearest]]] - middle).astype(np.float32)


def _smooth(radii: np.ndarray, uncertainty: np.ndarray, stiffness: float) -> np.ndarray:
    """A periodic smoothing spline. Rays with a sharp edge hold it, and it passes smoothly across the others."""
    weights = _SHARPEST**2 / (_SHARPEST**2 + uncertainty.astype(float) ** 2)
    weights /= weights.mean()
    # OpenCV, not NumPy: a BLAS call would leave threads spinning on the engine's cores.
    matrix = np.diag(weights) + stiffness * _bending()
    return cv2.solve(matrix, (weights * radii)[:, None], flags=cv2.DECOMP_CHOLESKY)[1].ravel()


@cache
def _bending() -> np.ndarray:
    """The quadratic form of a contour's departure from a circle, on which its first harmonic is only a shift."""
    orders = np.arange(_RAYS // 2 + 1)
    first_row = np.fft.irfft((orders**2 - 1.0).clip(0) ** 2)
    return first_row[np.subtract.outer(np.arange(_RAYS), np.arange(_RAYS))]
