"""Finding the endoscope's field in a frame: the main view, without borders, text, thumbnails or insets."""

import cv2
import numpy as np

from ...io.pixels import Pixels, resample

THUMBNAIL = 128  # side of the picture in which the field is sought
SPECK = np.ones((5, 5), np.uint8)  # wider than a stroke of burnt-in text
_RIM = np.ones((3, 3), np.uint8)
_WELL_LIT, _MAX_GAIN = 200, 6  # the brightest red of a well-exposed frame, and how far a dim one is raised to it
_OBLONG = 1.25  # a view's sides seldom differ by more


def find_field(frame: Pixels, pixel_aspect: float = 1.0) -> tuple[np.ndarray, float]:
    """Returns a THUMBNAIL-sided mask of the field, and the share of the frame that is coloured like mucosa.

    The field is the convex hull of the main view's reddish areas, which takes in the dark lumen and the
    highlights, less any green or blue rectangle, which is a scope guide's inset.
    """
    red, green, blue = _exposed_planes(resample(frame, (THUMBNAIL, THUMBNAIL)))
    areas = _outlines((red > 24) & (red > np.minimum(green, blue) + 6) & (red > np.maximum(green, blue) - 12))
    mask = np.zeros((THUMBNAIL, THUMBNAIL), np.uint8)
    if not areas:
        return mask, 0.0
    tissue = sum(cv2.contourArea(area) for area in areas)
    cv2.fillPoly(mask, _main_view(areas), 255)
    aspect = pixel_aspect * frame.shape[1] / frame.shape[0]
    _cut_attached_picture(mask, aspect)
    _cut_attached_picture(mask.T, 1 / aspect)
    rims = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    cv2.fillConvexPoly(mask, cv2.convexHull(np.concatenate(rims)), 255)
    for inset in _outlines((green > red + 30) | (blue > red + 50)):
        rectangle = cv2.minAreaRect(inset)
        if 0.7 * rectangle[1][0] * rectangle[1][1] < cv2.contourArea(inset) < tissue:  # larger, it is a border
            grown = (rectangle[0], (rectangle[1][0] + 4, rectangle[1][1] + 4), rectangle[2])
            cv2.fillConvexPoly(mask, cv2.boxPoints(grown).round().astype(np.int32), 0)
    return cv2.erode(mask, _RIM), tissue / THUMBNAIL**2


def _exposed_planes(thumbnail: np.ndarray) -> list[np.ndarray]:
    """Returns the colour planes, brightened if the frame is dim, so that exposure does not move the field."""
    counts = cv2.calcHist([thumbnail], [0], None, [256], [0, 256]).cumsum()
    brightest = int(np.searchsorted(counts, 0.98 * counts[-1]))
    gain = np.clip(_WELL_LIT / max(brightest, 1), 1, _MAX_GAIN)
    return [plane.astype(np.int16) for plane in cv2.split(cv2.convertScaleAbs(thumbnail, alpha=float(gain)))]


def _outlines(pixels: np.ndarray) -> list[np.ndarray]:
    solid = cv2.morphologyEx(pixels.view(np.uint8), cv2.MORPH_OPEN, SPECK)
    return list(cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0])


def _main_view(areas: list[np.ndarray]) -> list[np.ndarray]:
    """Returns the largest area, and any large one that the lumen or an instrument has parted from it.

    Such a part interlocks with the largest, or runs along its whole side. A picture of another frame does neither.
    """
    largest = max(areas, key=cv2.contourArea)
    x, y, width, height = cv2.boundingRect(largest)
    parts = []
    for area in areas:
        left, top, across, down = cv2.boundingRect(area)
        shared_x = max(min(x + width, left + across) - max(x, left), 0)
        shared_y = max(min(y + height, top + down) - max(y, top), 0)
        interlocks = shared_x * shared_y > 0.15 * across * down
        alongside = shared_x > 0.75 * width or shared_y > 0.75 * height
        if cv2.contourArea(area) >= cv2.contourArea(largest) / 4 and (interlocks or alongside):
            parts.append(area)
    return parts


def _cut_attached_picture(mask: np.ndarray, aspect: float) -> None:
    """Clears, in place, a smaller picture that touches the view's left or right. `aspect` is a pixel's width by height.

    It shows as a run of short columns at one end of a mask that is too wide for a view.
    """
    lit = mask > 0
    heights = np.where(lit.any(0), len(lit) - lit[::-1].argmax(0) - lit.argmax(0), 0)
    columns, tall = np.flatnonzero(heights), np.flatnonzero(heights > 0.6 * heights.max())
    width = columns[-1] + 1 - columns[0]
    if width * aspect < _OBLONG * heights.max() or (tall[-1] + 1 - tall[0]) * aspect < heights.max() / _OBLONG:
        return
    if tall[0] - columns[0] > width / 8:
        mask[:, : tall[0]] = 0
    if columns[-1] - tall[-1] > width / 8:
        mask[:, tall[-1] + 1 :] = 0
