"""IVUS frames, real or simulated, as PlaqueCap's training examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ...calibration.dataset import Sample
from ...engine.errors import InputError
from ...engine.families.ivus.crop import crop_ivus
from ...engine.families.ivus.masks import read_mask
from ...engine.families.ivus.vessel import LUMEN, WALL, find_plaques, prompt_of
from ...engine.frames import read_frame
from ...engine.io.pixels import resize
from ..augment import other_console
from ..task import Seed
from .captions import plaque_caption
from .simulator import simulate

FIRST_SEED = 2**32  # simulated frames below it are for tests, calibration and the demo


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

    def __getitem__(self, index: int) -> Example:
        sample, drawn = self.samples[index], None
        if isinstance(sample, int):
            # A frame for captions, which goes through SAM, is worth more with two plaques.
            drawn = simulate(sample, None if self.seed else 1 + (sample % 3 > 0))
            frame, mask, scale = drawn.frame, drawn.mask, drawn.mm_per_pixel if sample % 2 else None
        else:
            assert sample.mask
            frame, scale = read_frame(sample.file), sample.mm_per_pixel
            mask = read_mask(sample.mask, frame.shape)
            if self.lumen and not (mask == LUMEN).any():
                raise InputError(f"{sample.mask} marks no lumen; for binary plaque masks set segmenter.lumen = false.")
        if self.seed:
            frame, mask = _vary(frame, mask, np.random.default_rng([*self.seed, index]), real=drawn is None)
        crop = crop_ivus(frame, self.size)
        left, top, right, bottom = crop.box
        mask = mask[top:bottom, left:right]
        plaques = [] if self.seed and self.lumen else find_plaques(mask, scale, (mask.shape[1] / 2, len(mask) / 2))
        if not self.lumen:
            mask = sum((plaque.pixels for plaque in plaques), np.zeros_like(mask))
        if drawn:
            lesions = [drawn.lesion_of(plaque, crop.box) for plaque in plaques]
            texts = [
                plaque_caption(x.echo, x.shadow, p.arc) if x else "" for x, p in zip(lesions, plaques, strict=True)
            ]
        else:  # augmenting may join or part plaques, and is for the segmenter alone
            texts = [] if self.seed else sample.captions_of(len(plaques))  # type: ignore[union-attr]
        parts = (mask > 0, mask == LUMEN, mask == WALL)
        target = np.stack([resize(part.view(np.uint8) * np.uint8(255), self.size // 2) for part in parts])
        pairs = zip(plaques, texts, strict=False)
        return Example(crop.image, target, [(*prompt_of(p.pixels, self.size), text) for p, text in pairs if text])


def _vary(frame: np.ndarray, mask: np.ndarray, rng: np.random.Generator, real: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frame and mask, sometimes with a margin. A real frame is also rotated and given another gain."""
    if real:
        left, top, right, bottom = crop_ivus(frame, 32).box
        frame, mask = frame[top:bottom, left:right], mask[top:bottom, left:right]
        height, width = mask.shape
        turn = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(0, 360), rng.uniform(0.9, 1.2))
        flip = np.s_[:, :: rng.choice([-1, 1])]
        frame = cv2.warpAffine(frame[flip], turn, (width, height))
        mask = cv2.warpAffine(mask[flip], turn, (width, height), flags=cv2.INTER_NEAREST)
        frame = other_console(frame, rng)
    if rng.random() < 0.25:
        a, b, c, d = rng.integers(0, 1 + len(mask) // 14, 4).tolist()
        frame, mask = (cv2.copyMakeBorder(x, a, b, c, d, cv2.BORDER_CONSTANT) for x in (frame, mask))
    return frame, mask
