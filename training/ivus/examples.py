"""IVUS frames, real or simulated, as PlaqueCap's training examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ...calibration.dataset import Sample
from ...engine.errors import InputError
from ...engine.families.ivus.captions import plaque_caption
from ...engine.families.ivus.contours import close_up_share
from ...engine.families.ivus.crop import STRIDE, IvusCrop, close_up, crop_ivus
from ...engine.families.ivus.masks import read_mask
from ...engine.families.ivus.vessel import LUMEN, WALL, find_plaques
from ...engine.frames import read_frame
from ..augment import other_console
from ..task import Seed
from .simulator import simulate

FIRST_SEED = 2**32  # simulated frames below it are for tests, calibration and the demo
_CLOSE_UP_SHARE = 0.75


@dataclass(frozen=True)
class Example:
    image: np.ndarray  # uint8 (size, size)
    target: np.ndarray  # uint8 (3, size / 2, size / 2): how much of each cell is vessel, lumen and wall, to 255
    plaques: list[tuple[np.ndarray, np.ndarray, str]]  # each captioned one's box, mask prompt and caption


@dataclass(frozen=True)
class Examples:
    """An integer among the samples is a simulated frame's seed. Without `seed`, nothing is augmented."""

    samples: Sequence[Sample | int]
    size: int
    lumen: bool  # the model segments the lumen too
    seed: Seed | None = None
    close_up: float | None = None  # the margin of the close-ups that most augmented frames become

    def __getitem__(self, index: int) -> Example:
        sample, drawn = self.samples[index], None
        if isinstance(sample, int):
            # A frame for captions, which goes through SAM, needs a plaque.
            drawn = simulate(sample, None if self.seed else 1 + (sample % 5 < 2))
            frame, mask, scale = drawn.frame, drawn.mask, drawn.mm_per_pixel if sample % 2 else None
        else:
            assert sample.mask
            frame, scale = read_frame(sample.file), sample.mm_per_pixel
            mask = read_mask(sample.mask, frame.shape)
            if self.lumen and not (mask == LUMEN).any():
                raise InputError(f"{sample.mask} marks no lumen; for binary plaque masks set segmenter.lumen = false.")
        rng = np.random.default_rng([*(self.seed or ()), index])
        if self.seed:
            frame, mask = _vary(frame, mask, rng, real=drawn is None)
        crop = crop_ivus(frame, self.size)
        left, top, right, bottom = crop.box
        mask = mask[top:bottom, left:right]
        if self.seed and self.close_up and mask.any() and rng.random() < _CLOSE_UP_SHARE:
            return _close_up(crop, mask, self.close_up * rng.uniform(0.85, 1.2))
        plaques = [] if self.seed and self.lumen else find_plaques(mask, scale, crop.catheter(mask.shape))
        if not self.lumen:
            mask = sum((plaque.pixels for plaque in plaques), np.zeros_like(mask))
        if drawn:
            lesions = [drawn.lesion_of(plaque, crop.box) for plaque in plaques]
            texts = [
                plaque_caption(x.echo, x.shadow, p.arc) if x else "" for x, p in zip(lesions, plaques, strict=True)
            ]
        else:  # augmenting may join or part plaques, and is for the segmenter alone
            texts = [] if self.seed else sample.captions_of(len(plaques))  # type: ignore[union-attr]
        target = np.stack([crop.shares(part, 2) for part in _parts(mask)])
        pairs = zip(plaques, texts, strict=False)
        return Example(crop.image, target, [(*crop.prompt(p.pixels), text) for p, text in pairs if text])


def _parts(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return mask > 0, mask == LUMEN, mask == WALL


def _close_up(crop: IvusCrop, mask: np.ndarray, margin: float) -> Example:
    """Returns what the segmenter's second pass sees of that vessel."""
    fine, size = [crop.shares(part, 2 * STRIDE) for part in _parts(mask)], len(crop.image)
    reach = np.hypot(*(np.argwhere(fine[0][::STRIDE, ::STRIDE]) / 2 - crop.grid / 2).T).max(initial=0)
    share = close_up_share(reach, margin, crop.grid)
    target = np.stack([close_up(plane, share, size // 2) for plane in fine])
    return Example(close_up(crop.detail, share, size), target, [])


def _vary(frame: np.ndarray, mask: np.ndarray, rng: np.random.Generator, real: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frame and mask, sometimes cropped or padded. A real frame is also rotated."""
    if real:
        left, top, right, bottom = crop_ivus(frame, 32).box
        frame, mask = frame[top:bottom, left:right], mask[top:bottom, left:right]
        height, width = mask.shape
        turn = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(0, 360), rng.uniform(0.9, 1.2))
        flip = np.s_[:, :: rng.choice([-1, 1])]
        frame = cv2.warpAffine(frame[flip], turn, (width, height))
        mask = cv2.warpAffine(mask[flip], turn, (width, height), flags=cv2.INTER_NEAREST)
    if real or rng.random() < 0.3:
        frame = other_console(frame, rng)
    if rng.random() < 0.3 and mask.any():  # any of the edges are cut, and the vessel stays whole
        x, y, width, height = cv2.boundingRect(mask)
        room = np.array([x, y, mask.shape[1] - x - width, len(mask) - y - height])
        left, top, right, bottom = (room * rng.uniform(0, 0.95, 4) * (rng.random(4) < rng.uniform(0.3, 1.5))).astype(
            int
        )
        frame, mask = (a[top : len(a) - bottom, left : a.shape[1] - right] for a in (frame, mask))
    if rng.random() < 0.15:
        top, bottom, left, right = rng.integers(0, 1 + len(mask) // 8, 4).tolist()
        frame, mask = (cv2.copyMakeBorder(a, top, bottom, left, right, cv2.BORDER_CONSTANT) for a in (frame, mask))
    return frame, mask
