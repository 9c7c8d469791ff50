"""The grid of beams and samples on which ultrasound is simulated, and shapes and noise on it."""

import cv2
import numpy as np

BEAMS, SAMPLES = 256, 160
ANGLES = (np.arange(BEAMS, dtype=np.float32) * (2 * np.pi / BEAMS))[:, None]
Rng = np.random.Generator


def across(angle: np.ndarray, middle: float, reach: float) -> np.ndarray:
    """Returns each angle's distance from `middle`, the shorter way round, in units of `reach`."""
    turns = (angle - np.float32(middle)) / np.float32(2 * np.pi)
    return (turns - np.rint(turns)) * np.float32(2 * np.pi / reach)


def ripple(rng: Rng, angle: np.ndarray, orders: range, size: float) -> np.ndarray:
    """Returns a random sum of the harmonics of those orders."""
    return np.sum([rng.normal(0, size) / k * np.cos(k * angle + rng.uniform(0, 7)) for k in orders], 0)


def patches(rng: Rng, cells: int, stretch: float = 1) -> np.ndarray:
    """Returns smooth noise with no seam, of `cells` patches along a beam and `stretch` times as many round it."""
    coarse = rng.standard_normal((max(round(cells * stretch), 2), cells), np.float32)
    tall = cv2.resize(np.tile(coarse, (3, 1)), (cells, 3 * BEAMS), interpolation=cv2.INTER_CUBIC)
    return cv2.resize(tall[BEAMS:-BEAMS], (SAMPLES, BEAMS), interpolation=cv2.INTER_CUBIC)


def ramp(x: np.ndarray, width: float) -> np.ndarray:
    """Returns a step from 0 to 1 at zero, softened over `width`."""
    return (0.5 + x / np.float32(width)).clip(0, 1)


def mix(level: np.ndarray, other: np.ndarray | float, share: np.ndarray) -> None:
    """Moves `level` toward `other` by `share`, in place."""
    level += (other - level) * share


def blur(planes: np.ndarray, axial: float, lateral: float) -> np.ndarray:
    """Returns the planes under a Gaussian of that many samples along the beams, and beams across them."""
    padded = cv2.copyMakeBorder(planes, 8, 8, 0, 0, cv2.BORDER_WRAP)
    return cv2.GaussianBlur(padded, (0, 0), sigmaX=max(axial, 0.3), sigmaY=lateral)[8:-8]
