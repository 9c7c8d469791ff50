"""Where a model's name leads."""

from importlib.metadata import version
from pathlib import Path

from ..errors import ModelError
from ..files import cache_folder, sha256
from ..machine import fingerprint
from .manifest import MANIFEST

DEFAULT_MODEL = "lux-mini"
EXPORTED_MODELS = ("lux-base", "dual-base", "plaquecap-base")  # shipped as trained parts, and exported into the cache
REFERENCE_MODELS = (DEFAULT_MODEL, *EXPORTED_MODELS)
TRAINED_PARTS = Path(__file__).parents[2] / "models" / "weights"
_SHIPPED = Path(__file__).parents[1] / "bundles"


def _shipped(parent: Path, name: str) -> Path:
    """A vendor's wheel may leave out the reference weights, which are for research only."""
    if not any((parent / name).glob("*.safetensors")):
        raise ModelError(f"This build of lesioncap does not include {name}; name the folder of a bundle of your own.")
    return parent / name


def cached_bundle(name: str, precision: str) -> Path:
    """Keyed on the release and the trained parts, so that an upgrade never meets an old export."""
    key = fingerprint(version("lesioncap"), *(sha256(path) for path in sorted(_shipped(TRAINED_PARTS, name).iterdir())))
    return cache_folder() / "bundles" / f"{name}-{precision}-{key[:12]}"


def check_name(model: object) -> None:
    """Raises `ModelError` for a name that a user gave, if it is both a reference model's and a bundle's or a file's."""
    if model not in REFERENCE_MODELS:
        return
    if (path := Path(str(model))).is_file() or (path / MANIFEST).is_file():
        raise ModelError(
            f"{model} names both a reference model and your own ./{model}; "
            f"write ./{model} for yours, or rename yours for the reference model."
        )


def locate(model: str | Path, precision: str = "int8") -> Path:
    """The folder of a bundle, or of a reference model at that precision. `lux-mini` has one bundle for any float."""
    if model == DEFAULT_MODEL:
        return _shipped(_SHIPPED, f"{DEFAULT_MODEL}-int8" if precision == "int8" else DEFAULT_MODEL)
    if model in EXPORTED_MODELS:
        folder = cached_bundle(str(model), precision)
        if not folder.is_dir():
            command = f"lesioncap verify {model} --device {'cpu' if precision == 'int8' else 'cuda'}"
            raise ModelError(f"{model} is not in the cache yet; run `{command}` once to put it there.")
        return folder
    if Path(model).is_file():
        raise ModelError(f"{model} is a file, not a bundle; `lesioncap export` makes a bundle of a checkpoint.")
    if not Path(model).is_dir():
        raise ModelError(f"{model} is no bundle folder and no model ({', '.join(REFERENCE_MODELS)}).")
    return Path(model)
