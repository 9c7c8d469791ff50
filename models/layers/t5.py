"""T5: its encoder, and its decoder with plain or with LUX's gated dual cross-attention.

Norms, softmaxes and the residual stream stay in fp32 whatever the weights' precision: T5's residual
passes 10,000, and its square overflows fp16.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine.decoding.positions import T5_BUCKETS, t5_buckets
from ...engine.decoding.search import MASK_VALUE
from ..config import DecoderConfig
from ..stages import Entry, Table, query_positions
from .attention import KeyValue, attend, join_heads, shrink_residual, split_heads, write_cache

PAD = 0
MEMORY_GAIN = 0.25  # about the RMS of a T5 encoder's output, which the decoder's weights expect


class EncoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, inner, self.heads, self.gated = config.width, config.attention_width, config.heads, config.gated
        self.self_norm, self.feed_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv, self.self_out = nn.Linear(width, 3 * inner, bias=False), nn.Linear(inner, width, bias=False)
        self.feed_in = nn.Linear(width, config.feed_forward * (2 if config.gated else 1), bias=False)
        self.feed_out = nn.Linear(config.feed_forward, width, bias=False)
        with torch.no_grad():  # T5 keeps attention's 1/sqrt(size) in the queries' weights
            self.qkv.weight[:inner] *= (inner // self.heads) ** -0.5

    def forward(self, x: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
        return self.feed(self.self_attention(x, bias, dtype)[0], dtype)

    def self_attention(
        self, x: Tensor, bias: Tensor, dtype: torch.dtype, cache: KeyValue | None = None, slot: Tensor | None = None
    ) -> tuple[Tensor, KeyValue]:
        q, k, v = split_heads(self.qkv(self.self_norm(x).to(dtype)), 3 * self.heads).chunk(3, 1)
        if cache is not None and slot is not None:
            k, v = write_cache(cache[0], k, slot), write_cache(cache[1], v, slot)
        return x + self.self_out(join_heads(attend(q, k, v, bias))).float(), (k, v)

    def feed(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        wide = self.feed_in(self.feed_norm(x).to(dtype))
        if not self.gated:
            return x + self.feed_out(wide.relu()).float()
        gate, linear = wide.chunk(2, 2)
        return x + self.feed_out(F.gelu(gate, approximate="tanh") * linear).float()


class Layer(EncoderLayer):
    def __init__(self, config: DecoderConfig, graph: bool) -> None:
        super().__init__(config)
        width, inner, self.graph = config.width, config.attention_width, graph
        self.cross_norm = nn.RMSNorm(width, 1e-6)
        self.query, self.cross_out = nn.Linear(width, inner, bias=False), nn.Linear(inner, width, bias=False)
        self.visual_kv = nn.Linear(width, 2 * inner, bias=False)
        if graph:
            self.graph_kv, self.gate = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, 1)
            nn.init.xavier_uniform_(self.gate.weight)
            nn.init.zeros_(self.gate.bias)
        with torch.no_grad():
            self.query.weight *= (inner // self.heads) ** -0.5

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        memory: KeyValue,
        key_bias: Tensor,
        cache: KeyValue | None,
        slot: Tensor | None,
    ) -> tuple[Tensor, Tensor, KeyValue]:
        """Returns the residual stream, the cross-attention query and the self-attention keys and values."""
        x, cache = self.self_attention(x, bias, dtype, cache, slot)
        query = self.query(self.cross_norm(x).to(dtype))
        scores = (split_heads(query, self.heads) @ memory[0]).float()
        weights = self.dual_attention(query, scores, key_bias) if self.graph else (scores + key_bias).softmax(3)
        x = x + self.cross_out(join_heads(weights.to(memory[1].dtype) @ memory[1])).float()
        return self.feed(x, dtype), query, cache

    def dual_attention(self, query: Tensor, scores: Tensor, node_bias: Tensor) -> Tensor:
        """LUX's eq. 9: returns the gated attention weights over the visual tokens and the nodes.

        The two paths' keys are concatenated, so one matmul scores both and one mixes them.
        """
        nodes = node_bias.shape[3]
        visual, graph = scores.split([scores.shape[3] - nodes, nodes], 3)
        gamma = self.gate(query).float().sigmoid()[:, None]
        return torch.cat([gamma * visual.softmax(3), (1 - gamma) * (graph + node_bias).softmax(3)], 3)

    def cross_attention_kv(self, visual: Tensor, nodes: Tensor | None = None) -> KeyValue:
        """Cross-attention keys (batch, heads, size, keys) and values (batch, heads, keys, size)."""
        joined = (
            self.visual_kv(visual) if nodes is None else torch.cat([self.visual_kv(visual), self.graph_kv(nodes)], 1)
        )
        keys, values = split_heads(joined, 2 * self.heads).chunk(2, 1)
        return keys.transpose(2, 3), values


class _Stack(nn.Module):
    buckets: Tensor

    def __init__(self, config: DecoderConfig, layers: list[nn.Module], buckets: Tensor) -> None:
        super().__init__()
        self.config, self.residual_scale = config, 1.0
        self.position_bias = nn.Embedding(T5_BUCKETS, config.heads)
        self.layers, self.final_norm = nn.ModuleList(layers), nn.RMSNorm(config.width, 1e-6)
        self.register_buffer("buckets", buckets, persistent=False)

    def shrink_residual(self, factor: float) -> None:
        self.residual_scale *= factor
        shrink_residual(self, factor)


class TextEncoder(_Stack):
    def __init__(self, config: DecoderConfig, length: int) -> None:
        ahead = torch.arange(length) - torch.arange(length)[:, None]
        buckets = _buckets(ahead.abs(), T5_BUCKETS // 2) + (ahead > 0) * (T5_BUCKETS // 2)
        super().__init__(config, [EncoderLayer(config) for _ in range(config.layers)], buckets)

    def forward(self, embedding: nn.Embedding, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Padded tokens (batch, n) to their states, and the bias (batch, 1, 1, n) that hides the padding."""
        count, dtype = tokens.shape[1], embedding.weight.dtype
        key_bias = ((tokens == PAD) * MASK_VALUE)[:, None, None]
        bias = self.position_bias(self.buckets[:count, :count]).permute(2, 0, 1) + key_bias
        x = embedding(tokens).float() * self.residual_scale
        for layer in self.layers:
            x = layer(x, bias, dtype)
        return self.final_norm(x).to(dtype), key_bias


class Decoder(_Stack):
    def __init__(self, config: DecoderConfig, graph: bool = True) -> None:
        layers: list[nn.Module] = [Layer(config, graph) for _ in range(config.layers)]
        super().__init__(config, layers, _buckets(torch.arange(config.max_tokens), T5_BUCKETS))
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.output = None if config.tied else nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(
        self,
        tokens: Tensor,
        bias: Tensor,
        memory: Sequence[KeyValue],
        key_bias: Tensor,
        caches: Sequence[KeyValue] | None = None,
        slot: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Takes tokens (batch, n). Returns the logits, the last cross-attention query and the updated caches."""
        x, dtype = self.embedding(tokens).float() * self.residual_scale, self.embedding.weight.dtype
        written: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            x, query, cache = layer(x, bias, dtype, memory[index], key_bias, caches[index] if caches else None, slot)
            written += cache
        x = self.final_norm(x) if self.output else self.final_norm(x) * self.config.width**-0.5
        return F.linear(x.to(dtype), (self.output or self.embedding).weight).float(), query, written

    def cross_attention_kv(self, visual: Tensor, nodes: Tensor | None = None) -> list[KeyValue]:
        """Returns each layer's cross-attention keys and values."""
        return [layer.cross_attention_kv(visual, nodes) for layer in self.layers]  # type: ignore[operator]

    def teacher_forced(self, tokens: Tensor, memory: Sequence[KeyValue], key_bias: Tensor) -> tuple[Tensor, Tensor]:
        """Scores all of `tokens` at once, with no cache. Returns the logits and the last cross-attention query."""
        position = torch.arange(tokens.shape[1], device=tokens.device)
        return self(tokens, self.bias((position[:, None] - position)[None]), memory, key_bias)[:2]

    def step(
        self,
        tokens: Tensor,
        slot: Tensor,
        position: Tensor,
        attention_mask: Tensor,
        key_bias: Tensor,
        keys_values: Sequence[KeyValue],
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """One decode step, which returns what `forward` does. `decoder_stages` describes the first four tensors.

        `keys_values` holds every layer's cross-attention K/V, and then every layer's self-attention cache.
        """
        memory, caches = keys_values[: len(self.layers)], keys_values[len(self.layers) :]
        distance = query_positions(tokens, slot, position)[:, :, None] - position[:, None]
        return self(tokens, self.bias(distance) + attention_mask[:, None], memory, key_bias, caches, slot)

    def bias(self, distance: Tensor) -> Tensor:
        """Takes how far each key lies behind each query (batch, n, keys). Returns T5's causal position bias."""
        table = self.position_bias(self.buckets).float()
        # Clamped as floats, since ONNX Runtime would send an int32 clamp to the CPU.
        bias = F.embedding(distance.float().clamp(0, len(table) - 1).long(), table).permute(0, 3, 1, 2)
        return bias + (distance < 0)[:, None] * MASK_VALUE


def alignment(query: Tensor, node_keys: Tensor, node_bias: Tensor) -> Tensor:
    """LUX's eq. 10 before its softmax: (batch, tokens, nodes)."""
    return (query @ node_keys).float() * query.shape[2] ** -0.5 + node_bias[:, 0, :, : node_keys.shape[2]]


def memory_table(config: DecoderConfig, keys: int, dtype: str) -> tuple[Table, Entry]:
    """Returns the dtypes and shapes of a decoder's cross-attention K/V, and of one self-attention cache."""
    heads, size = config.heads, config.attention_width // config.heads
    shapes = {"k": (heads, size, keys), "v": (heads, keys, size)}
    memory = {f"memory_{kind}{index}": (dtype, shapes[kind]) for index in range(config.layers) for kind in "kv"}
    return memory, (dtype, (heads, "slots", size))


def _buckets(distance: Tensor, count: int) -> Tensor:
    return torch.as_tensor(t5_buckets(distance.cpu().numpy(), count), device=distance.device)
