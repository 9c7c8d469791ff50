"""ResNets as Transformers, timm and torchvision save them."""

import re
from typing import Any

from torch import nn

from ...engine.errors import ModelError
from ..config import IMAGENET_MEAN, IMAGENET_STD, BackboneConfig
from ..layers import lowrank
from .source import Source
from .weights import Weights, later, require_settings

# Transformers' names to those of the other two.
_RENAMES = (
    (r"^(resnet|timm_model)\.", ""),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    *((rf"^encoder\.stages\.{stage}\.layers", f"layer{stage + 1}") for stage in range(4)),
    *((rf"\.layer\.{layer}\.convolution", f".conv{layer + 1}") for layer in range(3)),
    *((rf"\.layer\.{layer}\.normalization", f".bn{layer + 1}") for layer in range(3)),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
)
_SUPPORTED = {"downsample_in_bottleneck": False, "downsample_in_first_stage": False, "hidden_act": "relu"}


def resnet_fields(source: Source) -> dict[str, Any]:
    """Returns the `BackboneConfig` fields of a pretrained ResNet, from its tensors."""
    weights = _open(source)
    last = "conv3" if "layer1.0.conv3.weight" in weights else "conv2"
    return {
        "block": "bottleneck" if last == "conv3" else "basic",
        "stem": len(weights["conv1.weight"]),
        "widths": tuple(len(weights[f"layer{stage}.0.{last}.weight"]) for stage in (1, 2, 3, 4)),
        "depths": tuple(weights.count(rf"layer{stage}\.(\d+)\.") for stage in (1, 2, 3, 4)),
    }


def _open(source: Source) -> Weights:
    settings = source.settings()
    require_settings(source, settings, _SUPPORTED)
    require_settings(source, settings.get("pretrained_cfg", {}), {"mean": [*IMAGENET_MEAN], "std": [*IMAGENET_STD]})
    if not re.fullmatch(r"resnet\d+", kind := settings.get("architecture", "resnet0")):  # some differ in no tensor
        raise ModelError(f"{source} is timm's {kind}, which is not supported; only its plain ResNets are.")
    return Weights(source, _RENAMES)


def load_resnet(backbone: nn.Module, config: BackboneConfig) -> None:
    weights = _open(Source.of(config))
    ours = [name for name in backbone.state_dict() if name.startswith(("stem", "stages"))]
    weights.copy_into(backbone, {name: [_their_name(name)] for name in ours})
    dropped = "|".join(later(f"layer{stage}", depth) for stage, depth in enumerate(config.depths, 1))
    weights.finish({"its classifier": r"(fc|classifier)\.", "the blocks past `depths`": dropped})


def _their_name(name: str) -> str:
    *path, module, tensor = name.split(".")
    is_norm = module == "normalization"
    kind = "bn" if is_norm else "conv"
    if path == ["stem"]:
        return f"{kind}1.{tensor}"
    layer = f"downsample.{int(is_norm)}" if path[3] == "shortcut" else f"{kind}{int(path[4]) + 1}"
    return f"layer{int(path[1]) + 1}.{path[2]}.{layer}.{tensor}"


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
