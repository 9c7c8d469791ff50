"""T5, T5 v1.1 and FLAN-T5, as Transformers saves them."""

from typing import Any

from torch import Tensor, nn

from ...engine.errors import ModelError
from ..config import DecoderConfig
from ..layers import lowrank
from .source import Source
from .weights import Weights, later, require_fields, require_settings

_LAYER = {
    "self_norm": ["0.layer_norm"],
    "qkv": ["0.SelfAttention.q", "0.SelfAttention.k", "0.SelfAttention.v"],
    "self_out": ["0.SelfAttention.o"],
    "feed_norm": ["{feed}.layer_norm"],
    "feed_in": ["{feed}.DenseReluDense.wi"],
    "feed_out": ["{feed}.DenseReluDense.wo"],
    "cross_norm": ["1.layer_norm"],
    "query": ["1.EncDecAttention.q"],
    "visual_kv": ["1.EncDecAttention.k", "1.EncDecAttention.v"],
    "graph_kv": ["1.EncDecAttention.k", "1.EncDecAttention.v"],
    "cross_out": ["1.EncDecAttention.o"],
}
_GATED = {"feed_in": ["{feed}.DenseReluDense.wi_0", "{feed}.DenseReluDense.wi_1"]}
_SUPPORTED = {
    "model_type": "t5",
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
_SHARED, _OUTPUT = "shared.weight", "lm_head.weight"
_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_NEVER_READ = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias"


def t5_fields(source: Source) -> dict[str, Any]:
    """Returns the `DecoderConfig` fields of a pretrained T5."""
    return _fields(_open(source))


def _open(source: Source) -> Weights:
    settings = source.settings()
    require_settings(source, settings, _SUPPORTED)
    if (activation := settings.get("feed_forward_proj", "relu")) not in ("relu", "gated-gelu"):
        raise ModelError(f"{source} has feed_forward_proj = {activation}, which is not supported.")
    weights = Weights(source, tied={_OUTPUT: _SHARED})
    for copy in _COPIES:
        if copy in weights and not weights.equal(copy, _SHARED):
            raise ModelError(f"{source} has an {copy} of its own, which is not supported.")
    return weights


def _scales_output(source: Source) -> bool:
    """The first T5 scales its last state, since its output layer is its embedding."""
    settings = source.settings()
    return bool(settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings", True)))


def _fields(weights: Weights) -> dict[str, Any]:
    first = "decoder.block.0.layer"
    (vocabulary, width), inner = weights[_SHARED].shape, len(weights[f"{first}.0.SelfAttention.q.weight"])
    heads = weights[f"{first}.0.SelfAttention.relative_attention_bias.weight"].shape[1]
    return {
        "vocabulary": vocabulary,
        "width": width,
        "heads": heads,
        "head_size": 0 if inner == width else inner // heads,
        "layers": weights.count(r"decoder\.block\.(\d+)\."),
        "feed_forward": weights[f"{first}.2.DenseReluDense.wo.weight"].shape[1],
        "gated": f"{first}.2.DenseReluDense.wi_0.weight" in weights,
        "tied": weights.equal(_OUTPUT, _SHARED) and _scales_output(weights.source),
    }


def load_t5_decoder(decoder: nn.Module, config: DecoderConfig) -> None:
    source = Source.of(config)
    weights, gain = _open(source), config.width**-0.5 if _scales_output(source) else 1.0
    require_fields(source, config, _fields(weights), "gated", *(["tied"] if config.tied else []))

    def fit(name: str, x: Tensor, _: object) -> Tensor:
        return x * gain if name == "output.weight" else x

    weights.copy_into(decoder, t5_sources(config, "decoder") | {"embedding": ["shared"], "output": ["lm_head"]}, fit)
    _finish(weights, config, "decoder")


def load_t5_encoder(encoder: nn.Module, config: DecoderConfig) -> None:
    weights = _open(Source.of(config))
    weights.copy_into(encoder, t5_sources(config, "encoder"))
    _finish(weights, config, "encoder")


def _finish(weights: Weights, config: DecoderConfig, stack: str) -> None:
    """Each stack is loaded by itself, so the other's tensors are not this one's to account for."""
    weights.skip(r"encoder\." if stack == "decoder" else r"decoder\.|shared\.|lm_head\.")
    weights.skip(_NEVER_READ)
    weights.finish({"the layers past `layers`": later(rf"{stack}\.block", config.layers)})


def t5_sources(config: DecoderConfig, stack: str) -> dict[str, list[str]]:
    """Maps each of our modules in T5's `encoder` or `decoder` to the Transformers modules that make it."""
    feed = 2 if stack == "decoder" else 1
    sources = {
        "position_bias": [f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"],
        "final_norm": [f"{stack}.final_layer_norm"],
    }
    for index in range(config.layers):
        for ours, theirs in (_LAYER | (_GATED if config.gated else {})).items():
            sources[f"layers.{index}.{ours}"] = [f"{stack}.block.{index}.layer.{t.format(feed=feed)}" for t in theirs]
    return sources


def adapt_t5(model: nn.Module, path: str, config: DecoderConfig, whole: bool) -> set[str]:
    """Loads and adapts one of a model's T5 decoders. Returns the names of the tensors that stay the hub's."""
    decoder = model.get_submodule(path)
    if config.pretrained and (whole or config.rank):
        load_t5_decoder(decoder, config)
    if not config.rank:
        return set()
    lowrank.adapt(decoder, config.rank, lambda name: not name.endswith(("gate", "output")))
    kept = (".base.weight", "embedding.weight", "output.weight", "position_bias.weight")
    return {f"{path}.{name}" for name in decoder.state_dict() if name.endswith(kept)}
