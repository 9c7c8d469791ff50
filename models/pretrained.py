"""The hub's ResNet and T5 weights, under our names. Nothing else in the project reaches the network."""

import os
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..engine.errors import ModelError
from .config import BackboneConfig, DecoderConfig

_T5_LAYER = {
    "self_norm": ["0.layer_norm"],
    "qkv": ["0.SelfAttention.q", "0.SelfAttention.k", "0.SelfAttention.v"],
    "self_out": ["0.SelfAttention.o"],
    "cross_norm": ["1.layer_norm"],
    "query": ["1.EncDecAttention.q"],
    "visual_kv": ["1.EncDecAttention.k", "1.EncDecAttention.v"],
    "graph_kv": ["1.EncDecAttention.k", "1.EncDecAttention.v"],
    "cross_out": ["1.EncDecAttention.o"],
    "feed_norm": ["2.layer_norm"],
    "feed_in": ["2.DenseReluDense.wi"],
    "feed_out": ["2.DenseReluDense.wo"],
}


def fetch(config: BackboneConfig | DecoderConfig, file: str) -> Path:
    """A file of a pretrained model, from a folder, the hub's cache or the hub."""
    source = config.pretrained or ""
    if (Path(source) / file).is_file():
        return Path(source) / file
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, file, revision=config.revision))
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot get {file} of {source} from a folder or the Hugging Face hub: {error}") from None


def load_resnet(backbone: nn.Module, config: BackboneConfig) -> None:
    sources = {}
    for name in backbone.state_dict():
        part, _, rest = name.partition(".")
        if part == "stem":
            sources[name] = [f"resnet.embedder.embedder.{rest}"]
        elif part == "stages":
            sources[name] = [f"resnet.encoder.stages.{rest.replace('.', '.layers.', 1)}"]
    _load(backbone, config, sources)


def load_t5(decoder: nn.Module, config: DecoderConfig) -> None:
    sources = {
        "embedding.weight": ["shared.weight"],
        "position_bias.weight": ["decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"],
        "final_norm.weight": ["decoder.final_layer_norm.weight"],
    }
    for index in range(config.layers):
        for ours, theirs in _T5_LAYER.items():
            sources[f"layers.{index}.{ours}.weight"] = [f"decoder.block.{index}.layer.{t}.weight" for t in theirs]
    _load(decoder, config, sources)


def _load(module: nn.Module, config: BackboneConfig | DecoderConfig, sources: dict[str, list[str]]) -> None:
    state: dict[str, Tensor] = module.state_dict()
    with safe_open(fetch(config, "model.safetensors"), "pt") as file:
        known = set(file.keys())
        for name, parts in sources.items():
            tensors = [file.get_tensor(part) for part in parts if part in known]
            value = torch.cat(tensors) if len(tensors) > 1 else next(iter(tensors), None)
            if value is None or value.shape != state[name].shape:
                raise ModelError(f"{config.pretrained} does not have the configured architecture: {name} differs.")
            state[name].copy_(value)
