"""The T5 decoder with LUX's gated dual cross-attention.

Norms, softmaxes and the residual stream stay in fp32 whatever the weights' precision: T5's residual
passes 10,000, and its square overflows fp16.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..engine.search import HIDDEN
from .config import DecoderConfig

BUCKETS, MAX_DISTANCE = 32, 128  # T5's relative positions
KeyValue = tuple[Tensor, Tensor]


def write_cache(cache: Tensor, update: Tensor, slot: Tensor) -> Tensor:
    """Writes (batch, heads, tokens, size) into (batch, heads, slots, size) in place, from each row's slot."""
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            "TensorScatter", (cache, update, slot.long()), dtype=cache.dtype, shape=cache.shape, version=24
        )
    index = slot[:, None] + torch.arange(update.shape[2], device=slot.device)
    return cache.scatter_(2, index[:, None, :, None].expand_as(update), update)


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.self_norm, self.cross_norm, self.feed_norm = (nn.RMSNorm(width, 1e-6) for _ in range(3))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.self_out, self.query, self.cross_out = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.visual_kv, self.graph_kv = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.gate = nn.Linear(width, 1)
        self.feed_in = nn.Linear(width, config.feed_forward, bias=False)
        self.feed_out = nn.Linear(config.feed_forward, width, bias=False)
        nn.init.xavier_uniform_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)
        with torch.no_grad():  # T5 keeps attention's 1/sqrt(size) in the queries' weights
            self.qkv.weight[:width] *= (width // self.heads) ** -0.5
            self.query.weight *= (width // self.heads) ** -0.5

    def forward(
        self, x: Tensor, bias: Tensor, memory: KeyValue, node_bias: Tensor, cache: KeyValue | None, slot: Tensor | None
    ) -> tuple[Tensor, Tensor, KeyValue]:
        """Returns the residual stream, the cross-attention query and the self-attention keys and values."""
        dtype = self.gate.weight.dtype
        q, k, v = self._split(self.qkv(self.self_norm(x).to(dtype)), 3).chunk(3, 1)
        if cache is not None and slot is not None:
            k, v = write_cache(cache[0], k, slot), write_cache(cache[1], v, slot)
        weights = ((q @ k.transpose(2, 3)).float() + bias).softmax(3)
        x = x + self.self_out(_join(weights.to(dtype) @ v)).float()
        query = self.query(self.cross_norm(x).to(dtype))
        x = x + self.cross_out(self.dual_attention(query, memory, node_bias)).float()
        x = x + self.feed_out(self.feed_in(self.feed_norm(x).to(dtype)).relu()).float()
        return x, query, (k, v)

    def dual_attention(self, query: Tensor, memory: KeyValue, node_bias: Tensor) -> Tensor:
        """Eq. 9. The two paths' keys lie end to end, so one product scores both and one mixes them."""
        keys, values = memory
        nodes = node_bias.shape[3]
        visual, graph = (self._split(query, 1) @ keys).float().split([keys.shape[3] - nodes, nodes], 3)
        gamma = self.gate(query).float().sigmoid()[:, None]
        weights = torch.cat([gamma * visual.softmax(3), (1 - gamma) * (graph + node_bias).softmax(3)], 3)
        return _join(weights.to(values.dtype) @ values)

    def remember(self, visual: Tensor, nodes: Tensor) -> KeyValue:
        """Cross-attention keys (batch, heads, size, keys) and values (batch, heads, keys, size)."""
        keys, values = self._split(torch.cat([self.visual_kv(visual), self.graph_kv(nodes)], 1), 2).chunk(2, 1)
        return keys.transpose(2, 3), values

    def _split(self, x: Tensor, parts: int) -> Tensor:
        return x.unflatten(2, (parts * self.heads, -1)).transpose(1, 2)


def _join(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class Decoder(nn.Module):
    buckets: Tensor

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.position_bias = nn.Embedding(BUCKETS, config.heads)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.final_norm = nn.RMSNorm(config.width, 1e-6)
        self.residual_scale = 1.0
        self.register_buffer("buckets", _buckets(config.max_tokens), persistent=False)

    def forward(
        self,
        tokens: Tensor,
        bias: Tensor,
        memory: Sequence[KeyValue],
        node_bias: Tensor,
        caches: Sequence[KeyValue] | None = None,
        slot: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, list[KeyValue]]:
        """tokens (batch, n) to logits (batch, n, vocabulary), the last cross-attention query and the caches."""
        x = self.embedding(tokens).float() * self.residual_scale
        written = []
        for index, layer in enumerate(self.layers):
            x, query, cache = layer(x, bias, memory[index], node_bias, caches[index] if caches else None, slot)
            written.append(cache)
        x = (self.final_norm(x) * self.config.width**-0.5).to(self.embedding.weight.dtype)
        return F.linear(x, self.embedding.weight).float(), query, written

    def bias(self, age: Tensor) -> Tensor:
        """How far each key lies behind each query, (batch, n, keys), to a causal bias (batch, heads, n, keys)."""
        table = self.position_bias(self.buckets).float()
        # Clamped as floats, since ONNX Runtime would send an int32 clamp to the CPU.
        bias = F.embedding(age.float().clamp(0, len(table) - 1).long(), table).permute(0, 3, 1, 2)
        return bias + (age < 0)[:, None] * HIDDEN

    def shrink_residual(self, factor: float) -> None:
        """Scales all that writes to the residual stream. RMSNorm cancels it, and a power of two is exact."""
        self.residual_scale *= factor
        for name, module in self.named_modules():
            if isinstance(module, nn.RMSNorm) and module.eps:
                module.eps *= factor**2
            elif isinstance(module, nn.Linear) and name.endswith("_out"):
                module.weight.data = module.weight.data * factor


def _buckets(length: int) -> Tensor:
    """T5's bucket for each distance: one each up to 16, then wider by a constant ratio."""
    distance, exact = torch.arange(length, device="cpu"), BUCKETS // 2
    far = exact + ((distance.clamp(min=1) / exact).log() / math.log(MAX_DISTANCE / exact) * exact).long()
    return torch.where(distance < exact, distance, far.clamp(max=BUCKETS - 1))
