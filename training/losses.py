"""The terms of the objectives. Each skips the rows that lack its label."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100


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


def alignment_loss(scores: Tensor, mass: Tensor, targets: Tensor) -> Tensor:
    """KL(token-to-lesion alignment || the regions' shares of the heat), averaged over tokens."""
    prior = (mass / mass.sum(1, keepdim=True).clamp(min=1e-6)).clamp(min=1e-6).detach()
    log_alignment = scores.log_softmax(2)
    divergence = (log_alignment.exp() * (log_alignment - prior.log()[:, None])).sum(2)
    return _mean(divergence, (targets != IGNORED) & (mass[:, :1] > 0))


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return torch.where(counted, values, 0).sum() / counted.sum().clamp(min=1)
