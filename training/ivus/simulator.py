"""Simulated intravascular ultrasound, with its mask and each lesion's echo appearance.

An artery is laid out in millimetres, sampled along the catheter's beams as echo levels in decibels against
the adventitia, attenuated with depth, multiplied by speckle, log-compressed and scan-converted.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from ...engine.families.ivus.vessel import Plaque
from ...engine.frames import Frame, Scale
from .artery import Lesion, random_artery
from .console import display, furnish
from .polar import BEAMS, SAMPLES
from .tissue import echo_levels

CATHETERS = ("array", "rotating")  # 20 MHz, with a blanked centre; 40 to 60 MHz, in a sheath, beside a guide wire


@dataclass(frozen=True)
class Simulated:
    frame: np.ndarray  # uint8 (side, side, 3)
    mask: np.ndarray  # uint8 (side, side): 0 background, 1 wall, 2 lumen
    mm_per_pixel: float
    lesions: list[Lesion]
    centre: tuple[float, float]  # the vessel's, in pixels

    def lesion_of(self, plaque: Plaque, box: tuple[int, int, int, int] | None = None) -> Lesion | None:
        """The lesion that makes most of a plaque, whose pixels cover `box` of the frame, or all of it."""
        left, top, right, bottom = box or (0, 0, *self.mask.shape)
        ys, xs = np.nonzero(plaque.pixels)
        x, y = left + xs * (right - left) / plaque.pixels.shape[1], top + ys * (bottom - top) / len(plaque.pixels)
        angles = np.arctan2(y - self.centre[1], x - self.centre[0])
        return max(self.lesions, key=lambda lesion: (lesion.across(angles) ** 2 < 1).sum(), default=None)


def simulate(seed: int, lesions: int | None = None, catheter: str | None = None, side: int = 320) -> Simulated:
    """Returns a frame of `side` pixels with its mask. The lesion count and the catheter are random unless given."""
    rng = np.random.default_rng([seed, 0x1705])
    array = (catheter or rng.choice(CATHETERS)) == "array"
    field = rng.uniform(3.8, 5.8) if rng.random() < 0.85 else rng.uniform(5.8, 8)  # the picture's radius
    probe = rng.uniform(0.5, 0.68) if array else rng.uniform(0.36, 0.54)
    artery = random_artery(rng, field, probe, lesions)
    polar = display(rng, echo_levels(rng, artery, array, probe), artery, array, probe)

    beam, sample = _scan_lines(side)
    wrapped = (np.vstack([plane, plane[:1]]) for plane in (polar, artery.past_lumen, artery.past_wall))
    grey, past_lumen, past_wall = (cv2.remap(p, sample, beam, cv2.INTER_LINEAR, borderValue=1) for p in wrapped)
    outside = sample > SAMPLES - 1
    grey[outside] = rng.choice([0, rng.uniform(0, 40)])
    scale = 2 * field / side
    mask = ((past_wall < 0).view(np.uint8) + (past_lumen < 0)) * ~outside
    middle = (artery.centre[0] / scale + side / 2, artery.centre[1] / scale + side / 2)
    return Simulated(furnish(rng, grey.clip(0, 255).astype(np.uint8), scale), mask, scale, artery.lesions, middle)


def simulated_frame(index: int, severity: int | None = None) -> Frame:
    """Returns a frame with its scale. Successive indices vary the plaques and the catheter; IVUS has no `severity`."""
    drawn = simulate(index, 1 + index % 2, CATHETERS[index // 2 % 2], 512)
    return Frame(drawn.frame, scales=(Scale((drawn.mm_per_pixel,) * 2),))


def simulated_benchmark_frame() -> Frame:
    """Returns a 512 px frame whose mask holds PlaqueCap to one plaque. The segmenter still runs."""
    drawn = simulate(0, 1, side=512)
    return Frame(drawn.frame, mask=drawn.mask)


@cache
def _scan_lines(side: int) -> tuple[np.ndarray, np.ndarray]:
    y, x = np.mgrid[0:side, 0:side].astype(np.float32) - (side - 1) / 2
    distance, angle = cv2.cartToPolar(x, y)
    return angle * np.float32(BEAMS / 2 / np.pi), distance * np.float32(2 * SAMPLES / side)
