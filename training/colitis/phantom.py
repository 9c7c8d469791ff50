"""Synthetic colonoscopy frames with known lesions. They are drawings, and enter no reported metric."""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from ...engine.frames import Frame

SIDE = 256


@dataclass(frozen=True)
class Phantom:
    frame: np.ndarray  # uint8 (SIDE, SIDE, 3)
    mask: np.ndarray  # bool (SIDE, SIDE): the lesions
    mes: int  # the score that it is drawn to imitate

    @property
    def levels(self) -> dict[str, int]:
        """The level of each finding that it is drawn with. Both kinds of lesion lie throughout `mask`."""
        redness = min(self.mes, 2)
        lesions = {"bleeding": int(self.mes >= 2), "ulceration": max(self.mes - 1, 0)}
        return {"vascular pattern": redness, "erythema": redness, **lesions}


def smooth_noise(rng: np.random.Generator, cells: int, shape: tuple[int, ...] = (SIDE, SIDE)) -> np.ndarray:
    """Noise of about unit variance with `cells` bumps a side."""
    coarse = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def draw_phantom(seed: int, mes: int | None = None) -> Phantom:
    """Returns a frame that imitates that Mayo score, or a random one, with its lesion mask."""
    rng = np.random.default_rng([seed, 0x9A47])
    mes = int(rng.integers(4)) if mes is None else mes
    y, x = np.mgrid[0:SIDE, 0:SIDE].astype(np.float32) / SIDE
    lumen = rng.uniform(0.3, 0.7, 2)
    radius = np.hypot(x - lumen[0], y - lumen[1]) * (1 + 0.1 * smooth_noise(rng, 4)) + 0.01

    colour = np.array([rng.uniform(205, 240), rng.uniform(120, 150), rng.uniform(95, 125)], np.float32)
    image = colour * (1 + 0.025 * np.dstack([smooth_noise(rng, 6) for _ in range(3)]))
    image = _blend(image, (175, 65, 60), _vessels(rng) * (0.55, 0.35, 0.15, 0.08)[mes])
    lesions = _lesions(rng, mes, x, y, lumen)
    grain = smooth_noise(rng, 90)
    image = _blend(image, (195, 62, 52), lesions * (0.65 + 0.2 * grain).clip(0, 1))
    if mes >= 2:  # erosions, or at 3 ulcers under fibrin, and blood
        patches = smooth_noise(rng, 48 if mes == 2 else 18) + 0.35 * grain
        image = _blend(image, (232, 208, 172), lesions * (3 * (patches - (1.1 if mes == 2 else 0.2))).clip(0, 0.9))
        image = _blend(image, (125, 18, 22), lesions * (3 * (-patches - (1.5 if mes == 2 else 0.7))).clip(0, 0.9))

    folds = (rng.uniform(1.6, 2.8) * np.log(radius) + 0.12 * smooth_noise(rng, 5)) % 1
    light = (1 - 0.92 * np.exp(-((radius / rng.uniform(0.12, 0.24)) ** 2))) * (1 - 0.25 * folds**2)
    light = cv2.GaussianBlur(light.astype(np.float32), (0, 0), 1.2) * (1 + 0.07 * smooth_noise(rng, 4))
    image = image * (light * (1 + 0.012 * smooth_noise(rng, 128)))[..., None]
    glints = smooth_noise(rng, 70) + 0.7 * smooth_noise(rng, 6) + 1.5 * light
    image = _blend(image, (255, 250, 248), (3 * (glints - 4.2)).clip(0, 1))

    field = np.abs(x - 0.5) + np.abs(y - 0.5) < rng.uniform(0.78, 0.9)  # an octagon
    return Phantom((image * field[..., None]).clip(0, 255).astype(np.uint8), (lesions > 0.5) & field, mes)


def phantom_frame(index: int, mes: int | None = None) -> Frame:
    """Returns a phantom as a frame. With no `mes`, successive indices go through the grades."""
    return Frame(draw_phantom(index, (0, 2, 3, 1)[index % 4] if mes is None else mes).frame)


def _blend(image: np.ndarray, colour: tuple[int, int, int], alpha: np.ndarray) -> np.ndarray:
    return image + (np.array(colour, np.float32) - image) * alpha[..., None]


def _vessels(rng: np.random.Generator) -> np.ndarray:
    canvas = np.zeros((SIDE, SIDE), np.uint8)
    for _ in range(70):
        heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.5, 14).cumsum()
        path = rng.uniform(0, SIDE, 2) + 4 * np.stack([np.cos(heading), np.sin(heading)], 1).cumsum(0)
        cv2.polylines(canvas, [path.astype(np.int32)], False, int(rng.integers(90, 255)), 1, cv2.LINE_AA)
    return cv2.GaussianBlur(canvas, (0, 0), 0.8).astype(np.float32) / 255


def _lesions(rng: np.random.Generator, mes: int, x: np.ndarray, y: np.ndarray, lumen: np.ndarray) -> np.ndarray:
    """Soft-edged patches on the wall, clear of the lumen: from 0 to 1."""
    lesions = np.zeros_like(x)
    for _ in range(int(rng.integers(1, 3)) if mes >= 2 else 0):
        spots = rng.uniform(0.2, 0.8, (4, 2))
        centre = spots[np.linalg.norm(spots - lumen, axis=1).argmax()]
        distance = np.hypot(x - centre[0], y - centre[1]) * (1 + 0.15 * smooth_noise(rng, 8))
        lesions = np.maximum(lesions, (0.5 + 14 * (rng.uniform(0.16, 0.27) - distance)).clip(0, 1))
    return lesions


def phantom_benchmark_frame() -> Frame:
    """Returns a phantom at PAL size, as a capture card would give it."""
    return Frame(np.asarray(Image.fromarray(draw_phantom(0, 2).frame).resize((720, 576))))
