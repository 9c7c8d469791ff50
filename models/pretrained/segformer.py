"""SegFormer and its encoder, MiT, as Transformers saves them."""

from typing import Any

import torch
from torch import nn

from ..config import SegmenterConfig
from .source import Source
from .weights import Weights, log, require_fields, require_settings

# Transformers saves one set of names, and its modules, which an adapter goes by, have another.
_RENAMES = (
    (r"^segformer\.", ""),
    (r"^stages\.(\d)\.patch_embeddings", r"encoder.patch_embeddings.\1"),
    (r"^stages\.(\d)\.blocks", r"encoder.block.\1"),
    (r"^stages\.(\d)\.layer_norm", r"encoder.layer_norm.\1"),
    *((rf"attention\.{name[0]}_proj", f"attention.self.{name}") for name in ("query", "key", "value")),
    (r"attention\.o_proj", "attention.output.dense"),
    (r"sequence_reduction\.sequence_reduction", "self.sr"),
    (r"sequence_reduction\.layer_norm", "self.layer_norm"),
    (r"mlp\.fc", "mlp.dense"),
    (r"layernorm_before", "layer_norm_1"),
    (r"layernorm_after", "layer_norm_2"),
    (r"linear_projections", "linear_c"),
)
_BLOCK = {
    "attention_norm": ["layer_norm_1"],
    "query": ["attention.self.query"],
    "kv": ["attention.self.key", "attention.self.value"],
    "shrink": ["attention.self.sr"],
    "shrunk_norm": ["attention.self.layer_norm"],
    "mixed": ["attention.output.dense"],
    "feed_norm": ["layer_norm_2"],
    "feed_in": ["mlp.dense1"],
    "local": ["mlp.dwconv.dwconv"],
    "feed_out": ["mlp.dense2"],
}
_SUPPORTED = {"model_type": "segformer", "patch_sizes": [7, 3, 3, 3], "strides": [4, 2, 2, 2], "hidden_act": "gelu"}
_FIELDS = {
    "hidden_sizes": "widths",
    "num_attention_heads": "heads",
    "depths": "depths",
    "sr_ratios": "reductions",
    "mlp_ratios": "expansions",
}
_CLASSIFIER, _NORM_EPSILON = "decode_head.classifier", 1e-5


def segformer_fields(source: Source) -> dict[str, Any]:
    """Returns the `SegmenterConfig` fields of a pretrained SegFormer or MiT."""
    return _fields(Weights(source, _RENAMES))


def _fields(weights: Weights) -> dict[str, Any]:
    theirs, pixels = weights.source.settings(), weights.source.settings("preprocessor_config.json")
    require_settings(weights.source, theirs, _SUPPORTED)
    require_settings(weights.source, pixels, {"do_normalize": True, "do_rescale": True})
    fields: dict[str, Any] = {ours: tuple(theirs[name]) for name, ours in _FIELDS.items() if name in theirs}
    fields |= {name: tuple(pixels[f"image_{name}"]) for name in ("mean", "std") if f"image_{name}" in pixels}
    fields["decoder_width"] = theirs.get("decoder_hidden_size", 256)
    if f"{_CLASSIFIER}.bias" in weights and (classes := len(weights.peek(f"{_CLASSIFIER}.bias"))) <= 3:
        fields["lumen"] = classes == 3
    return fields


def load_segformer(segmenter: nn.Module, config: SegmenterConfig) -> None:
    weights = Weights(Source.of(config), _RENAMES)
    found = _fields(weights)
    require_fields(weights.source, config, found, "heads", "mean", "std")
    sources = {}
    for level, depth in enumerate(config.depths):
        sources[f"levels.{level}.patches"] = [f"encoder.patch_embeddings.{level}.proj"]
        sources[f"levels.{level}.patch_norm"] = [f"encoder.patch_embeddings.{level}.layer_norm"]
        sources[f"levels.{level}.norm"] = [f"encoder.layer_norm.{level}"]
        for block in range(depth):
            for ours, theirs in _BLOCK.items():
                sources[f"levels.{level}.blocks.{block}.{ours}"] = [
                    f"encoder.block.{level}.{block}.{x}" for x in theirs
                ]
    weights.copy_into(segmenter, sources)
    if "decode_head.linear_fuse.weight" in weights:
        _load_head(segmenter, weights)
    if found.get("lumen") == config.lumen:
        _load_classifier(segmenter.get_submodule("classify"), weights)
    else:
        log.info(f"{weights.source} has no classifier for this model's classes, so the segmenter's starts at random.")
    weights.finish({"its classifier": rf"classifier\.|{_CLASSIFIER}\."})


def _load_head(segmenter: nn.Module, weights: Weights) -> None:
    """Folds each level's projection, its share of the fusing convolution and the batch norm into one linear map."""
    mean, variance, gain, shift = (
        weights[f"decode_head.batch_norm.{x}"] for x in ("running_mean", "running_var", "weight", "bias")
    )
    gain = gain / (variance + _NORM_EPSILON).sqrt()
    shares = (gain[:, None] * weights["decode_head.linear_fuse.weight"].flatten(1)).chunk(4, 1)[::-1]
    for level, share in enumerate(shares):
        name, unify = f"decode_head.linear_c.{level}.proj", f"levels.{level}.unify"
        bias = share @ weights[f"{name}.bias"] + (shift - gain * mean) / len(shares)
        weights.put(segmenter.get_parameter(f"{unify}.weight"), share @ weights[f"{name}.weight"], name)
        weights.put(segmenter.get_parameter(f"{unify}.bias"), bias, name)


def _load_classifier(classify: nn.Module, weights: Weights) -> None:
    """Orders the classes as background, wall and lumen: by their names where those tell, and otherwise as they are."""
    names = {int(index): name for index, name in weights.source.settings().get("id2label", {}).items()}
    for kind in ("weight", "bias"):
        rows = weights[f"{_CLASSIFIER}.{kind}"]
        rows = rows.flatten(1) if kind == "weight" else rows
        order = sorted(range(len(rows)), key=lambda row: _place(names.get(row, "")))
        rows = rows[order] if len(rows) > 1 else torch.cat([torch.zeros_like(rows), rows])  # one logit is a sigmoid's
        weights.put(classify.get_parameter(kind), rows, _CLASSIFIER)
    ours = {1: ["plaque"], 2: ["background", "plaque"], 3: ["background", "wall", "lumen"]}[len(order)]
    pairs = (f"{names.get(row, row)} as {meaning}" for row, meaning in zip(order, ours, strict=True))
    log.info(f"{weights.source}: its classes are read as follows: {', '.join(pairs)}.")


def _place(label: str) -> int:
    return 0 if "background" in label.lower() else 2 if "lumen" in label.lower() else 1
