"""Samples to augmented batches. Each draw depends only on its seed, so a resumed run sees the same data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from ...calibration.dataset import Sample
from ...calibration.evaluation.recordings import h264
from ...calibration.readings import Reading
from ...engine.families.colitis.pipeline import USABLE
from ...engine.families.colitis.preprocessing import ColitisInput, prepare
from ...engine.frames import read_frame
from ...engine.io.pixels import resize
from ...models.config import ColitisConfig
from ..augment import Augmentation, augment
from ..losses import IGNORED
from ..task import load_batches
from .phantom import draw_phantom

_MASK_SIDE = 192  # masks are moved at this size, which is ample for a map's cells
_VIDEO_LINES = 576
_MAX_LINES = 720  # a larger frame is shrunk before it is augmented, unless the network would see the difference


@dataclass(frozen=True)
class Batch:
    image: Tensor
    field: Tensor
    target: Tensor  # (batch, labels); a row of zeros has no grade
    mask: Tensor  # (batch, cells); a row of zeros has no mask or no lesion
    findings: Tensor  # (batch, findings, 2): the share of readers who gave at least levels 1 and 2, or -1 with none
    view: Tensor  # (batch,), or IGNORED
    lesions: Tensor  # (batch, lesions, cells): the readers' mean cover of each cell, or -1 where it is not known
    samples: list[Sample]

    def with_compressed_copies(self, count: int) -> "Batch":
        """Returns the batch followed by its first `count` rows again, as they would be after H.264."""
        side, copies = self.image.shape[1], []
        for image in self.image[:count].cpu().numpy():
            video = cv2.resize(image, (_VIDEO_LINES, _VIDEO_LINES), interpolation=cv2.INTER_CUBIC)
            copies.append(resize(h264(video, int(torch.randint(25, 33, ())), "veryfast"), side))
        labels = (self.field, self.target, self.mask, self.findings, self.view, self.lesions)
        image = torch.cat([self.image, torch.from_numpy(np.stack(copies)).to(self.image.device)])
        repeated = (torch.cat([tensor, tensor[:count]]) for tensor in labels)
        return Batch(image, *repeated, self.samples + self.samples[:count])  # type: ignore[call-arg, arg-type]


@dataclass(frozen=True)
class Epoch:
    """One pass over the samples. `None` among them stands for a fresh phantom."""

    samples: Sequence[Sample | None]
    config: ColitisConfig
    augmentation: Augmentation | None = None
    seed: tuple[int, ...] = (0,)

    def batches(self, size: int, device: torch.device) -> Iterator[Batch]:
        count = len(self.samples)
        order = np.random.default_rng(self.seed).permutation(count) if self.augmentation else np.arange(count)
        for examples in load_batches(self, order.tolist(), size, device):
            *arrays, samples = zip(*examples, strict=True)
            tensors = (torch.from_numpy(np.stack(rows)).to(device) for rows in arrays)
            yield Batch(*tensors, list(samples))  # type: ignore[call-arg, arg-type]

    def __getitem__(self, index: int) -> tuple[*tuple[np.ndarray, ...], Sample]:
        """Returns one row of each of a batch's fields."""
        rng, config = np.random.default_rng([*self.seed, 1, index]), self.config
        sample, frame, masks = self._read(self.samples[index], rng)
        moved: np.ndarray | None = np.dstack([_small(mask) for mask in masks])
        if self.augmentation:
            if (scale := max(_MAX_LINES, 1.4 * config.preprocessing.size) / frame.shape[0]) < 1:
                frame = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            move = sample.caption is None or self.augmentation.move_captioned
            frame, moved = augment(frame, moved, self.augmentation, rng, move)
        assert moved is not None
        prepared = prepare(frame, config.preprocessing)
        cells = np.stack([_cells(plane, frame.shape, prepared) for plane in cv2.split(moved)])
        cells[1:][[mask is None for mask in masks[1:]]] = -1
        view = np.array(config.views.index(sample.view) if sample.view in config.views else IGNORED)
        grade, findings = _grade_target(sample, config), _finding_targets(sample, config)
        return prepared.image, prepared.field.ravel(), grade, cells[0], findings, view, cells[1:], sample

    def _read(
        self, sample: Sample | None, rng: np.random.Generator
    ) -> tuple[Sample, np.ndarray, list[np.ndarray | None]]:
        """Returns a sample, its frame, and its mask followed by each kind of lesion's: from 0 to 1, or None."""
        kinds = self.config.lesions
        if sample is None:
            phantom = draw_phantom(int(rng.integers(2**32, 2**62)))  # small seeds are for tests and the demo
            readings = (Reading("", USABLE, tuple(phantom.levels.items())),)
            sample = Sample(Path("phantom"), (phantom.mes,), view=USABLE, readings=readings)
            return sample, phantom.frame, [None if kinds else phantom.mask, *[phantom.mask] * len(kinds)]
        frame = read_frame(sample.file)
        masks = [sample.read_mask(frame.shape)]
        for kind in kinds:
            drawn = [_small(place.draw(frame.shape)) / 255 for place in sample.places(kind) if sample.usable]
            masks.append(np.mean(drawn, 0) if drawn else None)
        return sample, frame, masks


def draw_samples(samples: Sequence[Sample], count: int, rng: np.random.Generator) -> list[Sample]:
    """Returns `count` of the samples at random, or all of them if that is 0 or there are no more."""
    if not 0 < count < len(samples):
        return list(samples)
    return [samples[index] for index in rng.permutation(len(samples))[:count].tolist()]


def _small(mask: np.ndarray | None) -> np.ndarray:
    if mask is None:
        return np.zeros((_MASK_SIDE, _MASK_SIDE), np.uint8)
    return cv2.resize((mask * np.uint8(255)).astype(np.uint8), (_MASK_SIDE, _MASK_SIDE))


def _cells(mask: np.ndarray, shape: tuple[int, ...], prepared: ColitisInput) -> np.ndarray:
    """Takes a small mask of a frame of `shape`, and returns the share of each of the field's cells that it covers."""
    left, top, right, bottom = np.array(prepared.box) * _MASK_SIDE / [shape[1], shape[0], shape[1], shape[0]]
    crop = mask[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]
    return (resize(crop, len(prepared.field)) / np.float32(255) * prepared.field).ravel()


def _grade_target(sample: Sample, config: ColitisConfig) -> np.ndarray:
    """A polyp is no sign of colitis, so one that the view head misses should at least not raise the grade."""
    if sample.view == "polyp" and not sample.mes:
        return np.eye(len(config.labels), dtype=np.float32)[0]
    return sample.target(config.labels) * np.float32(sample.usable)


def _finding_targets(sample: Sample, config: ColitisConfig) -> np.ndarray:
    targets = np.full((len(config.findings), 2), -1, np.float32)
    for row, finding in zip(targets, config.findings, strict=True):
        if sample.usable and (levels := sample.levels(finding)):
            row[:] = (np.array(levels)[:, None] >= [1, 2]).mean(0)
    return targets
