"""What kind of model a source holds, and the configuration that loads it."""

from collections.abc import Callable
from typing import Any

from ...engine.errors import ModelError
from .language import language_fields
from .qformer import qformer_fields
from .resnet import resnet_fields
from .sam import sam_fields
from .segformer import segformer_fields
from .source import Source
from .t5 import t5_fields
from .tokenizer import line_break, load_tokenizer


def _language_fields(source: Source) -> dict[str, Any]:
    return language_fields(source) | {"stop_token": line_break(load_tokenizer(source), source)}


# For each family, the tables under a recipe's `[model]` that may be pretrained, and what reads their fields.
PARTS: dict[str, dict[str, Callable[[Source], dict[str, Any]]]] = {
    "lux": {"backbone": resnet_fields, "decoder": t5_fields},
    "dual": {"backbone": resnet_fields, "decoder": t5_fields, "refiner": t5_fields},
    "plaquecap": {
        "segmenter": segformer_fields,
        "sam": sam_fields,
        "qformer": qformer_fields,
        "decoder": _language_fields,
    },
}
# Each `model_type` of Transformers, with its first family and its table there. timm and torchvision state none.
_TYPES: dict[str | None, tuple[str, str]] = {
    None: ("lux", "backbone"),
    "resnet": ("lux", "backbone"),
    "timm_wrapper": ("lux", "backbone"),
    "t5": ("lux", "decoder"),
    "segformer": ("plaquecap", "segmenter"),
    "sam": ("plaquecap", "sam"),
    "blip-2": ("plaquecap", "qformer"),
    "blip_2_qformer": ("plaquecap", "qformer"),
    "opt": ("plaquecap", "decoder"),
    "llama": ("plaquecap", "decoder"),
}


def place_of(source: Source) -> tuple[str, str]:
    """Returns the first family that a source's model can be a part of, and the part's name."""
    source.weight_files()  # raises if there is nothing there
    if (kind := source.settings().get("model_type")) not in _TYPES:
        raise ModelError(
            f"{source} is a model of type {kind}, which is not supported; {', '.join(filter(None, _TYPES))} are."
        )
    return _TYPES[kind]


def with_pretrained_fields(family: str, model: dict[str, Any]) -> dict[str, Any]:
    """Takes a recipe's `[model]`. Each part that names a `pretrained` model gains the sizes that it leaves out."""
    filled = dict(model)
    for name, read_fields in PARTS.get(family, {}).items():
        if isinstance(part := model.get(name), dict) and isinstance(part.get("pretrained"), str) and part["pretrained"]:
            filled[name] = (
                read_fields(Source(part["pretrained"], part.get("revision"), part.get("adapter", True))) | part
            )
    return filled
