"""A ResNet with CBAM after any of its stages."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..config import BackboneConfig


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.normalization: nn.Module = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))

    def fold(self) -> None:
        if isinstance(self.normalization, nn.BatchNorm2d):
            self.convolution = fuse_conv_bn_eval(self.convolution, self.normalization)
            self.normalization = nn.Identity()


class Block(nn.Module):
    def __init__(self, kind: str, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        bottleneck = outputs // 4
        shapes = (
            [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
            if kind == "basic"
            else [(inputs, bottleneck, 1, 1), (bottleneck, bottleneck, 3, stride), (bottleneck, outputs, 1, 1)]
        )
        self.layer = nn.ModuleList(ConvNorm(*shape) for shape in shapes)
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else ConvNorm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layer
        y = x
        for layer in inner:
            y = layer(y).relu_()
        return (last(y) + self.shortcut(x)).relu_()


class Cbam(nn.Module):
    """Eq. 1. Each attention gate is twice a sigmoid and starts at 1, so pretrained features pass unchanged at first."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, max(channels // reduction, 1), bias=False)
        self.excite = nn.Linear(self.squeeze.out_features, channels, bias=False)
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)
        nn.init.zeros_(self.excite.weight)
        nn.init.zeros_(self.spatial.weight)

    def forward(self, x: Tensor) -> Tensor:
        # Channels last, as training and int8 inference store the map, so that neither copies it.
        x = x.permute(0, 2, 3, 1)
        hidden = self.squeeze(x.mean((1, 2))).relu() + self.squeeze(peak(x.flatten(1, 2), 1)).relu()
        x = x * (2 * self.excite(hidden).sigmoid())[:, None, None]
        summary = torch.stack([x.mean(3), peak(x, 3)], 1)
        return (x * (2 * self.spatial(summary).sigmoid()).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def peak(x: Tensor, dim: int) -> Tensor:
    """`amax` is the faster forward, and `max` by far the faster backward."""
    return x.max(dim).values if x.requires_grad else x.amax(dim)


class Backbone(nn.Module):
    def __init__(self, config: BackboneConfig, attended: tuple[int, ...] = (0, 1, 2, 3)) -> None:
        super().__init__()
        self.stem = ConvNorm(3, config.stem, 7, 2)
        self.stages = nn.ModuleList()
        inputs = config.stem
        for width, depth, stride in zip(config.widths, config.depths, (1, 2, 2, config.last_stride), strict=True):
            rest = (Block(config.block, width, width, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(Block(config.block, inputs, width, stride), *rest))
            inputs = width
        self.attention = nn.ModuleList(
            Cbam(width, config.reduction) if index in attended else nn.Identity()
            for index, width in enumerate(config.widths)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        """A normalised image to the maps of conv3_x, conv4_x and conv5_x."""
        x = F.max_pool2d(self.stem(x).relu_(), 3, 2, 1)
        maps = []
        for stage, attention in zip(self.stages, self.attention, strict=True):
            x = attention(stage(x))
            maps.append(x)
        return maps[1:]
