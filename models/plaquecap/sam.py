"""Segment Anything's image encoder and prompt encoder, at any input size that is a multiple of 16."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import IMAGENET_MEAN, IMAGENET_STD, SamConfig
from ..layers.attention import Norm, attend, join_heads, split_heads

PATCH = 16
_MASK_CHANNELS = (1, 4, 16)


class Layer(nn.Module):
    offsets: Tensor

    def __init__(self, config: SamConfig, window: int) -> None:
        super().__init__()
        width, self.heads, self.window = config.width, config.heads, window
        self.attention_norm, self.feed_norm = Norm(width, 1e-6), Norm(width, 1e-6)
        self.qkv, self.mixed = nn.Linear(width, 3 * width), nn.Linear(width, width)
        hidden = config.feed_forward or 4 * width
        self.feed_in, self.feed_out = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.rows, self.columns = (
            nn.Parameter(0.02 * torch.randn(2 * window - 1, width // self.heads)) for _ in range(2)
        )
        steps = torch.arange(window)
        self.register_buffer("offsets", steps[:, None] - steps + window - 1, persistent=False)

    def forward(self, x: Tensor, side: int) -> Tensor:
        """x is (batch, side x side, width)."""
        y, window = self.attention_norm.into(x, self.qkv), self.window
        if window == side:
            y = self._attend(y)
        else:
            count = -(-side // window)
            y = F.pad(y.unflatten(1, (side, side)), (0, 0, *(0, count * window - side) * 2))
            y = y.reshape(-1, count, window, count, window, y.shape[3]).transpose(2, 3)
            y = self._attend(y.reshape(-1, window * window, y.shape[5])).reshape(y.shape).transpose(2, 3)
            y = y.flatten(1, 2).flatten(2, 3)[:, :side, :side].flatten(1, 2)
        x = x + y
        return x + self.feed_out(F.gelu(self.feed_in(self.feed_norm.into(x, self.feed_in))))

    def _attend(self, x: Tensor) -> Tensor:
        q, k, v = split_heads(self.qkv(x), 3 * self.heads).chunk(3, 1)
        window = self.window
        # Each query's scores for the keys' rows and for their columns: SAM's decomposed relative positions.
        grid = q.unflatten(2, (window, window))
        rows = grid @ self.rows[self.offsets].transpose(1, 2).to(q.dtype)
        columns = (grid.transpose(2, 3) @ self.columns[self.offsets].transpose(1, 2).to(q.dtype)).transpose(2, 3)
        # Joined to the queries, and met by each key's row and column, they need no matrix of biases.
        eye = torch.eye(window, dtype=q.dtype, device=q.device)
        key_positions = torch.cat([eye[:, None].expand(-1, window, -1), eye[None].expand(window, -1, -1)], 2).flatten(
            0, 1
        )
        q = torch.cat([q * q.shape[3] ** -0.5, rows.flatten(2, 3), columns.flatten(2, 3)], 3)
        k = torch.cat([k, key_positions.expand(*k.shape[:2], -1, -1)], 3)
        return self.mixed(join_heads(attend(q, k, v)))


class ImageEncoder(nn.Module):
    pixel_mean: Tensor
    pixel_gain: Tensor

    def __init__(self, config: SamConfig, size: int) -> None:
        super().__init__()
        self.side = side = size // PATCH
        self.patches = nn.Linear(3 * PATCH**2, config.width)
        self.place = nn.Parameter(0.02 * torch.randn(side * side, config.width))
        windows = (side if index in config.global_layers else config.window for index in range(config.layers))
        self.layers = nn.ModuleList(Layer(config, window) for window in windows)
        self.narrow = nn.Linear(config.width, config.channels, bias=False)
        self.blend = nn.Conv2d(config.channels, config.channels, 3, padding=1, bias=False)
        self.narrow_norm, self.blend_norm = Norm(config.channels, 1e-6), Norm(config.channels, 1e-6)
        mean, std = (255 * torch.tensor(x)[:, None] for x in (IMAGENET_MEAN, IMAGENET_STD))
        self.register_buffer("pixel_mean", mean, persistent=False)
        self.register_buffer("pixel_gain", 1 / std, persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        """A grey uint8 (batch, size, size) to image tokens (batch, side x side, channels)."""
        side, dtype = self.side, self.patches.weight.dtype
        cut = image.float().reshape(-1, side, PATCH, side, PATCH).transpose(2, 3).reshape(-1, side**2, 1, PATCH**2)
        x = self.patches(((cut - self.pixel_mean) * self.pixel_gain).flatten(2).to(dtype)).float() + self.place
        for layer in self.layers:
            x = layer(x, side)
        x = self.narrow_norm.into(self.narrow(x.to(dtype)), self.blend).unflatten(1, (side, side))
        return self.blend_norm(self.blend(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2).float())


class PromptEncoder(nn.Module):
    """For a box and a mask. Each of its 2x2 convolutions of stride 2 is written as a linear map of patches."""

    frequencies: Tensor

    def __init__(self, config: SamConfig, size: int) -> None:
        super().__init__()
        self.size = size
        self.corners = nn.Parameter(torch.randn(2, config.channels))
        self.register_buffer("frequencies", torch.randn(2, config.channels // 2))
        self.halve = nn.ModuleList(nn.Linear(4 * a, b) for a, b in pairwise(_MASK_CHANNELS))
        self.norms = nn.ModuleList(Norm(channels, 1e-6) for channels in _MASK_CHANNELS[1:])
        self.widen = nn.Linear(_MASK_CHANNELS[-1], config.channels)

    def forward(self, box: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A box (batch, 4) in the input's pixels and a mask (batch, size / 4, size / 4) to their tokens."""
        x = logits[..., None]
        for halve, norm in zip(self.halve, self.norms, strict=True):
            patches = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 5, 2, 4).flatten(3)
            x = F.gelu(norm(halve(patches.to(self.widen.weight.dtype)).float()))
        dense = self.widen(x.flatten(1, 2).to(self.widen.weight.dtype)).float()
        return self.encode((box.unflatten(1, (2, 2)) + 0.5) / self.size) + self.corners, dense

    def encode(self, points: Tensor) -> Tensor:
        """Fourier features of (x, y) from 0 to 1. No matmul, since an angle in fp16 would be too coarse."""
        angles = 2 * math.pi * ((2 * points - 1)[..., None] * self.frequencies).sum(-2)
        return torch.cat([angles.sin(), angles.cos()], -1)

    def grid(self) -> Tensor:
        """Returns the position encoding of each image token's centre."""
        side = self.size // PATCH
        steps = (torch.arange(side, device=self.corners.device) + 0.5) / side
        return self.encode(torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2).flatten(0, 1))
