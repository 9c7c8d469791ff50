"""The commands that make and check models.

Each takes the parsed arguments and returns an exit code, and imports its heavy libraries only when it runs.
"""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from ...calibration.dataset import read_samples, select
from ...calibration.quantization.config import QuantizationConfig
from ...engine.backends.cuda.engines import ENGINES, Engines
from ...engine.bundle.manifest import CALIBRATION, SUITABILITY, Bundle
from ...engine.errors import ModelError
from ...engine.result import NOTICE
from ...training.families import TRAINING_FAMILIES
from ...training.synthetic import synthetic_frame, write_simulated
from . import models
from .extras import require
from .threads import using_threads

_SUITABILITY_PHANTOMS = 24
_LONG_FIELD = 150  # characters


def train(args: Namespace) -> int:
    require("train", "train")
    from ...training.recipes.reader import read_recipe
    from ...training.trainer import train

    with _telling_of_weights(), using_threads(args.threads):
        try:
            recipe = read_recipe(args.recipe, inspect=True)
        except ModelError:
            if not args.start:
                raise
            recipe = read_recipe(args.recipe)  # the checkpoint may hold all that is needed
        recipe = msgspec.structs.replace(recipe, caveat=args.caveat or recipe.caveat)
        train(recipe, args.data, args.out, args.device, args.overwrite, args.start)
    print(f"Wrote {args.out}. Next: lesioncap export {args.out} --out BUNDLE")
    return 0


def import_(args: Namespace) -> int:
    require("train", "import")
    from ...training.importing import import_parts

    with _telling_of_weights():
        header, recipe = import_parts(args.parts, args.family, args.out, args.size, args.overwrite)
    print(f"Wrote {args.out} ({header.model.family}) and {recipe}. {header.caveat}")
    print(f"Next: lesioncap train {recipe} --data DIR --out CHECKPOINT, or lesioncap export {args.out} --out BUNDLE")
    return 0


@contextmanager
def _telling_of_weights() -> Iterator[None]:
    """Prints what the loaders of pretrained weights merge and leave out, each sentence once."""
    logger, handler, told = logging.getLogger("lesioncap.pretrained"), logging.StreamHandler(), set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.msg not in told
        told.add(record.msg)
        return new

    handler.addFilter(is_new)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def simulate(args: Namespace) -> int:
    write_simulated(args.out, args.frames, args.plaques, args.seed)
    print(f"Wrote {args.frames} simulated IVUS frames, with masks and captions, to {args.out}.")
    return 0


def export(args: Namespace) -> int:
    require("export", "export")
    with using_threads(args.threads):
        bundle = models.export(args.model, args.out, args.precision == "fp16", args.compact, args.overwrite)
    print(f"Wrote {args.out} ({bundle.manifest.precision}); every stage agrees with PyTorch.")
    if SUITABILITY not in bundle.manifest.files:
        print(f"It has no fitted suitability check yet. Next: lesioncap calibrate {args.out} --data DIR --out BUNDLE")
    return 0


def calibrate(args: Namespace) -> int:
    require("calibrate", "calibrate")
    from ...calibration.calibrate import calibrate

    samples, rng = select(read_samples(args.data), args.split or "train"), np.random.default_rng(0)
    with using_threads(args.threads):
        source = Bundle.open(models.resolve(args.model, "fp32"))
        family = source.manifest.family
        config = calibrate(
            source,
            samples,
            args.out,
            vary=lambda frame: TRAINING_FAMILIES[family].other_site(frame, rng),
            synthetic=[synthetic_frame(family, index, index % 4).pixels for index in range(_SUITABILITY_PHANTOMS)],
            frames=args.frames,
            gate_margin=args.gate_margin,
            keep_float=args.keep_float,
            int4=args.int4,
            overwrite=args.overwrite,
        )
    print(f"Wrote {args.out} ({'fp32' if args.keep_float else 'int8'}).")
    show(_quantization_summary(config))
    if config.symmetric and not config.symmetric.passed:
        print("TensorRT's int8 form fails the accuracy gate, so build this bundle in fp16.")
    return 0


def build(args: Namespace) -> int:
    require("export", "build")
    from ...calibration.quantization.symmetric import require_symmetric, write_symmetric_encoder
    from ...export.engines import build_engines
    from ...export.targets import choose_target

    choose_target(args.gpu)  # a missing GPU or runtime is reported before the slow export
    source = Bundle.open(models.resolve(args.model, "fp16"))
    quantize = None
    if args.precision == "int8":
        require_symmetric(source)  # also before the conversion to fp16
        quantize = write_symmetric_encoder
    built = build_engines(source, args.gpu, args.out, quantize=quantize, beams=args.beams, overwrite=args.overwrite)
    engines, folder = built.engines, built.bundle.folder
    print(
        f"{'Already built' if built.cached else 'Built'}: {engines.precision} engines for {engines.target}, in {folder}"
    )
    show({"precision read back": {stage: found for stage, found in engines.stages.items() if found != "none"}})
    if built.verified:
        print(f"They pass the golden cases on this GPU. Run them with --model {folder}")
    else:
        print(
            "Built without that GPU, so they have not been run; the golden cases run when they are first loaded.\n"
            "They are tensorrt-rtx engines, which tensorrt cannot load. On a data-centre GPU, such as a T4 or an A100, "
            "tensorrt is the runtime to use: install it there and run `lesioncap build` again."
        )
    return 0


def verify(args: Namespace) -> int:
    captioner = models.load(args)
    cases, backend = captioner.verify(), captioner.backend
    print(f"{args.model} is whole, and passes its {cases} golden cases with {backend.name} on {backend.device}.")
    return 0


def info(args: Namespace) -> int:
    bundle = Bundle.open(models.resolve(args.model))
    manifest = bundle.manifest
    preprocessing = msgspec.to_builtins(manifest.preprocessing) | {"histogram": bool(manifest.preprocessing.histogram)}
    summary = {
        **{
            name: getattr(manifest, name) for name in ("name", "family", "format", "precision", "labels", "region_kind")
        },
        **{name: manifest.model[name] for name in ("findings", "lesions", "views") if manifest.model.get(name)},
        "folder": str(bundle.folder),
        "megabytes": round(sum(bundle.path(name).stat().st_size for name in manifest.files) / 1e6, 1),
        "stages": list(manifest.stages),
        "gate": "fitted" if SUITABILITY in manifest.files else "colour and size only; `calibrate` fits one",
    }
    if CALIBRATION in manifest.files:
        summary |= _quantization_summary(QuantizationConfig.read(bundle.path(CALIBRATION)))
    if ENGINES in manifest.files:
        summary["engines"] = msgspec.to_builtins(Engines.read(bundle))
    summary |= {
        "preprocessing": preprocessing,
        "decoding": msgspec.to_builtins(manifest.decoding),
        "provenance": manifest.provenance,
        **({"caveat": manifest.caveat} if manifest.caveat else {}),
        "notice": NOTICE,
    }
    if args.json:
        print(json.dumps(summary))
    else:
        show(summary)
    return 0


def _quantization_summary(config: QuantizationConfig) -> dict[str, Any]:
    """Returns what the accuracy gate found, as fields for `show` or JSON."""
    shares = {name: x for name, x in msgspec.to_builtins(config.agreement or {}).items() if x is not None}
    summary = {
        "int8_agreement": shares,
        "int8_parts_in_float": config.float_parts,
        "int8_step_weight_bits": 4 if config.int4_step else 8,
    }
    if config.symmetric:
        outcome = msgspec.to_builtins(config.symmetric)
        summary["tensorrt_int8"] = {name: value for name, value in outcome.items() if name != "logit_offsets"}
    return summary


def show(fields: dict[str, Any], indent: str = "") -> None:
    """Prints each field on a line. A long dictionary gets an indented line for each of its own fields."""
    for name, value in fields.items():
        if isinstance(value, dict) and len(str(value)) > _LONG_FIELD:
            print(f"{indent}{name}:")
            show(value, f"{indent}  ")
        else:
            print(f"{indent}{name}: {_one_line(value)}")


def _one_line(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return ", ".join(str(item) for item in value) or "none"
    return str(value)
