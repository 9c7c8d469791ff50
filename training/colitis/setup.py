"""What a colitis model takes from its data before training: its heads, a histogram, and its features' statistics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn
from torch.optim.swa_utils import update_bn

from ...calibration.dataset import Sample
from ...engine.errors import InputError
from ...engine.families.colitis.pipeline import UNUSABLE_VIEWS, USABLE
from ...engine.families.colitis.preprocessing import lab_histogram, prepare
from ...engine.families.colitis.text.observed import LESIONS, LEVELS
from ...engine.frames import read_frame
from ...models.colitis.dual import DualBranch
from ...models.colitis.encoder import field_share
from ...models.colitis.lux import Lux
from ...models.config import ColitisConfig, Config
from ..phase import autocast
from ..recipes.fields import Recipe
from .batches import Epoch

_STATISTICS_FRAMES = 160  # enough for a mean and a spread
LESION_PRIOR = -2.5  # the logit of a cell's chance of being a lesion


def configure(recipe: Recipe, samples: Sequence[Sample], earlier: Config | None) -> Any:
    """Returns the recipe's model, with the heads that the samples can teach, or those of an earlier checkpoint."""
    config, heads = recipe.model, _heads(samples)
    histogram = config.preprocessing.histogram
    if isinstance(earlier, ColitisConfig):
        if missing := [name for name in heads["findings"] if name not in earlier.findings]:
            raise InputError(
                f"The checkpoint to start from has no head for {missing[0]}; train afresh, or without readings.csv."
            )
        heads = {name: getattr(earlier, name) for name in heads}
        histogram = earlier.preprocessing.histogram or histogram
    elif recipe.match_histogram:
        histogram = _histogram(config, [sample for sample in samples if sample.usable])
    try:
        return replace(config, preprocessing=replace(config.preprocessing, histogram=histogram), **heads)
    except ValueError as error:
        raise InputError(f"The recipe's model does not suit this data: {error}.") from None


def at_size(config: ColitisConfig, size: int) -> ColitisConfig:
    """Returns the configuration of the same network for a smaller input."""
    step = 32 * config.backbone.last_stride
    if size % step or size > config.preprocessing.size:
        raise InputError(f"Each of `sizes` must be a multiple of {step} up to the model's size, and {size} is not.")
    return replace(config, preprocessing=replace(config.preprocessing, size=size, grid=2 * size // step))


def _heads(samples: Sequence[Sample]) -> dict[str, Any]:
    usable, seen = [sample for sample in samples if sample.usable], {sample.view for sample in samples}
    unusable = [view for view in UNUSABLE_VIEWS if view in seen]
    if unusable and USABLE not in seen:
        raise InputError(f"Some frames' view is {unusable[0]}, and none is `{USABLE}`; mark the usable ones too.")
    return {
        "findings": tuple(name for name in LEVELS if any(sample.levels(name) for sample in usable)),
        "lesions": tuple(k for k in LESIONS if any(p.boxes or p.mask for sample in usable for p in sample.places(k))),
        "views": (USABLE, *unusable) if unusable else (),
        "null_region": True,
    }


def _histogram(config: ColitisConfig, samples: Sequence[Sample]) -> list[list[float]]:
    plain = replace(config.preprocessing, histogram=None, clahe=None, gamma=1.0)
    middling = [sample for sample in samples if {1, 2} & set(sample.mes)] or samples
    return np.mean([lab_histogram(prepare(read_frame(s.file), plain).image) for s in _subsample(middling)], 0).tolist()


@torch.no_grad()
def fit_statistics(model: Lux | DualBranch, samples: Sequence[Sample], batch_norms: bool) -> None:
    """Standardises a fresh encoder's features on the samples, and starts its heads from zero.

    With `batch_norms`, the backbone's own statistics are fitted first, since training is about to replace them.
    """
    encoder, subsample = model.eval().encoder, _subsample(samples)
    shuffled = [subsample[index] for index in np.random.default_rng(0).permutation(len(subsample)).tolist()]
    batches = list(Epoch(shuffled, model.config).batches(16, model.device))
    with autocast(model.device):
        if batch_norms:
            update_bn((encoder.pixels.normalise(batch.image, torch.float32) for batch in batches), encoder.backbone)
        pooled = [((x := encoder.features(b.image)).mul(field_share(b.field)).sum(1), x.amax(1)) for b in batches]
    means, peaks = (torch.cat(column) for column in zip(*pooled, strict=True))
    spread = means.std(0)
    encoder.centre.copy_(means.mean(0))
    # The floor holds down channels that barely fire. A cell varies about 4 times as much as a frame's mean.
    if model.config.backbone.pretrained:
        encoder.gain.copy_(0.25 / (spread + 0.1 * spread.mean()))
    if encoder.peaks:
        encoder.peaks.centre.copy_((peaks.mean(0) - encoder.centre) * encoder.gain)
    for name, layer in encoder.named_modules():
        if isinstance(layer, nn.Linear) and name.partition(".")[0].endswith("head"):
            layer.weight.zero_()
    if encoder.lesion_head:
        encoder.lesion_head.bias.fill_(LESION_PRIOR)


@torch.no_grad()
def match_prevalence(model: Lux | DualBranch, samples: Sequence[Sample]) -> None:
    """Shifts each logit of the findings that have no place, until each level is as common as the readers found it.

    A head that learnt from augmented frames leans one way on plain ones, and kappa suffers where a level is rare.
    """
    encoder, read = model.eval().encoder, [sample for sample in samples if sample.readings]
    if not encoder.finding_head:
        return
    with autocast(model.device):
        pairs = [
            (encoder(b.image, b.field).finding_logits, b.findings)
            for b in Epoch(read, model.config).batches(8, model.device)
        ]
    logits, shares = (torch.cat(column).flatten(1).T for column in zip(*pairs, strict=True))
    for index, (found, share) in enumerate(zip(logits, shares, strict=True)):
        known = share >= 0
        if model.config.findings[index // 2] not in LESIONS and 0 < share[known].mean() < 1:
            encoder.finding_head.bias[index] -= found[known].quantile(1 - share[known].mean())


def _subsample(samples: Sequence[Sample]) -> Sequence[Sample]:
    return samples[:: math.ceil(len(samples) / _STATISTICS_FRAMES)]
