"""BLIP-2's Q-Former, with its queries and its projection, as Transformers saves them."""

from typing import Any

from torch import nn

from ..config import QFormerConfig
from .source import Source
from .weights import Weights, log, require_fields, require_settings

_RENAMES = ((r"^qformer\.", ""),)
_LAYER = {
    "qkv": [f"attention.attention.{name}" for name in ("query", "key", "value")],
    "mixed": ["attention.output.dense"],
    "self_norm": ["attention.output.LayerNorm"],
    "query": ["crossattention.attention.query"],
    "seen": ["crossattention.output.dense"],
    "cross_norm": ["crossattention.output.LayerNorm"],
    "feed.widen": ["intermediate_query.dense"],
    "feed.narrow": ["output_query.dense"],
    "feed.norm": ["output_query.LayerNorm"],
}
_SUPPORTED = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "position_embedding_type": "absolute"}
_UNUSED = {
    "its image encoder, whose place SAM takes": r"vision_model\.",
    "its parts for text": r"embeddings\.|encoder\.layer\.\d+\.(intermediate|output)\.|(vision|text)_proj|itm_head",
}


def qformer_fields(source: Source) -> dict[str, Any]:
    """Returns the `QFormerConfig` fields of a pretrained Q-Former, alone or within BLIP-2."""
    return _fields(Weights(source, _RENAMES))


def _fields(weights: Weights) -> dict[str, Any]:
    whole = weights.source.settings()
    theirs = whole.get("qformer_config", whole)
    require_settings(weights.source, theirs, _SUPPORTED)
    width, encoder_width = weights.peek("encoder.layer.0.crossattention.attention.key.weight").shape
    fields = {
        "width": width,
        "encoder_width": encoder_width,
        "heads": theirs.get("num_attention_heads", 12),
        "layers": weights.count(r"encoder\.layer\.(\d+)\."),
        "cross_every": theirs.get("cross_attention_frequency", 2),
        "feed_forward": len(weights.peek("encoder.layer.0.intermediate_query.dense.bias")),
    }
    return fields | ({"queries": weights.peek("query_tokens").shape[1]} if "query_tokens" in weights else {})


def load_qformer(qformer: nn.Module, config: QFormerConfig) -> None:
    weights = Weights(Source.of(config), _RENAMES)
    require_fields(weights.source, config, _fields(weights), "heads", "layers", "cross_every")
    crossing = (
        f"encoder.layer.{index}.crossattention.attention" for index in range(0, config.layers, config.cross_every)
    )
    sources = {"norm": ["layernorm"], "injection.plain": [f"{x}.{kind}" for x in crossing for kind in ("key", "value")]}
    for index in range(config.layers):
        for ours, theirs in _LAYER.items():
            sources[f"layers.{index}.{ours}"] = [f"encoder.layer.{index}.{name}" for name in theirs]
    for ours, name in (("queries", "query_tokens"), ("project", "language_projection")):
        if name in weights or f"{name}.weight" in weights:
            sources[ours] = [name]
        else:
            log.info(f"{weights.source} has no {name}, so that starts at random.")
    weights.copy_into(qformer, sources, lambda name, x, _: x[0] if name == "queries" else x)
    weights.skip(r"language_model\.")  # the decoder's, if it is wanted
    weights.finish(_UNUSED)
