"""PlaqueCap's prompt mixer, and the Q-Former into which the lesion prompt is injected."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import QFormerConfig
from ..layers.attention import Norm, attend, join_heads, split_heads

_MIXER_HEADS = 2
_BERT_EPSILON = 1e-12


class Standardise(nn.Module):
    """Standardises channels by the training data's statistics: SAM's vary little about large offsets."""

    centre: Tensor
    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("gain", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.gain

    def fit(self, tokens: Tensor) -> None:
        """Sets the statistics from tokens (frames, tokens, channels)."""
        spread, centre = torch.std_mean(tokens.float(), (0, 1))
        self.centre.copy_(centre)
        self.gain.copy_(1 / (spread + 0.1 * spread.mean()))


class Feed(nn.Module):
    def __init__(self, width: int, hidden: int, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.norm, self.widen, self.narrow = Norm(width, epsilon), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.without_norm(self.norm.into(x, self.widen))

    def without_norm(self, x: Tensor) -> Tensor:
        return self.narrow(F.gelu(self.widen(x)))


class LesionPatches(nn.Module):
    """A token for each of SAM's, from the picture's own greys and the plaque's mask."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(7, 32, 3, 2, 1), nn.GELU(), nn.Conv2d(32, 64, 3, 2, 1), nn.GELU()),
            *(nn.Conv2d(64, 64, 3, 1, 1), nn.GELU()),
        )
        self.norm, self.widen = Norm(64), nn.Linear(64, channels)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        grey, mask = F.avg_pool2d(image.float()[:, None], 4), mask[:, None]
        # Echoes are judged against the tissue about the plaque, whatever the console's gain.
        around = F.avg_pool2d(F.max_pool2d(mask, 7, 1, 3), 3, 1, 1) * (1 - mask) * grey.square()
        relative = grey / ((around * grey).sum((2, 3), True) / around.sum((2, 3), True).clamp(min=1) + 8)
        inside = (relative * mask).sum((2, 3), True) / mask.sum((2, 3), True).clamp(min=1)
        plain, relative, inside = (grey - 100) / 50, 3 * (relative - 0.6), 5 * (inside - 0.6)
        planes = [plain, relative, 2 * mask, *(mask * x for x in (plain, relative, inside, (relative - inside).abs()))]
        x = self.layers(torch.cat(planes, 1).to(self.widen.weight.dtype))
        return self.widen(self.norm.into(x.permute(0, 2, 3, 1).flatten(1, 2), self.widen))


class Mixer(nn.Module):
    """Adds the dense prompt to the image tokens, attends to the box's, and yields a token for each image token."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        inner = channels // 4
        self.dense, self.norm, self.last_norm = Standardise(channels), Norm(channels), Norm(channels)
        self.query, self.kv = nn.Linear(channels, inner), nn.Linear(channels, 2 * inner)
        self.mixed, self.feed = nn.Linear(inner, channels), Feed(channels, 2 * channels)

    def forward(self, image: Tensor, position_encoding: Tensor, box: Tensor, dense: Tensor) -> Tensor:
        x = image + self.dense(dense) + position_encoding
        q = split_heads(self.query(self.norm.into(x, self.query)), _MIXER_HEADS)
        k, v = split_heads(self.kv(box.to(self.kv.weight.dtype)), 2 * _MIXER_HEADS).chunk(2, 1)
        x = x + self.mixed(join_heads(attend(q, k * q.shape[3] ** -0.5, v)))
        return self.last_norm(x + self.feed(x))


class Injection(nn.Module):
    """Eqs. 4 and 5 for every cross-attention layer: K' = I W_K + P A_K B_K, and V' likewise."""

    def __init__(self, config: QFormerConfig, channels: int, parts: int) -> None:
        super().__init__()
        rank, reads = config.rank, config.encoder_width or channels
        self.parts, self.plain = parts, nn.Linear(reads, parts * config.width)
        self.down = nn.Linear(channels, parts * rank, bias=False)
        # Zero, as LoRA's usually is, only where W has learnt something that the prompt could spoil.
        self.up = nn.Parameter(torch.randn(parts, rank, config.width) * (0 if config.pretrained else rank**-0.5))
        self.bridge = nn.Linear(channels, reads, bias=False) if reads != channels else None  # from SAM's tokens

    def forward(self, both: Tensor) -> Tensor:
        image, prompt = both.chunk(2, 2)
        return self.plain(self.bridge(image) if self.bridge else image) + join_heads(
            split_heads(self.down(prompt), self.parts) @ self.up
        )

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """[I, P] @ [W; AB]. The low-rank term reads the prompt, not the image, so W + AB would be wrong."""
        change = (self.up.transpose(1, 2) @ self.down.weight.unflatten(0, (self.parts, -1))).flatten(0, 1)
        plain = self.plain.weight @ self.bridge.weight if self.bridge else self.plain.weight
        merged = nn.Linear(2 * self.down.in_features, self.plain.out_features)
        merged.weight, merged.bias = nn.Parameter(torch.cat([plain, change], 1)), self.plain.bias
        return merged


class Layer(nn.Module):
    def __init__(self, config: QFormerConfig, crosses: bool) -> None:
        super().__init__()
        width, epsilon, self.config = config.width, _epsilon(config), config
        self.self_norm, self.qkv, self.mixed = (
            Norm(width, epsilon),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        if crosses:
            self.cross_norm, self.query, self.seen = (
                Norm(width, epsilon),
                nn.Linear(width, width),
                nn.Linear(width, width),
            )
        self.feed = Feed(width, config.feed_forward or 4 * width, epsilon)

    def forward(self, x: Tensor, keys_values: Tensor | None) -> Tensor:
        heads, scale = self.config.heads, (self.config.width // self.config.heads) ** -0.5

        def to_itself(y: Tensor) -> Tensor:
            q, k, v = split_heads(self.qkv(y), 3 * heads).chunk(3, 1)
            return self.mixed(join_heads(attend(q * scale, k, v)))

        def to_the_image(y: Tensor) -> Tensor:
            assert keys_values is not None
            q = split_heads(self.query(y), heads)
            k, v = split_heads(keys_values, 2 * heads).chunk(2, 1)
            return self.seen(join_heads(attend(q * scale, k, v)))

        x = self._residual(x, self.self_norm, to_itself)
        if keys_values is not None:
            x = self._residual(x, self.cross_norm, to_the_image)
        if self.config.pretrained:
            return self._residual(x, self.feed.norm, self.feed.without_norm)
        return x + self._drop(self.feed(x))

    def _residual(self, x: Tensor, norm: Norm, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """Adds a branch to the stream. BLIP-2 normalises the sum, and ours the branch's input."""
        if self.config.pretrained:
            return norm(x + self._drop(branch(x.to(self.qkv.weight.dtype))))
        return x + self._drop(branch(norm.into(x, self.qkv)))

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.dropout, self.training)


def _epsilon(config: QFormerConfig) -> float:
    return _BERT_EPSILON if config.pretrained else 1e-5


class QFormer(nn.Module):
    def __init__(self, config: QFormerConfig, channels: int, outputs: int) -> None:
        super().__init__()
        self.crossing, self.pretrained = range(0, config.layers, config.cross_every), bool(config.pretrained)
        self.queries = nn.Parameter(0.5 * torch.randn(config.queries, config.width))
        self.injection: nn.Module = Injection(config, channels, 2 * len(self.crossing))
        self.layers = nn.ModuleList(Layer(config, index in self.crossing) for index in range(config.layers))
        # BLIP-2's norm is of the queries, and ours of the last layer's output.
        self.norm, self.project = Norm(config.width, _epsilon(config)), nn.Linear(config.width, outputs)
        with torch.no_grad():  # to about the size of a word's embedding
            self.project.weight *= 0.1

    def forward(self, image: Tensor, prompt: Tensor) -> Tensor:
        """Image tokens and the mixed prompt to the language model's soft prefix."""
        dtype = self.project.weight.dtype
        joined = self.injection(torch.cat([image, prompt], 2).to(dtype))
        keys_values = dict(zip(self.crossing, joined.chunk(len(self.crossing), 2), strict=True))
        x = (self.norm(self.queries) if self.pretrained else self.queries).expand(image.shape[0], -1, -1)
        for index, layer in enumerate(self.layers):
            x = layer(x, keys_values.get(index))
        return self.project(x.to(dtype) if self.pretrained else self.norm.into(x, self.project)).float()
