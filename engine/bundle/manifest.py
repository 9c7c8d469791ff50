"""A bundle: a folder of ONNX stages, weights, a tokenizer and golden cases, described by its manifest."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from tokenizers import Tokenizer

from ..errors import InputError, ModelError
from ..files import atomic, sha256
from ..settings import Settings
from .preprocessing import Preprocessing

FORMAT = 3
MANIFEST, TOKENIZER, WEIGHTS = "manifest.json", "tokenizer.json", "weights.safetensors"
SUITABILITY, CALIBRATION, PHRASES = "gate.safetensors", "calibration.json", "phrases.json"
FP16_RESIDUAL_SCALE = 2.0**-3  # in an fp16 bundle, all that writes to a residual stream is scaled by this

FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")]  # so that no entry leads out of the folder
Precision = Literal["fp32", "fp16", "int8"]
RegionKind = Annotated[str, msgspec.Meta(pattern=r"^[a-z]+$")]


class TensorSpec(Settings, frozen=True):
    dtype: Literal["uint8", "int32", "float16", "float32"]
    shape: tuple[int | Literal["batch", "beams", "slots"], ...]


class StageSpec(Settings, frozen=True):
    """Stages share tensors by name. An output `next_x` becomes the input `x` of the next run."""

    file: FileName
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    in_place: tuple[str, ...] = ()  # the inputs whose `next_` output must be bound to the same memory


class Decoding(Settings, frozen=True):
    max_tokens: int
    beams: int = 1
    length_penalty: float = 1.0
    start: int = 0  # T5's padding and end tokens
    end: int = 1
    soft_tokens: int = 0  # the length of a soft prefix, which fills the cache's first slots

    def slots(self, beams: int) -> int:
        return self.soft_tokens + beams * self.max_tokens


class Manifest(Settings, frozen=True):
    format: int
    name: str
    family: str
    precision: Precision
    labels: tuple[str, ...]
    region_kind: RegionKind  # for a diseased grade
    preprocessing: Preprocessing
    decoding: Decoding
    stages: dict[FileName, StageSpec]
    model: dict[str, Any]  # the network's configuration
    provenance: dict[str, Any]  # for people to read
    files: dict[FileName, str] = msgspec.field(default_factory=dict)  # SHA-256
    template_captions: bool = False  # it was trained on captions that were written by rule
    caveat: str = ""  # what a reader of its results must know of its labels
    int8_may_saturate: bool = True  # false once its weights are scaled so that x86 without VNNI multiplies them exactly

    @property
    def decoders(self) -> list[str]:
        """What each decoder's stage names start with. The first decoder's start with nothing."""
        return [name.removesuffix("step") for name in self.stages if name.endswith("step")]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """Reads the manifest and checks every file against it."""
        if not (folder / MANIFEST).is_file():
            raise ModelError(f"{folder} is not a bundle: it has no {MANIFEST}.")
        try:
            fields = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
            check_format(fields.get("format"), FORMAT, f"The bundle {folder}")
            bundle = cls(folder, msgspec.convert(migrate_header(fields), Manifest))
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise _damaged(folder, f"{MANIFEST} is invalid: {error}") from None
        for name, digest in bundle.manifest.files.items():
            if not (folder / name).is_file():
                raise _damaged(folder, f"{name} is missing")
            if sha256(folder / name) != digest:
                raise _damaged(folder, f"{name} does not match its checksum")
        return bundle

    @property
    def digest(self) -> str:
        """Changes with any weight, shape or setting."""
        return hashlib.sha256(msgspec.json.encode(self.manifest)).hexdigest()

    def path(self, name: str) -> Path:
        if name not in self.manifest.files:
            raise _damaged(self.folder, f"its manifest does not list {name}")
        return self.folder / name

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_buffer(self.path(TOKENIZER).read_bytes())

    def phrases(self) -> list[list[int]] | None:
        listed = PHRASES in self.manifest.files
        return msgspec.json.decode(self.path(PHRASES).read_bytes(), type=list[list[int]]) if listed else None

    def calibration_files(self) -> list[Path]:
        return [self.folder / name for name in (SUITABILITY, CALIBRATION) if name in self.manifest.files]

    def require_float(self) -> None:
        if self.manifest.precision == "int8":
            raise ModelError(
                f"{self.folder} is a CPU-only int8 bundle; use the float bundle that it was calibrated from, "
                "which `calibrate --keep-float` gives the same suitability check and ranges."
            )

    def copy_files(self, folder: Path, without: tuple[str, ...] = ()) -> None:
        for name in self.manifest.files.keys() - set(without):
            shutil.copyfile(self.folder / name, folder / name)


def check_format(found: object, known: int, what: str) -> None:
    if isinstance(found, int) and found > known:
        raise ModelError(f"{what} has format {found} and this lesioncap reads up to {known}; upgrade lesioncap.")


def migrate_header(fields: dict[str, Any]) -> dict[str, Any]:
    """A manifest or a checkpoint's header, with the fields that its format did not have."""
    provenance = fields.get("provenance")  # up to format 2, only these words told of template captions
    templates = isinstance(provenance, dict) and provenance.get("captions") == "template-written"
    return {"template_captions": templates} | fields


def seal(folder: Path, manifest: Manifest) -> Bundle:
    """Writes the manifest of the files that are in the folder now."""
    files = {path.name: sha256(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST}
    manifest = msgspec.structs.replace(manifest, format=FORMAT, files=files)
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    return Bundle(folder, manifest)


@contextmanager
def new_bundle(target: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that becomes `target` when the block ends well. Only a bundle is ever replaced."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        if not _only_a_bundle(target):
            raise InputError(f"{target} exists and holds more than a bundle; choose another --out.")
        if not overwrite:
            raise InputError(f"{target} already holds a bundle; add --overwrite to replace it.")
    with atomic(target.resolve()) as folder:
        folder.mkdir()
        yield folder


def _only_a_bundle(folder: Path) -> bool:
    try:
        listed = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest).files
    except (OSError, msgspec.MsgspecError):
        return False
    return {path.name for path in folder.iterdir()} <= {MANIFEST, *listed}


def _damaged(folder: Path, cause: str) -> ModelError:
    return ModelError(f"The bundle {folder} is damaged ({cause}); copy or export it again.")
