"""Checkpoints: one safetensors file with the trained tensors, the configuration and the tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from ..engine.bundle.manifest import WEIGHTS, Bundle, RegionKind, check_format, migrate_header
from ..engine.errors import ModelError
from ..engine.files import atomic
from ..engine.settings import Settings
from .config import Config
from .families import build_network, config_type
from .network import Network
from .pretrained import Source, fetch
from .pretrained.source import ADAPTER_CONFIG

FORMAT = 3
TEACHER = "teacher"  # a module that only an unfinished run has


class Header[C: Config](Settings, frozen=True):
    """All that a checkpoint holds besides its tensors."""

    name: str
    model: C
    region_kind: RegionKind = "evidence"
    provenance: dict[str, Any] = msgspec.field(default_factory=dict)  # for people to read
    tokenizer: str | None = None  # None is the pretrained decoder's own
    phrases: list[list[int]] | None = None  # for speculative decoding; None leaves them to the export
    format: int = FORMAT
    template_captions: bool = False  # it was trained on captions that were written by rule
    caveat: str = ""  # what a reader of its results must know of its labels
    progress: dict[str, Any] | None = None  # of an unfinished run, whose optimizer's tensors have a `/` in their names


def write_tensors(path: Path, tensors: dict[str, Tensor], header: object) -> None:
    """Writes a safetensors file atomically, with `header` as JSON in its metadata."""
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone
        save_file(packed, partial, {"lesioncap": msgspec.json.encode(header).decode()})
        partial.chmod(mode)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors and the header of a file that `write_tensors` wrote."""
    try:
        with safe_open(path, "pt") as file:
            header = msgspec.json.decode((file.metadata() or {})["lesioncap"], type=dict[str, Any])
            return file.get_tensors(), header
    except (SafetensorError, KeyError, OSError, msgspec.MsgspecError):
        raise ModelError(f"{path} is missing, damaged or not a lesioncap checkpoint.") from None


def save_checkpoint(path: Path, model: Network, frozen: set[str], header: Header, exact: bool = False) -> None:
    """Writes every tensor that is not named in `frozen`. Unless `exact`, matrices are stored as fp16."""
    tensors = {
        name: tensor.half() if tensor.ndim > 1 and not exact else tensor
        for name, tensor in model.state_dict().items()
        if name not in frozen
    }
    write_tensors(path, tensors, full_header(model, header))


def full_header(model: Network, header: Header) -> Header:
    """Returns the header with the model's configuration, and its tokenizer unless that is the hub's."""
    decoder, own = model.config.decoder, model.tokenizer.to_str()
    theirs = Source.of(decoder).find("tokenizer.json") if decoder.pretrained else None
    tokenizer = None if theirs and own == Tokenizer.from_file(str(theirs)).to_str() else own
    return msgspec.structs.replace(header, model=model.config, tokenizer=tokenizer)


def load_checkpoint(path: Path) -> tuple[Network, Header]:
    """Returns a checkpoint's network, ready for inference, and its header."""
    model, _, header = open_checkpoint(path)
    return model.finalize(), header


def open_checkpoint(path: Path) -> tuple[Network, set[str], Header]:
    """Returns a checkpoint's network as training left it, its frozen tensors' names and its header.

    An adapted model's frozen weights come from the hub's cache, or the hub.
    """
    tensors, fields = read_tensors(path)
    check_format(fields.get("format"), FORMAT, f"The checkpoint {path}")
    if fields["format"] < 3:
        _leave_adapters_out(fields.get("model"))
    try:
        header = msgspec.convert(migrate_header(fields), Header[config_type(fields.get("model"))])  # type: ignore[misc]
    except msgspec.ValidationError as error:
        raise ModelError(f"{path} is not a lesioncap checkpoint: {error}.") from None
    text = header.tokenizer or fetch(header.model.decoder, "tokenizer.json").read_text(encoding="utf-8")
    model = build_network(header.model, Tokenizer.from_str(text))
    frozen = model.start_from_pretrained(whole=False)
    own = {name: tensor for name, tensor in tensors.items() if "/" not in name and not name.startswith(f"{TEACHER}.")}
    _restore(model, own, frozen, path)
    return model, frozen, header


def average_checkpoints(paths: Sequence[Path]) -> tuple[Network, set[str], Header]:
    """As `open_checkpoint`, with the mean of their weights. That suits runs that began from one checkpoint."""
    model, frozen, header = open_checkpoint(paths[0])
    for count, path in enumerate(paths[1:], 2):
        other, _, its_header = open_checkpoint(path)
        if (its_header.model, its_header.tokenizer) != (header.model, header.tokenizer):
            raise ModelError(f"{path} is another model than {paths[0]}, so the two cannot be averaged.")
        for ours, theirs in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
            if ours.is_floating_point():
                ours.lerp_(theirs, 1 / count)
    return model, frozen, header


def _leave_adapters_out(model: object) -> None:
    """Up to format 2, an adapter beside a part's pretrained weights was ignored, so the model learnt without it."""
    for part in model.values() if isinstance(model, dict) else ():
        if isinstance(part, dict) and part.get("pretrained") and Path(part["pretrained"], ADAPTER_CONFIG).is_file():
            part["adapter"] = False


def load_bundle(bundle: Bundle) -> tuple[Network, Header]:
    """Returns a float bundle's PyTorch network and header. It reads the same weights file as the ONNX stages."""
    manifest = bundle.manifest
    bundle.require_float()
    config = msgspec.convert(manifest.model, config_type(manifest.model))
    header = Header(
        manifest.name,
        config,
        manifest.region_kind,
        manifest.provenance,
        phrases=bundle.phrases(),
        template_captions=manifest.template_captions,
        caveat=manifest.caveat,
    )
    model = build_network(config, bundle.tokenizer()).finalize()
    if manifest.precision == "fp16":
        model.to_fp16()
    _restore(model, load_file(bundle.path(WEIGHTS)), set(), bundle.folder)
    return model, header


def _restore(model: Network, tensors: dict[str, Tensor], absent: set[str], source: Path) -> None:
    wanted = {name: tensor.shape for name, tensor in model.state_dict().items() if name not in absent}
    if wanted != {name: tensor.shape for name, tensor in tensors.items()}:
        raise ModelError(f"{source} is damaged: its tensors do not fit its configuration.")
    with torch.no_grad():
        model.load_state_dict(tensors, strict=False)
