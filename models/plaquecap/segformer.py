"""PlaqueCap's segmenter: a SegFormer on a grey picture."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import SegmenterConfig
from ..layers.attention import Norm, attend, join_heads, split_heads


def _convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """On a map that is stored (batch, height, width, channels)."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Block(nn.Module):
    """Efficient self-attention, then Mix-FFN."""

    def __init__(self, width: int, heads: int, reduction: int, expansion: int) -> None:
        super().__init__()
        self.heads, hidden = heads, expansion * width
        self.attention_norm, self.feed_norm = Norm(width), Norm(width)
        self.query, self.kv, self.mixed = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.shrink = nn.Conv2d(width, width, reduction, reduction) if reduction > 1 else None
        self.shrunk_norm = Norm(width) if reduction > 1 else None
        self.feed_in, self.feed_out = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.local = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)

    def forward(self, x: Tensor) -> Tensor:
        y = seen = self.attention_norm.into(x, self.query)
        if self.shrink and self.shrunk_norm:
            seen = self.shrunk_norm.into(_convolve(self.shrink, y), self.kv)
        q = split_heads(self.query(y.flatten(1, 2)), self.heads)
        k, v = split_heads(self.kv(seen.flatten(1, 2)), 2 * self.heads).chunk(2, 1)
        x = x + self.mixed(join_heads(attend(q, k * q.shape[3] ** -0.5, v))).unflatten(1, x.shape[1:3])
        return x + self.feed_out(F.gelu(_convolve(self.local, self.feed_in(self.feed_norm.into(x, self.feed_in)))))


class Level(nn.Module):
    def __init__(self, inputs: int, config: SegmenterConfig, index: int) -> None:
        super().__init__()
        width = config.widths[index]
        self.patches = nn.Conv2d(inputs, width, *((3, 2, 1) if index else (7, 4, 3)))
        self.patch_norm, self.norm = Norm(width), Norm(width)
        shape = (width, config.heads[index], config.reductions[index], config.expansions[index])
        self.blocks = nn.Sequential(*(Block(*shape) for _ in range(config.depths[index])))
        self.unify = nn.Linear(width, config.decoder_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm.into(self.blocks(self.patch_norm(_convolve(self.patches, x).float())), self.unify)


class Segmenter(nn.Module):
    place: Tensor
    mean: Tensor
    gain: Tensor

    def __init__(self, config: SegmenterConfig, size: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(Level(n, config, i) for i, n in enumerate((3, *config.widths[:3])))
        self.pretrained = bool(config.pretrained)  # and so as Transformers has it, with a class for the background
        self.classify = nn.Linear(config.decoder_width, (2 if config.lumen else 1) + self.pretrained)
        self.register_buffer("mean", 255 * torch.tensor(config.mean), persistent=False)
        self.register_buffer("gain", 1 / (255 * torch.tensor(config.std)), persistent=False)
        # A grey picture leaves two channels free. They say where the catheter is, which shadows point away from.
        steps = torch.linspace(-1, 1, size)
        self.register_buffer("place", torch.stack(torch.meshgrid(steps, steps, indexing="ij"), 2), persistent=False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 (batch, size, size) to logits (batch, size / 4, size / 4, classes) and the suitability descriptor.

        The classes are vessel and lumen, or plaque alone.
        """
        grey = image.float()[..., None]
        if self.pretrained:
            x = (grey - self.mean) * self.gain
        else:
            x = torch.cat([(grey - 80) / 60, self.place.expand(image.shape[0], -1, -1, -1)], 3)
        x, maps = x.to(self.classify.weight.dtype), []
        for level in self.levels:
            x = level(x)
            maps.append(x)
        logits = self.classify(self._fused(maps).relu()).float()
        return _binary(logits) if self.pretrained else logits, maps[1].float().mean((1, 2))

    def _fused(self, maps: list[Tensor]) -> Tensor:
        """Eqs. 1 to 3. A linear map of joined maps is a sum of linear maps of each, which is far cheaper."""
        unified = (level.unify(x) for level, x in zip(self.levels[::-1], maps[::-1], strict=True))  # type: ignore[operator]
        if self.pretrained:
            *coarser, total = unified
            for x, factor in zip(coarser, (8, 4, 2), strict=True):
                total = total + _enlarged(x, factor)
            return total
        total = next(unified)
        for _ in maps[1:]:  # enlarging the running sum is cheaper still
            total = _enlarged(total, 2) + next(unified)
        return total


def _enlarged(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(x.permute(0, 3, 1, 2), scale_factor=float(factor), mode="bilinear").permute(0, 2, 3, 1)


def _binary(logits: Tensor) -> Tensor:
    """Takes a softmax's logits, of the background first. Returns logits that are positive where its argmax is."""
    if logits.shape[3] == 2:
        return logits[..., 1:] - logits[..., :1]
    background, wall, lumen = logits.split(1, 3)
    return torch.cat([torch.maximum(wall, lumen) - background, lumen - torch.maximum(background, wall)], 3)
