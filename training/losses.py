"""The terms of the objectives. Each skips the rows that lack its label."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
_MAP_WEIGHT = 6  # most cells are plainly no lesion, so their mean cross-entropy is small beside Dice


def grade_loss(logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy on soft labels, each row weighted by its grade."""
    losses = F.cross_entropy(logits, target, reduction="none")
    return (losses * (target * weights).sum(1)).sum() / target.sum().clamp(min=1)


def localisation_loss(heat: Tensor, mask: Tensor) -> Tensor:
    """Eq. 4, the soft Dice loss. A normalised map always peaks, so an empty mask teaches it nothing."""
    return _mean(1 - dice(heat, mask, 0), mask.sum(1) > 0)


def dice(predicted: Tensor, truth: Tensor, slack: float = 1.0) -> Tensor:
    """For each row. The slack makes two empty maps agree."""
    both, either = (predicted * truth).flatten(1).sum(1), (predicted + truth).flatten(1).sum(1)
    return (2 * both + slack) / (either + slack).clamp(min=1e-6)


def caption_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=smoothing)
    return _mean(losses, targets.flatten() != IGNORED)


def ordinal_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Binary cross-entropy of cumulative logits against soft targets, which are negative where there is none."""
    return _mean(F.binary_cross_entropy_with_logits(logits, target.clamp(min=0), reduction="none"), target >= 0)


def view_loss(logits: Tensor, target: Tensor) -> Tensor:
    return _mean(F.cross_entropy(logits, target, reduction="none", label_smoothing=0.02), target != IGNORED)


def lesion_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Eq. 4 for each kind's map (batch, kinds, cells), with cross-entropy, which also learns from an empty one."""
    logits, target = logits.flatten(0, 1), target.flatten(0, 1)
    return _MAP_WEIGHT * ordinal_loss(logits, target) + localisation_loss(logits.sigmoid(), target.clamp(min=0))


def alignment_loss(scores: Tensor, prior: Tensor) -> Tensor:
    """The cross-entropy of each token's alignment (batch, tokens, keys) with its prior, where that is not all zero.

    Every token weighs alike. A token is aligned before it is chosen, so where wordings fork, favouring the few words
    that have a region would give one to the `There` of another wording.
    """
    return _mean(-(prior * scores.log_softmax(2).clamp(min=-1e4)).sum(2), prior.sum(2) > 0)


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return torch.where(counted, values, 0).sum() / counted.sum().clamp(min=1)
