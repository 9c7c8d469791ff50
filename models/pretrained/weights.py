"""A pretrained model's tensors, and copying them into ours. Each must be used, or be known not to matter."""

import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ...engine.errors import ModelError
from .lora import Lazy, merge_adapter
from .source import Source

Sources = Mapping[str, list[str]]  # each of our tensors or modules, and theirs that are joined to make it
Fit = Callable[[str, Tensor, torch.Size], Tensor]
Renames = Iterable[tuple[str, str]]  # patterns and replacements, which give each tensor one name however it was saved

log = logging.getLogger("lesioncap.pretrained")
_WRAPPERS = (r"^(module\.|_orig_mod\.)+", "")  # of DataParallel and torch.compile
_BOOKKEEPING = re.compile(r".*(num_batches_tracked|position_ids|inv_freq)")
_NAMED = 3  # tensors, in a message


class Weights:
    """Tensors by name, each read when it is wanted, with any PEFT adapter merged."""

    def __init__(self, source: Source, renames: Renames = (), tied: Mapping[str, str] | None = None) -> None:
        """`tied` gives tensors that a file may leave out, each with the one that it then equals."""
        self.source, self._renames = source, (_WRAPPERS, *renames)
        files = (_read(path) for path in source.weight_files())
        self._tensors = {self._rename(name): read for file in files for name, read in file.items()}
        for name, twin in (tied or {}).items():
            if twin in self._tensors:
                self._tensors.setdefault(name, self._tensors[twin])
        if source.adapter is not None:
            path = source.find("adapter_model.safetensors", "adapter_model.bin")
            merge_adapter(
                self._tensors, _read(path or source.own_file("adapter_model.safetensors")), source, self._rename
            )
            log.info(f"{source}: its LoRA adapter is merged.")
        self._left = {name for name in self._tensors if not _BOOKKEEPING.fullmatch(name)}

    def _rename(self, name: str) -> str:
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        return name

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        """Returns a tensor in fp32, which now counts as used."""
        if name not in self._tensors:
            raise ModelError(f"{self.source} is not a supported kind of model for this part: it has no tensor {name}.")
        self._left.discard(name)
        tensor = self._tensors[name]()
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ModelError(f"{self.source} is quantized, which is not supported: {name} is {tensor.dtype}.")
        return tensor.float()

    def peek(self, name: str) -> Tensor:
        """Returns a tensor without counting it as used."""
        unused, tensor = name in self._left, self[name]
        self._left |= {name} if unused else set()
        return tensor

    def skip(self, pattern: str) -> None:
        """Passes over the tensors whose names start so, since they are not this part's."""
        self._left = {name for name in self._left if not re.match(pattern, name)}

    def count(self, pattern: str) -> int:
        """Returns how many numbered layers there are, given the pattern of their names with a group for the number."""
        return len({found[1] for name in self._tensors if (found := re.match(pattern, name))})

    def equal(self, name: str, twin: str) -> bool:
        return torch.equal(self[name], self[twin])

    @torch.no_grad()
    def copy_into(self, module: nn.Module, sources: Sources, fit: Fit = lambda name, x, shape: x) -> None:
        """Fills a module's tensors as `sources` maps them, and leaves its others. `fit` reshapes each to our size."""
        for name, target in module.state_dict().items():
            owner, _, kind = name.rpartition(".")
            parts = sources.get(name) or [f"{part}.{kind}" for part in sources.get(owner, [])]
            if parts and not _BOOKKEEPING.fullmatch(name):
                tensors = [self[part] for part in parts]
                self.put(
                    target, fit(name, torch.cat(tensors) if len(parts) > 1 else tensors[0], target.shape), parts[0]
                )

    @torch.no_grad()
    def put(self, target: Tensor, value: Tensor, name: str) -> None:
        """Copies in a value that was made from their tensor `name`."""
        if value.shape != target.shape:
            raise ModelError(
                f"{self.source} does not fit this model: its {name} gives {list(value.shape)}, "
                f"where {list(target.shape)} is needed."
            )
        target.copy_(value)

    def finish(self, unused: Mapping[str, str]) -> None:
        """Logs the parts that were not used, given each one's description and the pattern of its tensors' names.

        Any other tensor that is left over raises `ModelError`, since the model would compute something else without it.
        """
        for what, pattern in unused.items():
            if names := {name for name in self._left if re.match(pattern, name)}:
                self._left -= names
                log.info(f"{self.source}: not used: {what} ({listed(names)}).")
        if self._left:
            raise ModelError(
                f"{self.source} has a part that is not supported, so these are left over: {listed(self._left)}."
            )


def listed(names: Iterable[str]) -> str:
    """Returns the first few names, and how many more there are."""
    ordered = sorted(names)
    return ", ".join(ordered[:_NAMED]) + (f" and {len(ordered) - _NAMED} more" if len(ordered) > _NAMED else "")


def later(prefix: str, first: int) -> str:
    """Returns the pattern of the names of layers that follow `prefix` with a number from `first` up."""
    return rf"{prefix}\.(?!(?:{'|'.join(map(str, range(first)))})\.)\d+\."


def require_settings(source: Source, theirs: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    """Raises `ModelError` for a setting of theirs that differs from the only one supported. It may be absent."""
    for name, value in supported.items():
        if theirs.get(name, value) != value:
            raise ModelError(f"{source} has {name} = {theirs[name]}, which is not supported; only {value} is.")


def require_fields(source: Source, config: object, found: Mapping[str, Any], *names: str) -> None:
    """Raises `ModelError` where one of a part's named fields differs from what was `found` in its source."""
    for name in names:
        if name in found and getattr(config, name) != found[name]:
            raise ModelError(
                f"{source} has {name} = {found[name]}, but is loaded as {getattr(config, name)}; leave that field out."
            )


def _read(path: Path) -> dict[str, Lazy]:
    """Opens a safetensors file, or a PyTorch one that holds tensors alone: no code in it is run."""
    if path.suffix != ".safetensors" and not zipfile.is_zipfile(path):
        raise ModelError(
            f"{path} is damaged, or in the format of PyTorch before 1.6, which cannot be read without running its "
            "code; if you trust the file, load it and save its state_dict again."
        )
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        state = next((state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state)
        return {name: tensor.detach for name, tensor in state.items()}
    except Exception:  # the unpickler raises many kinds
        raise ModelError(f"{path} is damaged, or holds more than tensors; save the model's state_dict alone.") from None
