"""A mask of an artery to its plaques. A mask holds 0 for background, 1 for wall and 2 for lumen."""

from dataclasses import dataclass

import cv2
import numpy as np

from .fields import Arc

WALL, LUMEN = 1, 2
THICK_MM = 0.5  # a wall thicker than this is plaque
THICK_SHARE = 1 / 8  # of the vessel's diameter, where there is no scale
MAX_PLAQUES = 8
_RAYS = 180
_LEAST_ARC = 11  # rays: a narrower sector is no plaque, and a narrower gap does not part two
_LEAST_SHARE = 5e-4  # of the picture: a smaller island of a binary mask is a speck


@dataclass(frozen=True)
class Plaque:
    pixels: np.ndarray  # bool, of the mask's shape
    area: int
    arc: Arc


def find_plaques(mask: np.ndarray, mm_per_pixel: float | None, catheter: tuple[float, float]) -> list[Plaque]:
    """Largest first. The wall is one ring, healthy parts included, so a plaque is a thick sector of it.

    A mask with no lumen marks the plaques themselves: they are its connected regions, placed about the catheter.
    """
    ys, xs = np.divmod(np.flatnonzero(mask == WALL), mask.shape[1])
    moments = cv2.moments((mask == LUMEN).view(np.uint8), True)
    centre = (moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]) if moments["m00"] else catheter
    ray = (np.arctan2(xs - centre[0], centre[1] - ys) * (_RAYS / 2 / np.pi) // 1 % _RAYS).astype(int)
    if moments["m00"]:
        diameter = 2 * np.sqrt(np.count_nonzero(mask) / np.pi)
        limit = THICK_MM / mm_per_pixel if mm_per_pixel else THICK_SHARE * diameter
        # A pixel at distance r spans 1/r radians, so these sum to each ray's length within the wall.
        spans = _RAYS / 2 / np.pi / np.hypot(xs - centre[0], ys - centre[1]).clip(1)
        thickness = np.bincount(ray, spans, _RAYS)
        smooth = np.convolve(np.tile(thickness, 3), np.ones(5) / 5, "same")[_RAYS:-_RAYS]
        groups = [np.isin(ray, sector) for sector in _sectors(smooth > limit)]
    else:
        islands = cv2.connectedComponents((mask == WALL).view(np.uint8))[1][ys, xs]
        sizes = np.bincount(islands, minlength=1)
        groups = [islands == n for n in np.argsort(-sizes)[:MAX_PLAQUES] if sizes[n] >= _LEAST_SHARE * mask.size]
    plaques = []
    for group in groups:
        pixels = np.zeros(mask.shape, bool)
        pixels[ys[group], xs[group]] = True
        plaques.append(Plaque(pixels, int(group.sum()), _arc(np.unique(ray[group]))))
    return sorted(plaques, key=lambda plaque: -plaque.area)[:MAX_PLAQUES]


def _sectors(thick: np.ndarray) -> list[np.ndarray]:
    """The rays of each run of thick ones, with narrow gaps closed and narrow runs dropped."""
    kernel = np.ones((1, _LEAST_ARC), np.uint8)
    ring = cv2.morphologyEx(np.tile(thick, (1, 3)).view(np.uint8), cv2.MORPH_CLOSE, kernel)
    kept = cv2.morphologyEx(ring, cv2.MORPH_OPEN, kernel)[0, _RAYS:-_RAYS].view(bool)
    order = np.roll(np.arange(_RAYS), -int(kept.argmin()))  # from a thin ray, so that no run wraps
    return [run for run in np.split(order, np.flatnonzero(np.diff(kept[order])) + 1) if kept[run[0]]]


def _arc(rays: np.ndarray) -> Arc:
    """The shortest arc that holds these rays, which are sorted."""
    gaps = np.diff(rays, append=rays[0] + _RAYS)
    if gaps.max() <= _LEAST_ARC:
        return Arc(12, 12, 360)
    first, count = int(rays[(gaps.argmax() + 1) % len(rays)]), _RAYS + 1 - int(gaps.max())
    start, end = ((round(12 * edge / _RAYS) - 1) % 12 + 1 for edge in (first, first + count))
    return Arc(start, end, count * 360 // _RAYS)


def position(arc: Arc) -> str:
    if arc.degrees == 360 or (arc.start == arc.end and arc.degrees > 180):
        return "all round"
    return f"at {arc.start} o'clock" if arc.start == arc.end else f"from {arc.start} to {arc.end} o'clock"


def extent(arc: Arc) -> str:
    """In quadrants, as IVUS reports give it: the nearest whole number of them, and at least one."""
    return ("one quadrant", "two quadrants", "three quadrants", "four quadrants")[max(round(arc.degrees / 90), 1) - 1]
