"""LUX's visual encoder: the fused features, the grade and its Grad-CAM map."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import LuxConfig
from .resnet import Backbone

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Encoding(NamedTuple):
    visual: Tensor  # (batch, cells, width)
    grade_logits: Tensor  # (batch, labels)
    heat: Tensor  # (batch, cells), from 0 to 1
    descriptor: Tensor  # (batch, channels), for the suitability gate


class GradeHead(nn.Module):
    """Each cell's evidence for each grade. A logit is its mean over the field, plus `bias`."""

    slopes: Tensor

    def __init__(self, channels: int, labels: int, ordinal: bool) -> None:
        super().__init__()
        self.score = nn.Linear(channels, 1 if ordinal else labels, bias=False)
        # An adjacent-category logit model. The quarter, which softmax ignores, gives a middle grade a map.
        steps = torch.arange(labels) - (labels - 1) / 2
        self.register_buffer("slopes", steps + 0.25 if ordinal else torch.ones(labels), persistent=False)
        self.bias = nn.Parameter(-1.5 * steps**2 * ordinal)

    def forward(self, features: Tensor) -> Tensor:
        return self.score(features).float() * self.slopes


class Encoder(nn.Module):
    pixel_mean: Tensor
    pixel_gain: Tensor
    centre: Tensor
    gain: Tensor

    def __init__(self, config: LuxConfig) -> None:
        super().__init__()
        self.grid, self.descriptor_size = config.preprocessing.grid, config.backbone.widths[1]
        channels, width, rank = sum(config.backbone.widths[1:]), config.decoder.width, config.fusion_rank
        self.backbone = Backbone(config.backbone)
        self.head = GradeHead(channels, len(config.labels), config.ordinal_head)
        self.fusion = (  # eq. 2: a 1x1 convolution is a linear map of each cell
            nn.Sequential(nn.Linear(channels, rank, bias=False), nn.Linear(rank, width, bias=False))
            if rank
            else nn.Linear(channels, width, bias=False)
        )
        # Tiled to a row of pixels: broadcasting along an axis of 3 is ten times slower.
        mean, std = (255 * torch.tensor(x).repeat(config.preprocessing.size) for x in (IMAGENET_MEAN, IMAGENET_STD))
        self.register_buffer("pixel_mean", mean, persistent=False)
        self.register_buffer("pixel_gain", 1 / std, persistent=False)
        # Training sets these from the data, so that the three scales weigh alike.
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("gain", torch.ones(channels))

    def forward(self, image: Tensor, field: Tensor, grade: Tensor | None = None) -> Encoding:
        """image: uint8 (batch, size, size, 3). field: (batch, cells).

        The map explains each row's `grade`, or the likeliest one where that is absent or -1.
        """
        features = self.features(image)
        share = field_share(field)
        evidence = self.head(features)  # (batch, cells, labels)
        logits = (evidence * share).sum(1) + self.head.bias
        top = logits.argmax(1)
        heat = grad_cam(evidence * share, top if grade is None else torch.where(grade >= 0, grade, top))
        # Of the three scales, conv3_x best tells another scope's mucosa from a photograph.
        descriptor = (features[:, :, : self.descriptor_size] * share).sum(1)
        return Encoding(self.fusion(features), logits, heat, descriptor)

    def features(self, image: Tensor) -> Tensor:
        """The three scales, pooled to the grid, joined and standardised: (batch, cells, channels)."""
        dtype = self.head.score.weight.dtype
        rows = (image.float().flatten(2) - self.pixel_mean) * self.pixel_gain
        x = rows.to(dtype).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)
        maps = [m if m.shape[2] == self.grid else F.avg_pool2d(m, m.shape[2] // self.grid) for m in self.backbone(x)]
        cells = torch.cat([m.permute(0, 2, 3, 1) for m in maps], 3).flatten(1, 2)
        return ((cells - self.centre) * self.gain).to(dtype)


def field_share(field: Tensor) -> Tensor:
    """Weights (batch, cells, 1) for a mean over the field, so that borders and insets count for nothing."""
    return (field / field.sum(1, keepdim=True).clamp(min=1e-6))[:, :, None]


def grad_cam(evidence: Tensor, grade: Tensor) -> Tensor:
    """Eq. 3, scaled to a peak of 1.

    The head is linear in pooled features, so its weights are the gradients up to a scale, and
    `evidence` (batch, cells, labels), the head applied to each cell, needs no backward pass.
    """
    chosen = grade[:, None, None] == torch.arange(evidence.shape[2], device=grade.device)
    heat = (evidence * chosen).sum(2).relu()
    return heat / heat.amax(1, keepdim=True).clamp(min=1e-12)
