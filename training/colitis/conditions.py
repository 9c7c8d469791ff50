"""What a decoder is conditioned on in training, a grade, findings and maps, and the captions that say so."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...engine.families.colitis.text.descriptions import describe
from ...models.colitis.encoder import Encoding, Grader
from ...models.colitis.heads import levels_of
from ...models.config import ColitisConfig
from ..recipes.fields import Phase
from .batches import Batch
from .text.templates import template_caption

_EMPTY_MAPS = 0.08  # Grad-CAM's maps are seldom empty, and the decoder must not invent a position for one


@dataclass(frozen=True)
class Conditions:
    """A row for each caption."""

    frames: list[int]  # its row of the batch
    labels: list[str]
    levels: Tensor | None  # (rows, findings)
    maps: Tensor  # (rows, maps x cells), which the regions are cut from


def draw_conditions(
    encoder: Grader, batch: Batch, encoding: Encoding, phase: Phase | None, rng: np.random.Generator
) -> Conditions:
    """Returns each frame's labels, or the heads' answers where it has none.

    With a `phase`, captions are to be written by rule, and each frame gets its `variants`. Some are then recomposed,
    as in LGSE's second stage: a decoder that had met only the data's usual combinations would write those, and not
    the ulcer that the heads found in a frame of MES 1.
    """
    config, device = encoder.config, batch.image.device
    frames = np.repeat(np.arange(len(batch.samples)), phase.variants if phase else 1).tolist()
    recomposed = np.flatnonzero(rng.random(len(frames)) < (phase.recomposed if phase else 0)).tolist()

    def or_random(values: Tensor, count: int) -> Tensor:
        values = values[frames]
        values[recomposed] = torch.from_numpy(rng.integers(count, size=values[recomposed].shape)).to(device)
        return values

    grades = torch.where(batch.target.sum(1) > 0, batch.target.argmax(1), encoding.grade_logits.argmax(1))
    labels = [config.labels[grade] for grade in or_random(grades, len(config.labels)).tolist()]
    levels, maps = None, encoding.heat.detach()[frames]
    if encoding.finding_logits is not None:
        # Where readers differ, either may be followed.
        read = (batch.findings > torch.rand_like(batch.findings[:, :, :1])).sum(2)
        levels = or_random(torch.where(batch.findings[:, :, 0] >= 0, read, levels_of(encoding.finding_logits)), 3)
    if encoding.lesion_logits is not None and levels is not None:
        maps = encoder.lesion_maps(encoding.lesion_logits.detach()[frames], batch.field[frames], levels)
    elif phase:
        maps = maps * (torch.rand_like(maps[:, :1]) > _EMPTY_MAPS)
    planes = maps.unflatten(1, (config.maps, config.preprocessing.grid, -1))
    for row in recomposed:
        for plane in planes[row]:
            plane.copy_(plane.roll(rng.integers(len(plane), size=2).tolist(), (0, 1)))
    return Conditions(frames, labels, levels, planes.flatten(1))


def write_captions(
    config: ColitisConfig, conditions: Conditions, zone: Tensor, mass: Tensor, rng: np.random.Generator
) -> list[str]:
    """Returns each row's caption, given the zones and masses of the nodes that its maps gave."""
    if conditions.levels is None:
        rows = zip(conditions.labels, zone, mass, strict=True)
        return [template_caption(label, zones[masses > 0].tolist()) for label, zones, masses in rows]
    heaviest = zone[:, :: zone.shape[1] // config.maps].tolist()
    return [
        describe(
            label, dict(zip(config.findings, levels, strict=True)), dict(zip(config.lesions, zones, strict=False)), rng
        )
        for label, levels, zones in zip(conditions.labels, conditions.levels.tolist(), heaviest, strict=True)
    ]
