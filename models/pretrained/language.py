"""OPT and Llama-style language models, as Transformers saves them, alone or within BLIP-2."""

from typing import Any

from torch import nn

from ...engine.errors import ModelError
from ..config import LanguageConfig
from .source import Source
from .weights import Weights, require_fields, require_settings

_QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
_LAYER = {
    "llama": {
        "self_norm": ["input_layernorm"],
        "qkv": _QKV,
        "self_out": ["self_attn.o_proj"],
        "feed_norm": ["post_attention_layernorm"],
        "feed_in": ["mlp.gate_proj", "mlp.up_proj"],
        "feed_out": ["mlp.down_proj"],
    },
    "opt": {
        "self_norm": ["self_attn_layer_norm"],
        "qkv": _QKV,
        "self_out": ["self_attn.out_proj"],
        "feed_norm": ["final_layer_norm"],
        "feed_in": ["fc1"],
        "feed_out": ["fc2"],
    },
}
_SUPPORTED: dict[str, dict[str, Any]] = {
    "llama": {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_scaling": None},
    "opt": {"activation_function": "relu", "do_layer_norm_before": True, "enable_bias": True},
}
_RENAMES = ((r"^language_model\.", ""), (r"^model\.", ""), (r"^decoder\.", ""))
_EMBEDDING, _OUTPUT = "embed_tokens.weight", "lm_head.weight"
_OPT_OFFSET = 2  # its table of positions starts with two unused rows


def language_fields(source: Source) -> dict[str, Any]:
    """Returns the `LanguageConfig` fields of a pretrained language model, but for `stop_token`."""
    return _fields(_open(source))


def _open(source: Source) -> Weights:
    return Weights(source, _RENAMES, tied={_OUTPUT: _EMBEDDING})


def _fields(weights: Weights) -> dict[str, Any]:
    source, whole = weights.source, weights.source.settings()
    theirs = whole.get("text_config", whole)
    if (style := theirs.get("model_type")) not in _SUPPORTED:
        raise ModelError(f"{source} has a language model of type {style}, which is not supported; opt and llama are.")
    require_settings(source, theirs, _SUPPORTED[style])
    rope = {"rope_theta": theirs.get("rope_theta", 10_000), **(theirs.get("rope_parameters") or {})}
    require_settings(source, rope, {"rope_type": "default"})
    # A configuration that lies within another leaves out its defaults.
    (vocabulary, width), heads = (
        weights[_EMBEDDING].shape,
        theirs.get("num_attention_heads", 12 if style == "opt" else 32),
    )
    if "project_in.weight" in weights or theirs.get("head_dim") not in (None, width // heads):
        raise ModelError(f"{source} has project_in or a head_dim of its own, which is not supported.")
    fields = {
        "style": style,
        "vocabulary": vocabulary,
        "width": width,
        "heads": heads,
        "key_heads": theirs.get("num_key_value_heads") or heads,
        "layers": weights.count(r"layers\.(\d+)\."),
        "feed_forward": weights[f"layers.0.{_LAYER[style]['feed_out'][0]}.weight"].shape[1],
        "tied": weights.equal(_OUTPUT, _EMBEDDING),
        "norm_epsilon": theirs.get("rms_norm_eps", 1e-5),
    }
    return fields if style == "opt" else fields | {"rope_theta": float(rope["rope_theta"])}


def load_language(model: nn.Module, config: LanguageConfig) -> None:
    weights = _open(Source.of(config))
    found = _fields(weights)
    require_fields(weights.source, config, found, "style", "heads", "layers", "norm_epsilon", "rope_theta")
    if config.tied:
        require_fields(weights.source, config, found, "tied")
    sources = {
        "embedding": ["embed_tokens"],
        "places": ["embed_positions"],
        "final_norm": ["final_layer_norm" if config.style == "opt" else "norm"],
        "output": ["lm_head"],
    }
    for index in range(config.layers):
        for ours, theirs in _LAYER[config.style].items():
            sources[f"layers.{index}.{ours}"] = [f"layers.{index}.{name}" for name in theirs]
    weights.copy_into(model, sources, lambda name, x, shape: x[_OPT_OFFSET:][: shape[0]] if "places" in name else x)
    weights.skip(r"qformer\.|query_tokens|language_projection\.|vision_model\.")  # BLIP-2's other parts
    weights.finish({})
