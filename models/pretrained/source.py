"""Where a pretrained model's files come from. Nothing else in the project reaches the network."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

from ...engine.errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


class Part(Protocol):
    """The configuration of a part that may be pretrained."""

    @property
    def pretrained(self) -> str | None: ...
    @property
    def revision(self) -> str | None: ...
    @property
    def adapter(self) -> bool: ...


@dataclass(frozen=True)
class Source:
    """A name on the Hugging Face hub, a folder, or one file of weights. An adapter's leads to its base's too."""

    name: str
    revision: str | None = None
    with_adapter: bool = True

    @classmethod
    def of(cls, part: Part) -> Self:
        return cls(part.pretrained or "", part.revision, part.adapter)

    def __str__(self) -> str:
        return self.name

    def own_file(self, file: str) -> Path:
        """Returns the path of one of its files, from its folder, the hub's cache or the hub."""
        path = Path(self.name)
        if path.exists():
            if not (found := (path if path.is_dir() else path.parent) / file).is_file():
                raise ModelError(f"{self} has no {file}.")
            return found
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache

        try:
            # Offline, asking again for a file that a pinned revision is known to lack would wait through the retries.
            if self.revision and try_to_load_from_cache(self.name, file, revision=self.revision) is _CACHED_NO_EXIST:
                raise FileNotFoundError("it has no such file")
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot get {file} of {self} from a folder or the Hugging Face hub: {error}") from None

    def find(self, *files: str) -> Path | None:
        """Returns the first of these files that it has, or else that its base has."""
        return self._find_own(*files) or (self.base.find(*files) if self.base else None)

    def _find_own(self, *files: str) -> Path | None:
        for file in files:
            with suppress(ModelError):
                return self.own_file(file)
        return None

    def settings(self, file: str = "config.json") -> dict[str, Any]:
        """Returns a JSON file's fields, or none where there is no such file."""
        return _read_json(path) if (path := self.find(file)) else {}

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The configuration of a PEFT adapter that lies here."""
        return _read_json(path) if self.with_adapter and (path := self._find_own(ADAPTER_CONFIG)) else None

    @cached_property
    def base(self) -> "Source | None":
        """The model that an adapter was trained on, where that does not lie beside it."""
        if self.adapter is None or self._own_weights:
            return None
        name = self.adapter.get("base_model_name_or_path")
        if not name or Path(name).resolve() == Path(self.name).resolve():
            raise ModelError(f"{self} holds an adapter that names no base model; put the base's files beside it.")
        return Source(name, self.adapter.get("revision"))

    @cached_property
    def _own_weights(self) -> list[Path]:
        path = Path(self.name)
        if path.is_file() and not path.name.startswith("adapter_"):
            return [path]
        found = self._find_own(*_WEIGHTS)
        if found and found.suffix == ".json":
            return [self.own_file(shard) for shard in sorted(set(_read_json(found)["weight_map"].values()))]
        if found or not path.is_dir():
            return [found] if found else []
        others = [
            x for x in path.iterdir() if x.suffix in _SUFFIXES and not x.name.startswith(("adapter_", "training_"))
        ]
        return others if len(others) == 1 else []

    def weight_files(self) -> list[Path]:
        """Returns the files of its weights, without any adapter's."""
        if self.base:
            return self.base.weight_files()
        if not self._own_weights:
            self.own_file(_WEIGHTS[0])  # raises, with the cause
        return self._own_weights


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(fields := json.loads(path.read_bytes()), dict):
            return fields
    raise ModelError(f"{path} is damaged: it holds no JSON object.")


def fetch(part: Part, file: str) -> Path:
    """Returns the path of a pretrained part's file, or raises `ModelError` with the cause."""
    source = Source.of(part)
    return source.find(file) or source.own_file(file)
