"""LUX: the encoder, the lesion graph and the decoder, and the stages that they run as."""

from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...engine.bundle.manifest import Decoding
from ...engine.decoding.search import MASK_VALUE
from ...engine.families.colitis.text.descriptions import grade_prefix
from .. import pretrained
from ..config import LuxConfig
from ..layers.t5 import MEMORY_GAIN, Decoder, KeyValue, alignment, memory_table
from ..network import Network
from ..stages import Stage, Table, decoder_stages, flatten, pairs
from .encoder import Encoder
from .graph import GraphStage, LesionGraph
from .heads import LevelCodes, levels_of
from .rounding import round_backbone


class Lux(Network):
    config: LuxConfig
    decoder: Decoder
    prefixes: Tensor

    def __init__(self, config: LuxConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        width = config.decoder.width
        self.encoder = Encoder(config)
        self.graph = GraphStage(config.graph, config.preprocessing.grid, width, config.maps)
        self.decoder = Decoder(config.decoder)
        self.visual_norm, self.node_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        for norm in (self.visual_norm, self.node_norm):
            nn.init.constant_(norm.weight, MEMORY_GAIN)
        self.level_codes = LevelCodes(len(config.findings), width) if config.findings else None
        inner = config.decoder.attention_width  # eq. 10 multiplies a query by a node, so they need one width
        self.node_keys = nn.Linear(width, inner, bias=False) if inner != width else None
        prefixes = torch.full((len(config.labels), config.decoder.max_tokens), -1, dtype=torch.int32)
        for row, label in zip(prefixes, config.labels, strict=True):
            ids = tokenizer.encode(grade_prefix(label), add_special_tokens=False).ids
            row[: len(ids)] = torch.tensor(ids)
        self.register_buffer("prefixes", prefixes, persistent=False)

    def start_from_pretrained(self, whole: bool = True) -> set[str]:
        frozen = pretrained.adapt_resnet(self, "encoder.backbone", self.config.backbone, whole)
        return frozen | pretrained.adapt_t5(self, "decoder", self.config.decoder, whole)

    def cross_attention_kv(
        self, visual: Tensor, nodes: Tensor, mass: Tensor, levels: Tensor | None
    ) -> tuple[list[KeyValue], Tensor, Tensor]:
        """Returns each layer's cross-attention K/V, the bias that masks absent nodes, and eq. 10's keys."""
        dtype = self.decoder.embedding.weight.dtype
        visual = self.visual_norm(visual.float())
        if self.level_codes:
            visual = visual + self.level_codes(levels)
        visual, nodes = visual.to(dtype), self.node_norm(nodes).to(dtype)
        keys = nodes if self.config.null_region else nodes[:, :-1]  # a word that meets the descriptor has no region
        if self.node_keys:
            keys = self.node_keys(keys)
        absent = torch.cat([mass <= 0, mass[:, :1] < 0], 1)  # the descriptor is always there
        return (
            self.decoder.cross_attention_kv(visual, nodes),
            (absent * MASK_VALUE)[:, None, None],
            keys.transpose(1, 2),
        )

    def forward(
        self, tokens: Tensor, visual: Tensor, graph: LesionGraph, levels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Scores `tokens` with teacher forcing. Returns the logits and the token-to-lesion alignment scores."""
        memory, node_bias, node_keys = self.cross_attention_kv(visual, graph.nodes, graph.mass, levels)
        logits, query = self.decoder.teacher_forced(tokens, memory, node_bias)
        return logits, alignment(query, node_keys, node_bias)

    def round_weights(self, images: Tensor) -> None:
        round_backbone(self.encoder, images)

    def manifest_fields(self) -> dict[str, Any]:
        config = self.config
        decoding = Decoding(config.decoder.max_tokens)
        return {"labels": config.labels, "preprocessing": config.preprocessing, "decoding": decoding}

    def stages(self) -> dict[str, Stage]:
        decoder, nodes = self.config.decoder, self.config.graph.nodes
        memory, cache = memory_table(decoder, self.config.preprocessing.grid**2 + nodes + 1, self.dtype_name)
        table: Table = self.encoder.table(self.dtype_name) | memory
        table |= {
            "nodes": ("float32", (nodes + 1, decoder.width)),
            "prefix": ("int32", (decoder.max_tokens,)),
            "node_bias": ("float32", (1, 1, nodes + 1)),
        }
        encoded, decoding = ("node_bias", "node_keys", *memory), Decoding(decoder.max_tokens)
        maps = "lesion_maps" if self.config.lesions else "heat"
        read = ("visual", "nodes", "mass", "grade_logits", *(("finding_logits",) if self.level_codes else ()))
        return {
            "encoder": Stage.of("encoder", self.encoder.stage, table, ("image", "field"), self.encoder.outputs),
            "graph": Stage.of("graph", self.graph, table, ("visual", maps), LesionGraph._fields),
            "memory": Stage.of("memory", self._memory, table, read, ("prefix", *encoded)),
            **decoder_stages(self._step, table, encoded, cache, decoder.layers, decoder.vocabulary, decoding),
        }

    def _memory(
        self, visual: Tensor, nodes: Tensor, mass: Tensor, grade_logits: Tensor, finding_logits: Tensor | None = None
    ) -> list[Tensor]:
        levels = None if finding_logits is None else levels_of(finding_logits)
        memory, node_bias, node_keys = self.cross_attention_kv(visual, nodes, mass, levels)
        prefix = self.prefixes.index_select(0, grade_logits.argmax(1))
        return [prefix, node_bias, node_keys, *flatten(memory)]

    def _step(
        self,
        tokens: Tensor,
        slot: Tensor,
        position: Tensor,
        attention_mask: Tensor,
        node_bias: Tensor,
        node_keys: Tensor,
        *keys_values: Tensor,
    ) -> list[Tensor]:
        logits, query, caches = self.decoder.step(tokens, slot, position, attention_mask, node_bias, pairs(keys_values))
        return [logits, alignment(query, node_keys, node_bias).argmax(2).int(), *caches]
