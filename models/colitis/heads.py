"""The heads on a colitis encoder's features, and the codes that tell a decoder what they found."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.resnet import peak
from ..layers.t5 import MEMORY_GAIN

PEAK_GAIN = 0.2  # makes a channel's peak vary from frame to frame about as much as its mean


class PeakPooling(nn.Module):
    """Each channel's highest value over the cells. A small lesion shows there, and hardly in the mean."""

    centre: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))  # training sets it from the data

    def forward(self, features: Tensor) -> Tensor:
        return (peak(features, 1).float() - self.centre) * PEAK_GAIN


class GradeHead(nn.Module):
    """A linear function of the features' means over the field, and with `peaks` of their peaks too."""

    slopes: Tensor

    def __init__(self, channels: int, labels: int, ordinal: bool, peaks: bool) -> None:
        super().__init__()
        self.score = nn.Linear(channels, 1 if ordinal else labels, bias=False)
        self.peak_score = nn.Linear(channels, self.score.out_features, bias=False) if peaks else None
        # An adjacent-category logit model. The quarter, which softmax ignores, gives a middle grade a map.
        steps = torch.arange(labels) - (labels - 1) / 2
        self.register_buffer("slopes", steps + 0.25 if ordinal else torch.ones(labels), persistent=False)
        self.bias = nn.Parameter(-1.5 * steps**2 if ordinal else torch.zeros(labels))

    def forward(self, features: Tensor, share: Tensor, peaks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the logits, and each cell's evidence for each grade: (batch, cells, labels)."""
        evidence = self.score(features).float() * self.slopes
        logits = (evidence * share).sum(1) + self.bias
        if self.peak_score is None or peaks is None:
            return logits, evidence
        logits = logits + self.peak_score(peaks.to(features.dtype)).float() * self.slopes
        return logits, evidence + self.peak_score(features).float() * self.slopes * PEAK_GAIN


def levels_of(finding_logits: Tensor) -> Tensor:
    """Takes cumulative logits (batch, findings, 2), and returns each finding's level from 0 to 2."""
    above = (finding_logits > 0).float()
    return (above[:, :, 0] * (1 + above[:, :, 1])).long()


class LevelCodes(nn.Module):
    """A learnt vector for each level of each finding. Their sum is added to every visual token."""

    def __init__(self, findings: int, width: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randn(3 * findings, width) * MEMORY_GAIN)

    def forward(self, levels: Tensor) -> Tensor:
        """Takes (batch, findings) levels. Returns (batch, 1, width)."""
        rows = levels + 3 * torch.arange(levels.shape[1], device=levels.device)
        return F.embedding(rows, self.codes).sum(1, keepdim=True)
