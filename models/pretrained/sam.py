"""SAM's image and prompt encoders, as Transformers saves them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import SamConfig
from .source import Source
from .weights import Weights, later, require_settings

_LAYER = {
    "attention_norm": "layer_norm1",
    "feed_norm": "layer_norm2",
    "qkv": "attn.qkv",
    "mixed": "attn.proj",
    "feed_in": "mlp.lin1",
    "feed_out": "mlp.lin2",
    "rows": "attn.rel_pos_h",
    "columns": "attn.rel_pos_w",
}
_SUPPORTED = {"patch_size": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
_UNUSED = {
    "its mask decoder": r"mask_decoder\.",
    "its point prompts": r"prompt_encoder\.(point_embed|not_a_point_embed|no_mask_embed|shared_embedding)\.",
}


def sam_fields(source: Source) -> dict[str, Any]:
    """Returns the `SamConfig` fields of a pretrained SAM. What its configuration leaves out is ViT-B's, like ours."""
    theirs = source.settings().get("vision_config", {})
    require_settings(source, theirs, _SUPPORTED)
    names = {"hidden_size": "width", "num_attention_heads": "heads", "num_hidden_layers": "layers"}
    names |= {"window_size": "window", "output_channels": "channels", "mlp_dim": "feed_forward"}
    fields = {ours: theirs[name] for name, ours in names.items() if theirs.get(name)}
    if fields.get("feed_forward") == 4 * fields.get("width", SamConfig().width):
        del fields["feed_forward"]
    return fields | ({"global_layers": tuple(theirs["global_attn_indexes"])} if "global_attn_indexes" in theirs else {})


def load_sam(encoder: nn.Module, prompt: nn.Module, config: SamConfig) -> None:
    weights = Weights(Source.of(config))
    require_settings(weights.source, weights.source.settings().get("vision_config", {}), _SUPPORTED)
    names = {"patches": "patch_embed.projection", "place": "pos_embed"}
    names |= {"narrow": "neck.conv1", "narrow_norm": "neck.layer_norm1"}
    names |= {"blend": "neck.conv2", "blend_norm": "neck.layer_norm2"}
    names |= {f"layers.{i}.{a}": f"layers.{i}.{b}" for i in range(config.layers) for a, b in _LAYER.items()}
    weights.copy_into(encoder, {ours: [f"vision_encoder.{theirs}"] for ours, theirs in names.items()}, _fit)
    names = {"halve.0": "conv1", "halve.1": "conv2", "widen": "conv3"}
    names |= {"norms.0": "layer_norm1", "norms.1": "layer_norm2"}
    sources = {ours: [f"prompt_encoder.mask_embed.{theirs}"] for ours, theirs in names.items()}
    sources["corners"] = [f"prompt_encoder.point_embed.{index}.weight" for index in (2, 3)]
    weights.copy_into(prompt, sources | {"frequencies": ["shared_image_embedding.positional_embedding"]}, _fit)
    weights.finish(_UNUSED | {"the layers past `layers`": later(r"vision_encoder\.layers", config.layers)})


def _fit(name: str, x: Tensor, shape: torch.Size) -> Tensor:
    """The position tables are resampled to our input size, and convolutions of whole patches are flattened."""
    if name == "place":
        side = round(shape[0] ** 0.5)
        return F.interpolate(x.permute(0, 3, 1, 2), (side, side), mode="bicubic", antialias=True)[0].flatten(1).T
    if name.endswith(("rows", "columns")):
        return F.interpolate(x.T[None], shape[0], mode="linear")[0].T
    return x.flatten(1) if x.ndim > len(shape) else x
