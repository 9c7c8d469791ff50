"""The shape of a simulated artery, in millimetres, and where each sample of each beam falls in it."""

from dataclasses import dataclass

import cv2
import numpy as np

from ...engine.families.ivus.vessel import THICK_SHARE
from .polar import ANGLES, SAMPLES, Rng, across, ramp, ripple

KINDS = ("fibrous", "lipid", "calcified", "mixed")
_ECHO = {"fibrous": "intermediate", "lipid": "dark", "calcified": "bright", "mixed": "mixed"}
_SHADOW_CHANCE = {"fibrous": 0.15, "lipid": 0.3, "calcified": 0.85, "mixed": 0.5}
_DEGREES = np.linspace(0, 2 * np.pi, 361)


@dataclass(frozen=True)
class Lesion:
    kind: str
    shadow: bool
    angle: float  # of its middle about the vessel's centre, in radians clockwise from 3 o'clock
    reach: float  # radians to either side
    height: float  # mm

    @property
    def echo(self) -> str:
        return _ECHO[self.kind]

    def across(self, angle: np.ndarray) -> np.ndarray:
        """Returns each angle's place, from -1 to 1 within the lesion."""
        return across(angle, self.angle, self.reach)


@dataclass(frozen=True)
class Artery:
    """Arrays are (BEAMS, SAMPLES), in mm and radians."""

    lesions: list[Lesion]
    diffuse: bool  # thickened all round, and more on one side
    branch: tuple[float, float] | None  # a side branch's angle, and its reach to either side
    centre: np.ndarray  # the vessel's, from the catheter
    depth: np.ndarray  # from the catheter, (1, SAMPLES)
    angle: np.ndarray  # about the vessel's centre
    past_lumen: np.ndarray  # negative in the lumen
    past_wall: np.ndarray  # negative within the outer contour


def random_artery(rng: Rng, field: float, probe: float, lesions: int | None) -> Artery:
    """Returns an artery about a catheter of radius `probe`, in a picture of radius `field`."""
    large = rng.random() < 0.1  # it fills much of the picture, as a peripheral vessel does
    radius = rng.uniform(0.45, 0.72) * field if large else rng.uniform(1.3, min(0.6 * field, 2.8))
    count = int(rng.choice(4, p=[0.4, 0.5, 0.1, 0] if large else [0.1, 0.7, 0.18, 0.02]))
    count = count if lesions is None else lesions
    radius = max(radius, 1.3 + 0.25 * count) if count > 1 else radius
    diffuse = count == 1 and rng.random() < 0.65
    healthy = rng.uniform(0.1, min(0.36, 1.5 * THICK_SHARE * radius))
    base = rng.uniform(0.15, min(1.05, 0.52 * radius, radius - probe - 0.12)) if diffuse else healthy
    tallest = min(2.1, 1.9 * (radius - probe - base) / (count + 0.2 if count < 2 else count + 0.5))
    concentric = diffuse and base > 0.45 and rng.random() < 0.5
    drawn = _lesions(rng, count, diffuse, 0.3 * tallest if concentric else tallest, radius)

    oval = 0.2 if large and rng.random() < 0.5 else 0.055
    outer = radius * (1 + ripple(rng, _DEGREES, range(2, 4), oval)).clip(0.6, 1.3)
    if count == 1:  # a vessel grows outward behind a large plaque
        outer += rng.uniform(0, 0.16) * drawn[0].height * np.cos(2 * (_DEGREES - drawn[0].angle))
    inner = _lumen(rng, outer, base, drawn)
    centre = -_catheter_place(rng, inner, probe, 0.95 * field - outer.max())
    branch = None
    if rng.random() < 0.1:  # plaque spares its mouth, where the lumen meets the outer contour
        branch = _DEGREES[(outer - inner).argmin()] + rng.normal(0, 0.5), rng.uniform(0.25, 0.65)
        inner = inner + (outer - 0.02 - inner) * ramp(1 - across(_DEGREES, *branch) ** 2, 0.7)

    depth = (np.arange(SAMPLES, dtype=np.float32) * np.float32(field / SAMPLES))[None]
    x, y = depth * np.cos(ANGLES) - float(centre[0]), depth * np.sin(ANGLES) - float(centre[1])
    distance, around = cv2.cartToPolar(x, y)
    degree = (around * np.float32(180 / np.pi) + 0.5).astype(int)
    past_lumen, past_wall = (distance - edge.astype(np.float32)[degree] for edge in (inner, outer))
    past_lumen = np.minimum(past_lumen, depth - np.float32(probe))  # the catheter pushes the wall aside
    return Artery(drawn, diffuse, branch, centre, depth, around, past_lumen, np.minimum(past_wall, past_lumen - 0.02))


def _lesions(rng: Rng, count: int, diffuse: bool, tallest: float, radius: float) -> list[Lesion]:
    first, lesions = rng.uniform(0, 2 * np.pi), []
    least = 0.05 if diffuse else max(0.5, 0.27 * radius)
    for index in range(count):
        kind = str(rng.choice(KINDS, p=[0.3, 0.33, 0.2, 0.17]))
        widest = (3.1 if diffuse else 2.6) if count == 1 else np.pi / count - 0.2
        angle = first + 2 * np.pi * index / count + rng.uniform(-0.12, 0.12)
        reach = rng.uniform(0.55 * widest if count > 1 or diffuse else 0.8, widest)
        shadow = rng.random() < _SHADOW_CHANCE[kind]  # the plaques that cast one are mostly the large ones
        height = rng.uniform(min(max(least, 0.55 * tallest * shadow), tallest), tallest)
        lesions.append(Lesion(kind, shadow, angle, reach, height))
    return lesions


def _lumen(rng: Rng, outer: np.ndarray, base: float, lesions: list[Lesion]) -> np.ndarray:
    """Returns the lumen's radius at each degree about the vessel's centre."""
    thickness = base * (1 + ripple(rng, _DEGREES, range(1, 6), 0.14))
    for lesion in lesions:
        hump = np.cos(np.pi / 2 * lesion.across(_DEGREES).clip(-1, 1)).clip(0) ** rng.uniform(0.8, 1.8)
        thickness += lesion.height * hump * (1 + ripple(rng, _DEGREES, range(3, 8), 0.12))
    inner = (outer - thickness.clip(0.07)).clip(0.2)
    # Blood pressure keeps most lumens convex. A convex hull's radius is that of its nearest edge.
    corners = cv2.convexHull(_rim(inner).astype(np.float32))[:, 0].astype(float)
    edges = np.roll(corners, -1, 0) - corners
    normals = edges[:, ::-1] * [1, -1]
    normals /= (normals * corners).sum(1, keepdims=True)
    convex = 1 / (normals[:, :1] * np.cos(_DEGREES) + normals[:, 1:] * np.sin(_DEGREES)).max(0)
    inner += min(rng.uniform(0.3, 2.5), 1) * (convex - inner)
    if len(lesions) == 1:  # and most soft plaques are crescents, which leave the lumen round
        x, y = (_rim(inner).min(0) + _rim(inner).max(0)) / 2
        along, radius = x * np.cos(_DEGREES) + y * np.sin(_DEGREES), np.sqrt(np.square(inner).mean())
        circle = along + np.sqrt((along**2 + radius**2 - x * x - y * y).clip(0))
        inner += np.clip(rng.uniform(-0.6, 0.8) if lesions[0].shadow else rng.uniform(0.2, 1.5), 0, 0.9) * (
            circle.clip(0.2) - inner
        )
    return np.minimum(inner, outer - 0.07)


def _rim(radius: np.ndarray) -> np.ndarray:
    return np.stack([radius * np.cos(_DEGREES), radius * np.sin(_DEGREES)], 1)[:-1:6]


def _catheter_place(rng: Rng, inner: np.ndarray, probe: float, furthest: float) -> np.ndarray:
    """Returns a place in the lumen, often against the wall, at most `furthest` from the vessel's centre."""
    rim = _rim(inner)
    spots = rim.mean(0) + (rim[rng.integers(len(rim), size=32)] - rim.mean(0)) * rng.uniform(0.03, 0.9, (32, 1))
    clearance = np.linalg.norm(spots[:, None] - rim, axis=2).min(1)
    fitting = np.flatnonzero((clearance > 0.9 * probe) & (np.linalg.norm(spots, axis=1) < furthest))
    if not len(fitting):
        return rim.mean(0)
    return spots[fitting[clearance[fitting].argmin()] if rng.random() < 0.35 else fitting[0]]
