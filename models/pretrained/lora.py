"""Merging a PEFT LoRA adapter into its base model's tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ...engine.errors import ModelError
from .source import Source

Lazy = Callable[[], Tensor]

_LORA = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(\.weight|\.bias)?")
_SAVED_WHOLE = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
# With these, an adapter is more than a change to its base's weights.
_UNSUPPORTED = (
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others alter the base model first


def merge_adapter(
    tensors: dict[str, Lazy], adapter: Mapping[str, Lazy], source: Source, rename: Callable[[str], str]
) -> None:
    """Replaces each of the base's `tensors` that the adapter changes. `rename` gives the names that they go by."""
    settings = source.adapter or {}
    odd = [name for name in _UNSUPPORTED if settings.get(name)]
    odd += ["peft_type"] * (settings.get("peft_type", "LORA") != "LORA")
    odd += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if odd:
        raise ModelError(f"The adapter in {source} has {odd[0]} = {settings[odd[0]]}, which is not supported.")

    factors: defaultdict[str, dict[str, Lazy]] = defaultdict(dict)
    for name, read in adapter.items():
        name = name.removeprefix("base_model.model.")
        if found := _LORA.fullmatch(name):
            factor = "bias" if found[3] == ".bias" else found[2]
            factors[found[1]][f"embedding_{factor}" if "lora_embedding" in name else factor] = read
        else:  # a tensor that was trained whole; one that the base has no place for is left over later
            tensors[rename(_SAVED_WHOLE.sub("", name))] = read
    for module, parts in factors.items():
        weight, bias = rename(f"{module}.weight"), rename(f"{module}.bias")
        whole = any({f"{kind}A", f"{kind}B"} <= parts.keys() for kind in ("", "embedding_"))
        if weight not in tensors or not whole or ("bias" in parts and bias not in tensors):
            raise ModelError(f"The adapter in {source} does not fit its base model at {module}.")
        scale = _scale(settings, module, len((parts.get("A") or parts["embedding_A"])()))
        tensors[weight] = partial(_merged, tensors[weight], parts, scale, f"{source} does not fit its base at {module}")
        if "bias" in parts:
            tensors[bias] = partial(_sum, tensors[bias], parts["bias"], scale)


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = settings.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, settings.get("lora_alpha", 8)) / (rank**0.5 if settings.get("use_rslora") else rank)


def _sum(base: Lazy, change: Lazy, scale: float) -> Tensor:
    return base().float() + scale * change().float()


def _merged(base: Lazy, parts: Mapping[str, Lazy], scale: float, misfit: str) -> Tensor:
    """Returns W + scale BA. An embedding's table is stored transposed, and DoRA then sets each output's length."""
    kind = "embedding_" if "embedding_A" in parts else ""
    weight = base().float().T if kind else base().float()
    change = parts[f"{kind}B"]().float().flatten(1) @ parts[f"{kind}A"]().float().flatten(1)
    if change.shape != weight.flatten(1).shape:
        raise ModelError(f"The adapter in {misfit}.")
    merged = weight.flatten(1) + scale * change
    if "magnitude_vector" in parts:
        merged = merged * parts["magnitude_vector"]().float().reshape(-1, 1) / merged.norm(dim=1, keepdim=True)
    return merged.T if kind else merged.reshape(weight.shape)
