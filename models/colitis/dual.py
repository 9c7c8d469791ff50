"""The dual-branch model: a grading ResNet, a feature ResNet, a prompted T5 and a T5 refiner, and their stages."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...engine.bundle.manifest import Decoding
from ...engine.decoding.search import MASK_VALUE
from ...engine.families.colitis.dual import REFINER
from .. import pretrained
from ..config import DecoderConfig, DualConfig
from ..layers import lowrank
from ..layers.resnet import Backbone
from ..layers.t5 import MEMORY_GAIN, Decoder, KeyValue, TextEncoder, alignment, memory_table
from ..network import Network
from ..stages import Stage, Table, decoder_stages, flatten, pairs
from .encoder import Grader, Pixels, projection
from .graph import ZONES, Regions
from .heads import LevelCodes, levels_of
from .rounding import round_backbone


class Features(NamedTuple):
    visual: Tensor  # (batch, cells, width)
    mass: Tensor  # the regions, as in LUX's graph
    owner: Tensor
    zone: Tensor


class FeatureBranch(nn.Module):
    def __init__(self, config: DualConfig) -> None:
        super().__init__()
        grid, width = config.preprocessing.grid, config.decoder.width
        self.pixels = Pixels(config.preprocessing.size)
        self.backbone = Backbone(config.backbone, attended=(3,))
        self.alpha = nn.Parameter(torch.ones(1))
        self.fusion = projection(config.backbone.widths[3], width, config.fusion_rank)
        self.norm = nn.LayerNorm(width)
        nn.init.constant_(self.norm.weight, MEMORY_GAIN / 2)
        self.rows, self.columns = (nn.Parameter(torch.randn(grid, width) * MEMORY_GAIN / 4) for _ in range(2))
        # The norm cancels the scale that the heat map gives a cell, which is all that would tell where it peaks.
        codes = torch.randn(config.maps * (ZONES + 3), width) * MEMORY_GAIN / 2
        self.codes = nn.Parameter(codes) if config.region_code else None
        self.regions = Regions(config.graph, grid, config.maps)
        self.level_codes = LevelCodes(len(config.findings), width) if config.findings else None

    def forward(self, image: Tensor, heat: Tensor, maps: Tensor, levels: Tensor | None) -> Features:
        """Takes a uint8 image and what the grading branch found. Returns the visual tokens and the regions."""
        return self.with_codes(self.tokens(image, heat), maps, levels)

    def tokens(self, image: Tensor, heat: Tensor) -> Tensor:
        dtype = self.backbone.stem.convolution.weight.dtype
        attended = self.backbone(self.pixels.normalise(image, dtype))[-1].permute(0, 2, 3, 1).flatten(1, 2)
        x = self.norm(self.fusion(self.modulate(attended, heat).to(dtype)).float())
        return x + (self.rows[:, None] + self.columns).flatten(0, 1)

    def with_codes(self, x: Tensor, maps: Tensor, levels: Tensor | None) -> Features:
        """Cuts the maps into regions, and tells every token of them and of each finding's level."""
        dtype = self.backbone.stem.convolution.weight.dtype
        members = self.regions(maps.detach(), dtype)
        mass, zone = self.regions.weights(members, maps).sum(2), self.regions.zones(self.regions.centroids(members))
        if self.codes is not None:  # each map's heaviest region's zone, and whether it has no regions, one or more
            count = self.regions.maps
            for masses, zones, codes in zip(
                mass.chunk(count, 1), zone.chunk(count, 1), self.codes.chunk(count), strict=True
            ):
                regions = (masses[:, :2] > 0).sum(1, keepdim=True)
                x = (
                    x
                    + F.embedding(zones[:, :1], codes) * (regions > 0)[..., None]
                    + F.embedding(ZONES + regions, codes)
                )
        if self.level_codes:
            x = x + self.level_codes(levels)
        return Features(x.to(dtype), mass, self.regions.owners(members), zone)

    def modulate(self, attended: Tensor, heat: Tensor) -> Tensor:
        """Section 3.3: CBAM(F) * (1 + alpha * M)."""
        return attended * (1 + self.alpha * heat[:, :, None])


class Refiner(nn.Module):
    """A whole T5, which rewrites a caption."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.reader, self.decoder = TextEncoder(config, config.max_tokens), Decoder(config, graph=False)

    def cross_attention_kv(self, text: Tensor) -> tuple[list[KeyValue], Tensor]:
        """Encodes a padded caption. Returns each layer's cross-attention K/V, and the padding mask."""
        encoded, key_bias = self.reader(self.decoder.embedding, text)
        return self.decoder.cross_attention_kv(encoded), key_bias

    def forward(self, tokens: Tensor, text: Tensor) -> Tensor:
        """Scores `tokens` with teacher forcing, given the caption `text`, and returns the logits."""
        return self.decoder.teacher_forced(tokens, *self.cross_attention_kv(text))[0]


class DualBranch(Network):
    config: DualConfig
    decoder: Decoder

    def __init__(self, config: DualConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.encoder, self.features = Grader(config, attended=()), FeatureBranch(config)
        self.reader, self.decoder = TextEncoder(config.decoder, config.prompt_tokens), Decoder(config.decoder, False)
        self.refiner = Refiner(config.refiner)
        # Regions of two kinds may cover the same cells, and no region has none, so each key needs a code.
        codes = torch.randn(config.decoder.attention_width, config.graph.nodes + 1) * MEMORY_GAIN
        self.node_codes = nn.Parameter(codes) if config.null_region else None

    def start_from_pretrained(self, whole: bool = True) -> set[str]:
        config = self.config
        frozen = pretrained.adapt_resnet(self, "encoder.backbone", config.backbone, whole)
        frozen |= pretrained.adapt_resnet(self, "features.backbone", config.backbone, whole, config.freeze_features)
        for prefix, part in (("", config.decoder), ("refiner.", config.refiner)):
            frozen |= pretrained.adapt_t5(self, f"{prefix}decoder", part, whole)
            if part.pretrained and (whole or part.rank):
                pretrained.load_t5_encoder(self.get_submodule(f"{prefix}reader"), part)
        if config.refiner.rank:  # it must notice grammar errors; the prompt's encoder has nothing to learn
            lowrank.adapt(self.refiner.reader, config.refiner.rank, lambda name: True)
            frozen |= {name for name in self.names("refiner.reader.") if name.endswith(".base.weight")}
        return frozen | (self.names("reader.") if config.decoder.rank else set())

    def cross_attention_kv(self, visual: Tensor, prompt: Tensor) -> tuple[list[KeyValue], Tensor]:
        """Returns each layer's K/V of the visual tokens and the encoded prompt, and the padding mask."""
        encoded, key_bias = self.reader(self.decoder.embedding, prompt)
        return self.decoder.cross_attention_kv(torch.cat([visual, encoded], 1)), F.pad(key_bias, (visual.shape[1], 0))

    def forward(self, tokens: Tensor, visual: Tensor, owner: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """Scores `tokens` with teacher forcing. Returns the logits and the token-to-region alignment scores."""
        memory, key_bias = self.cross_attention_kv(visual, prompt)
        logits, query = self.decoder.teacher_forced(tokens, memory, key_bias)
        return logits, alignment(query, *self.region_keys(memory, owner))

    def region_keys(self, memory: list[KeyValue], owner: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each region's mean key in the last layer, and the bias that masks absent regions.

        A word's region is the one whose key best meets the word's query.
        """
        keys, nodes = memory[-1][0].flatten(1, 2), torch.arange(self.config.graph.nodes, device=owner.device)
        members = (owner.unflatten(1, (self.config.maps, -1, 1)) == nodes).float().sum(1)  # (batch, cells, nodes)
        area = members.sum(1, keepdim=True)
        node_keys = keys[:, :, : members.shape[1]] @ (members / area.clamp(min=1)).to(keys.dtype)
        node_bias = (area[:, None] == 0) * MASK_VALUE
        if self.node_codes is None:
            return node_keys, node_bias
        return (F.pad(node_keys, (0, 1)).float() + self.node_codes).to(keys.dtype), F.pad(node_bias, (0, 1))

    def round_weights(self, images: Tensor) -> None:
        round_backbone(self.encoder, images)

    def manifest_fields(self) -> dict[str, Any]:
        config = self.config
        decoding = Decoding(config.decoder.max_tokens)
        return {"labels": config.labels, "preprocessing": config.preprocessing, "decoding": decoding}

    def stages(self) -> dict[str, Stage]:
        config, decoder = self.config, self.config.decoder
        keys, decoding = config.preprocessing.grid**2 + config.prompt_tokens, Decoding(decoder.max_tokens)
        memory, cache = memory_table(decoder, keys, self.dtype_name)
        encoded = ("key_bias", "node_bias", "node_keys", *memory)
        table: Table = self.encoder.table(self.dtype_name) | memory
        table |= {
            "prompt": ("int32", (config.prompt_tokens,)),
            "key_bias": ("float32", (1, 1, keys)),
            "node_bias": ("float32", (1, 1, config.graph.nodes + config.null_region)),
        }
        found = [name for name in ("heat", "finding_logits", "lesion_maps") if name in self.encoder.outputs]
        return {
            "encoder": Stage.of("encoder", self.encoder.stage, table, ("image", "field"), self.encoder.outputs),
            "features": Stage.of("features", self._features, table, ("image", *found), Features._fields),
            "memory": Stage.of("memory", self._memory, table, ("visual", "owner", "prompt"), encoded),
            **decoder_stages(self._step, table, encoded, cache, decoder.layers, decoder.vocabulary, decoding),
            **self._refiner_stages(decoding),
        }

    def _refiner_stages(self, decoding: Decoding) -> dict[str, Stage]:
        refiner = self.config.refiner
        memory, cache = memory_table(refiner, refiner.max_tokens, self.dtype_name)
        encoded = ("key_bias", *memory)
        table: Table = memory | {
            "text": ("int32", (refiner.max_tokens,)),
            "key_bias": ("float32", (1, 1, refiner.max_tokens)),
        }
        return {
            f"{REFINER}memory": Stage.of(f"{REFINER}memory", self._refiner_memory, table, ("text",), encoded),
            **decoder_stages(
                self._refiner_step, table, encoded, cache, refiner.layers, refiner.vocabulary, decoding, REFINER
            ),
        }

    def _features(
        self, image: Tensor, heat: Tensor, finding_logits: Tensor | None = None, lesion_maps: Tensor | None = None
    ) -> Features:
        levels = None if finding_logits is None else levels_of(finding_logits)
        return self.features(image, heat, heat if lesion_maps is None else lesion_maps, levels)

    def _memory(self, visual: Tensor, owner: Tensor, prompt: Tensor) -> list[Tensor]:
        memory, key_bias = self.cross_attention_kv(visual, prompt)
        node_keys, node_bias = self.region_keys(memory, owner)
        return [key_bias, node_bias, node_keys, *flatten(memory)]

    def _step(
        self,
        tokens: Tensor,
        slot: Tensor,
        position: Tensor,
        attention_mask: Tensor,
        key_bias: Tensor,
        node_bias: Tensor,
        node_keys: Tensor,
        *keys_values: Tensor,
    ) -> list[Tensor]:
        logits, query, caches = self.decoder.step(tokens, slot, position, attention_mask, key_bias, pairs(keys_values))
        return [logits, alignment(query, node_keys, node_bias).argmax(2).int(), *caches]

    def _refiner_memory(self, text: Tensor) -> list[Tensor]:
        memory, key_bias = self.refiner.cross_attention_kv(text)
        return [key_bias, *flatten(memory)]

    def _refiner_step(
        self,
        tokens: Tensor,
        slot: Tensor,
        position: Tensor,
        attention_mask: Tensor,
        key_bias: Tensor,
        *keys_values: Tensor,
    ) -> list[Tensor]:
        decoder = self.refiner.decoder
        logits, _, caches = decoder.step(tokens, slot, position, attention_mask, key_bias, pairs(keys_values))
        return [logits, tokens * 0, *caches]  # its tokens rest on no region
