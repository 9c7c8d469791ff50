"""Parts that were trained elsewhere to one checkpoint, and to the recipe that trains it further."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
import torch

from ..engine.errors import InputError
from ..engine.files import atomic
from ..models.checkpoint import Header, save_checkpoint
from ..models.families import build_network, config_type
from ..models.pretrained import Source
from ..models.pretrained.parts import PARTS, place_of, with_pretrained_fields
from .recipes.reader import BUILT_IN
from .text.tokenizer import make_tokenizer

_UNTRAINED = {
    "lux": "its heads, CBAM and graph",
    "dual": "its heads, CBAM and projection",
    "plaquecap": "the prompt's mixer and injection",
}


def import_parts(
    names: Sequence[str], family: str | None, out: Path, size: int | None, overwrite: bool
) -> tuple[Header, Path]:
    """Writes a checkpoint of these pretrained parts, and a recipe beside it. Returns its header and the recipe's path.

    The family's paper recipe gives everything else, and any part that is not named.
    """
    recipe_file = out.with_suffix(".toml")
    for path in (out, recipe_file):
        if path.is_dir() or (path.exists() and not overwrite) or out == recipe_file:
            raise InputError(f"{path} exists; choose another --out, or add --overwrite to replace a file.")
    family, given = _assign(names, family)
    recipe = tomllib.loads(BUILT_IN[f"{family}-paper"].read_text(encoding="utf-8"))
    model = recipe["model"] | {part: _own_fields(recipe["model"].get(part, {}), x) for part, x in given.items()}
    model = with_pretrained_fields(family, model)
    if family == "plaquecap":  # an encoder with no classes of its own gets the paper's
        model["segmenter"].setdefault("lumen", False)
    if size:
        model |= {"size": size} if family == "plaquecap" else {"preprocessing": _resized(model, size)}
    try:
        config = msgspec.convert(model, config_type(model))
    except msgspec.ValidationError as error:
        raise InputError(f"These parts do not make a {family} model: {error}.") from None

    torch.manual_seed(0)
    network = build_network(config, make_tokenizer(config.decoder, []))
    frozen = network.start_from_pretrained()
    provenance = {"imported": {part: Path(source.name).name for part, source in given.items()}}
    caveat = f"This model was imported and has not been trained as a whole: {_UNTRAINED[family]} have learnt nothing."
    region_kind: Any = "plaque" if family == "plaquecap" else "evidence"
    header = Header(out.stem, config, region_kind, provenance, caveat=caveat)
    save_checkpoint(out, network, frozen, header, exact=True)
    with atomic(recipe_file) as path:
        path.write_text(tomli_w.dumps(recipe | {"name": out.stem, "model": model}), encoding="utf-8")
    return header, recipe_file


def _assign(names: Sequence[str], family: str | None) -> tuple[str, dict[str, Source]]:
    """Returns the family, and the source of each of its parts that was named."""
    given: dict[str, Source] = {}
    # A checkpoint finds its frozen parts again by these names, from any folder.
    for source in (Source(str(Path(name).absolute()) if Path(name).exists() else name) for name in names):
        first_family, part = place_of(source)
        family = family or first_family
        if part == "decoder" and part in given and family == "dual":
            part = "refiner"
        if (first_family == "plaquecap") != (family == "plaquecap") or part not in PARTS[family]:
            raise InputError(f"{source} is a {part} of {first_family}, and cannot be a part of {family}.")
        if given.setdefault(part, source) is not source:
            raise InputError(f"{given[part]} and {source} would both be the {part}; name one.")
    if "qformer" in given and "text_config" in given["qformer"].settings():  # a whole BLIP-2
        given.setdefault("decoder", given["qformer"])
    assert family
    return family, given


def _own_fields(paper: dict[str, Any], source: Source) -> dict[str, Any]:
    """Returns a part's table: the source, and those of the paper's settings that a source cannot give."""
    return {name: paper[name] for name in ("patches", "max_tokens") if name in paper} | {"pretrained": source.name}


def _resized(model: dict[str, Any], size: int) -> dict[str, Any]:
    return model.get("preprocessing", {}) | {"size": size, "grid": size // 32}
