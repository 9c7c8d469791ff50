"""Models by name, as the command line takes them. A `-base` model is exported into the cache on first use."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ...engine import Captioner
from ...engine.backends.onnxruntime import default_threads
from ...engine.backends.selection import precision_for
from ...engine.bundle.manifest import CALIBRATION, SUITABILITY, Bundle
from ...engine.bundle.store import DEFAULT_MODEL, EXPORTED_MODELS, TRAINED_PARTS, cached_bundle, locate
from ...training.synthetic import synthetic_frame
from .extras import require

if TYPE_CHECKING:
    from ...models.checkpoint import Header
    from ...models.network import Network


def resolve(model: str, precision: str = "int8") -> Path:
    """Returns the bundle's folder for a name or a path. `precision` chooses among a reference model's."""
    if model in EXPORTED_MODELS and not cached_bundle(model, precision).is_dir():
        target = cached_bundle(model, precision)
        require("export", f"The first use of {model}")
        print(f"Exporting {model} to {target}. This is done once, and takes a minute or two.", file=sys.stderr)
        if precision == "int8":
            from ...calibration.calibrate import quantize_as_calibrated

            with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
                source = cached_bundle(model, "fp32")
                quantize_as_calibrated(Bundle.open(source) if source.is_dir() else export(model, Path(scratch)), target)
        else:
            export(model, target, fp16=precision == "fp16")
    return locate(model, precision)


def load(args: Namespace) -> Captioner:
    """Returns a captioner for the command's `--model`, `--device`, `--backend` and `--threads`."""
    if args.backend == "pytorch":
        require("export", "The PyTorch back end")
        import torch

        from ...models.backend import torch_captioner, torch_device

        torch.set_num_threads(args.threads or default_threads())
        on_gpu = torch_device(args.device).type == "cuda"
        return torch_captioner(resolve(args.model, "fp16" if on_gpu else "fp32"), args.device)
    folder = resolve(args.model, precision_for(args.model, args.device, args.backend))
    return Captioner.load(folder, args.device, args.threads, args.backend)


def load_torch(model: str) -> tuple["Network", "Header", list[Path]]:
    """Takes a name, a checkpoint or a float bundle. Returns its network, its header and any calibration files."""
    from ...models.checkpoint import load_bundle, load_checkpoint

    if model in EXPORTED_MODELS:
        folder = TRAINED_PARTS / model
        return *load_checkpoint(folder / "checkpoint.safetensors"), [folder / SUITABILITY, folder / CALIBRATION]
    if model == DEFAULT_MODEL or Path(model).is_dir():
        bundle = Bundle.open(locate(model, "fp32"))
        return *load_bundle(bundle), bundle.calibration_files()
    return *load_checkpoint(Path(model)), []


def export(model: str, target: Path, fp16: bool = False, compact: bool = False, overwrite: bool = False) -> Bundle:
    """Exports a name, a checkpoint or a float bundle to `target`, and returns the new bundle."""
    from ...export.bundle import export_bundle
    from ...training.text.phrases import template_phrases

    network, header, carried = load_torch(model)
    if header.phrases is None and header.template_captions:
        header = msgspec.structs.replace(header, phrases=template_phrases(network))
    frames = [synthetic_frame(header.model.family, index, severity).pixels for index, severity in enumerate((0, 3))]
    return export_bundle(
        network, header, target, frames, fp16=fp16, compact=compact, carried=carried, overwrite=overwrite
    )
