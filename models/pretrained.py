"""The hub's weights, under our names. Nothing else in the project reaches the network."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from ..engine.errors import ModelError
from .config import BackboneConfig, DecoderConfig, LanguageConfig, SamConfig
from .layers import lowrank

Part = BackboneConfig | DecoderConfig | LanguageConfig | SamConfig
Sources = Mapping[str, list[str]]  # each of our tensors or modules, and theirs that are joined to make it
Fit = Callable[[str, Tensor, torch.Size], Tensor]

_T5_LAYER = {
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
_QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
_LANGUAGE_LAYER = {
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
_SAM_LAYER = {
    "attention_norm": "layer_norm1",
    "feed_norm": "layer_norm2",
    "qkv": "attn.qkv",
    "mixed": "attn.proj",
    "feed_in": "mlp.lin1",
    "feed_out": "mlp.lin2",
    "rows": "attn.rel_pos_h",
    "columns": "attn.rel_pos_w",
}
_OPT_OFFSET = 2  # its table of positions starts with two unused rows


def fetch(config: Part, file: str) -> Path:
    """Returns the path of a pretrained model's file, from a folder, the hub's cache or the hub."""
    source = config.pretrained or ""
    if (Path(source) / file).is_file():
        return Path(source) / file
    if Path(source).is_dir():
        raise ModelError(f"{source} has no {file}.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, file, revision=config.revision))
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot get {file} of {source} from a folder or the Hugging Face hub: {error}") from None


def adapt_resnet(model: nn.Module, path: str, config: BackboneConfig, whole: bool, freeze: bool = False) -> set[str]:
    """Loads and adapts one of a model's backbones. Returns the names of the tensors that stay the hub's."""
    backbone = model.get_submodule(path)
    if config.pretrained and (whole or config.rank or freeze):
        load_resnet(backbone, config)
    if freeze and config.pretrained:
        return {f"{path}.{name}" for name in backbone.state_dict() if not name.startswith("attention")}
    if not config.rank:
        return set()
    lowrank.adapt(backbone.get_submodule("stages"), config.rank, lambda name: not name.startswith("0."))
    return {
        f"{path}.{name}" for name in backbone.state_dict() if name.endswith((".convolution.weight", ".base.weight"))
    }


def adapt_t5(model: nn.Module, path: str, config: DecoderConfig, whole: bool) -> set[str]:
    """Loads and adapts one of a model's T5 decoders. Returns the names of the tensors that stay the hub's."""
    decoder = model.get_submodule(path)
    if config.pretrained and (whole or config.rank):
        _load(decoder, config, t5_sources(config, "decoder") | {"embedding": ["shared"]})
    if not config.rank:
        return set()
    lowrank.adapt(decoder, config.rank, lambda name: not name.endswith("gate"))
    kept = (".base.weight", "embedding.weight", "position_bias.weight")
    return {f"{path}.{name}" for name in decoder.state_dict() if name.endswith(kept)}


def load_resnet(backbone: nn.Module, config: BackboneConfig) -> None:
    """Loads a ResNet under Transformers' names, or under those that timm and torchvision share."""
    with safe_open(_weight_files(config)[0], "pt") as file:
        rename = _torchvision_name if "conv1.weight" in file.keys() else _transformers_name  # noqa: SIM118
    ours = [name for name in backbone.state_dict() if name.startswith(("stem", "stages"))]
    _load(backbone, config, {name: [rename(name)] for name in ours})


def _transformers_name(name: str) -> str:
    part, _, rest = name.partition(".")
    if part == "stem":
        return f"resnet.embedder.embedder.{rest}"
    return f"resnet.encoder.stages.{rest.replace('.', '.layers.', 1)}"


def _torchvision_name(name: str) -> str:
    *path, module, tensor = name.split(".")
    is_norm = module == "normalization"
    kind = "bn" if is_norm else "conv"
    if path == ["stem"]:
        return f"{kind}1.{tensor}"
    layer = f"downsample.{int(is_norm)}" if path[3] == "shortcut" else f"{kind}{int(path[4]) + 1}"
    return f"layer{int(path[1]) + 1}.{path[2]}.{layer}.{tensor}"


def load_t5_encoder(encoder: nn.Module, config: DecoderConfig) -> None:
    _load(encoder, config, t5_sources(config, "encoder"))


def t5_sources(config: DecoderConfig, stack: str) -> dict[str, list[str]]:
    """Maps each of our modules in T5's `encoder` or `decoder` to the Transformers modules that make it."""
    feed = 2 if stack == "decoder" else 1
    sources = {
        "position_bias": [f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"],
        "final_norm": [f"{stack}.final_layer_norm"],
    }
    for index in range(config.layers):
        for ours, theirs in _T5_LAYER.items():
            sources[f"layers.{index}.{ours}"] = [f"{stack}.block.{index}.layer.{t.format(feed=feed)}" for t in theirs]
    return sources


def load_language(model: nn.Module, config: LanguageConfig) -> None:
    stem, norm = ("decoder.", "final_layer_norm") if config.style == "opt" else ("", "norm")
    sources = {
        "embedding": [f"{stem}embed_tokens"],
        "places": [f"{stem}embed_positions"],
        "final_norm": [f"{stem}{norm}"],
        "output": ["lm_head"],
    }
    for index in range(config.layers):
        for ours, theirs in _LANGUAGE_LAYER[config.style].items():
            sources[f"layers.{index}.{ours}"] = [f"{stem}layers.{index}.{name}" for name in theirs]
    _check_language(config, json.loads(fetch(config, "config.json").read_bytes()))
    _load(model, config, sources, lambda name, x, shape: x[_OPT_OFFSET:][: shape[0]] if "places" in name else x)


def _check_language(config: LanguageConfig, theirs: dict) -> None:
    """Refuses a pretrained model that differs in settings which its tensors' shapes do not show."""
    rope = {"rope_theta": theirs.get("rope_theta", 10_000), **(theirs.get("rope_parameters") or {})}
    opt = config.style == "opt"
    pairs = {
        "style": (config.style, theirs.get("model_type")),
        "heads": (config.heads, theirs.get("num_attention_heads")),
        "layers": (config.layers, theirs.get("num_hidden_layers")),
        "tied": (config.tied, theirs.get("tie_word_embeddings", opt)),
        "norm_epsilon": (config.norm_epsilon, theirs.get("rms_norm_eps", 1e-5)),
        "rope_theta": (config.rope_theta, config.rope_theta if opt else rope["rope_theta"]),
    }
    for name, (ours, found) in pairs.items():
        if ours != found:
            raise ModelError(f"{config.pretrained} has {name} = {found}, and the recipe's decoder has {ours}.")
    scaled = theirs.get("rope_scaling") or rope.get("rope_type", "default") != "default"
    if scaled or theirs.get("attention_bias") or theirs.get("mlp_bias") or not theirs.get("do_layer_norm_before", True):
        raise ModelError(f"{config.pretrained} has scaled rotary positions, added biases or post-norms: unsupported.")


def load_sam(encoder: nn.Module, prompt: nn.Module, config: SamConfig) -> None:
    names = {"patches": "patch_embed.projection", "place": "pos_embed"}
    names |= {"narrow": "neck.conv1", "narrow_norm": "neck.layer_norm1"}
    names |= {"blend": "neck.conv2", "blend_norm": "neck.layer_norm2"}
    names |= {f"layers.{i}.{a}": f"layers.{i}.{b}" for i in range(config.layers) for a, b in _SAM_LAYER.items()}
    _load(encoder, config, {ours: [f"vision_encoder.{theirs}"] for ours, theirs in names.items()}, _fit_sam)
    names = {"halve.0": "conv1", "halve.1": "conv2", "widen": "conv3"}
    names |= {"norms.0": "layer_norm1", "norms.1": "layer_norm2"}
    sources = {ours: [f"prompt_encoder.mask_embed.{theirs}"] for ours, theirs in names.items()}
    sources["corners"] = [f"prompt_encoder.point_embed.{index}.weight" for index in (2, 3)]
    _load(prompt, config, sources | {"frequencies": ["shared_image_embedding.positional_embedding"]}, _fit_sam)


def _fit_sam(name: str, x: Tensor, shape: torch.Size) -> Tensor:
    """The position tables are resampled to our input size, and convolutions of whole patches are flattened."""
    if name == "place":
        side = round(shape[0] ** 0.5)
        return F.interpolate(x.permute(0, 3, 1, 2), (side, side), mode="bicubic", antialias=True)[0].flatten(1).T
    if name.endswith(("rows", "columns")):
        return F.interpolate(x.T[None], shape[0], mode="linear")[0].T
    return x.flatten(1) if x.ndim > len(shape) else x


def _load(module: nn.Module, config: Part, sources: Sources, fit: Fit = lambda name, x, shape: x) -> None:
    """Copies pretrained tensors into a module, as `sources` maps them. `fit` reshapes each to our size."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in _weight_files(config)]
        known = {key.removeprefix("model."): (file, key) for file in files for key in file.keys()}  # noqa: SIM118
        for name, target in module.state_dict().items():
            owner, _, kind = name.rpartition(".")
            parts = sources.get(name) or [f"{part}.{kind}" for part in sources.get(owner, [])]
            tensors = [known[part][0].get_tensor(known[part][1]) for part in parts if part in known]
            value = torch.cat(tensors) if len(tensors) > 1 else next(iter(tensors), None)
            value = None if value is None else fit(name, value.to(target.dtype), target.shape)
            if value is not None and value.shape == target.shape:
                target.copy_(value)
            elif parts:
                raise ModelError(f"{config.pretrained} does not have the configured architecture: {name} differs.")


def _weight_files(config: Part) -> list[Path]:
    try:
        return [fetch(config, "model.safetensors")]
    except ModelError as error:
        try:
            index = json.loads(fetch(config, "model.safetensors.index.json").read_bytes())
        except ModelError:
            raise error from None
    return [fetch(config, name) for name in sorted(set(index["weight_map"].values()))]
