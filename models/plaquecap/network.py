"""PlaqueCap: the segmenter, SAM's encoders, the prompt-aware Q-Former and the language model, and their stages."""

from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ...engine.bundle.manifest import Decoding
from ...engine.bundle.preprocessing import Preprocessing
from ...engine.decoding.search import MASK_VALUE
from .. import pretrained
from ..config import PlaqueConfig
from ..layers.language import LanguageModel
from ..network import Network
from ..stages import Stage, Table, decoder_stages, flatten, pairs, query_positions
from .qformer import Injection, LesionPatches, Mixer, QFormer, Standardise
from .sam import PATCH, ImageEncoder, PromptEncoder
from .segformer import Segmenter

_MASK_LOGIT = 8.0  # SAM's mask prompt is logits; this is a sure pixel's


class PlaqueCap(Network):
    config: PlaqueConfig
    decoder: LanguageModel

    def __init__(self, config: PlaqueConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        channels, stop = config.sam.channels, config.decoder.stop_token
        self.decoding = Decoding(config.decoder.max_tokens, start=stop, end=stop, soft_tokens=config.qformer.queries)
        self.segmenter = Segmenter(config.segmenter, config.size)
        self.sam, self.sam_prompt = ImageEncoder(config.sam, config.size), PromptEncoder(config.sam, config.size)
        self.standardise, self.mixer = Standardise(channels), Mixer(channels)
        self.patches = LesionPatches(channels) if config.qformer.patches else None
        self.qformer = QFormer(config.qformer, channels, config.decoder.width)
        self.decoder = LanguageModel(config.decoder, self.decoding.slots(1))

    def start_from_pretrained(self, whole: bool = True) -> set[str]:
        frozen: set[str] = set()
        if whole and self.config.segmenter.pretrained:
            pretrained.load_segformer(self.segmenter, self.config.segmenter)
        if whole and self.config.qformer.pretrained:
            pretrained.load_qformer(self.qformer, self.config.qformer)
        if self.config.sam.pretrained:
            pretrained.load_sam(self.sam, self.sam_prompt, self.config.sam)
            frozen |= self.names("sam.", "sam_prompt.")
        if self.config.decoder.pretrained:
            pretrained.load_language(self.decoder, self.config.decoder)
            frozen |= self.names("decoder.")
        return frozen

    def finalize(self) -> Self:
        if isinstance(self.qformer.injection, Injection):
            self.qformer.injection = self.qformer.injection.merged()
        return super().finalize()

    def prompt_tokens(self, box: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Returns SAM's box tokens and dense prompt. `mask` (batch, size / 4, size / 4) is each cell's plaque share."""
        return self.sam_prompt(box, (2 * mask - 1) * _MASK_LOGIT)

    def soft_prefix(self, image_tokens: Tensor, box: Tensor, mask: Tensor, image: Tensor) -> Tensor:
        """Returns one plaque's soft prefix for the language model: (batch, queries, width)."""
        tokens, position_encoding = self.standardise(image_tokens), self.sam_prompt.grid()
        added = position_encoding + 2 * self.patches(image, mask) if self.patches else position_encoding
        return self.qformer(tokens, self.mixer(tokens, added, *self.prompt_tokens(box, mask)))

    def manifest_fields(self) -> dict[str, Any]:
        segmenter = self.config.segmenter
        close_up = segmenter.close_up and segmenter.close_up * segmenter.close_up_scale
        return {
            "labels": ("background", *(("wall", "lumen") if segmenter.lumen else ("plaque",))),
            "preprocessing": Preprocessing(self.config.size, self.config.size // 4, close_up=close_up),
            "decoding": self.decoding,
        }

    def stages(self) -> dict[str, Stage]:
        config, decoder = self.config, self.config.decoder
        table: Table = {
            "image": ("uint8", (config.size, config.size)),
            "mask_logits": ("float32", (config.size // 4, config.size // 4, 2 if config.segmenter.lumen else 1)),
            "descriptor": ("float32", (config.segmenter.widths[1],)),
            "image_tokens": ("float32", ((config.size // PATCH) ** 2, config.sam.channels)),
            "box": ("float32", (4,)),
            "mask": ("float32", (config.size // 4, config.size // 4)),
            "soft": ("float32", (config.qformer.queries, decoder.width)),
        }
        cache = (self.dtype_name, (decoder.key_heads, "slots", decoder.width // decoder.heads))
        return {
            "segment": Stage.of("segment", self.segmenter, table, ("image",), ("mask_logits", "descriptor")),
            "sam": Stage.of("sam", lambda image: [self.sam(image)], table, ("image",), ("image_tokens",)),
            "memory": Stage.of("memory", self._memory, table, ("image_tokens", "box", "mask", "image"), ("soft",)),
            **decoder_stages(self._step, table, ("soft",), cache, decoder.layers, decoder.vocabulary, self.decoding),
        }

    def _memory(self, image_tokens: Tensor, box: Tensor, mask: Tensor, image: Tensor) -> list[Tensor]:
        return [self.soft_prefix(image_tokens, box, mask, image)]

    def _step(
        self, tokens: Tensor, slot: Tensor, position: Tensor, attention_mask: Tensor, soft: Tensor, *caches: Tensor
    ) -> list[Tensor]:
        """The first positions read the soft prefix in place of a token, so the prefill needs no stage of its own."""
        positions = query_positions(tokens, slot, position)
        chosen = (positions[:, :, None] == torch.arange(soft.shape[1], device=positions.device)).float()
        words = self.decoder.embedding(tokens).float() * (positions >= soft.shape[1])[:, :, None]
        x = words + (chosen[..., None] * soft[:, None]).sum(2)
        bias = (positions[:, :, None] < position[:, None]) * MASK_VALUE + attention_mask
        logits, written = self.decoder(x, positions, bias, pairs(caches), slot)
        return [logits, tokens * 0, *flatten(written)]
