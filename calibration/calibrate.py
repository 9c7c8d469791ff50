"""Fits a bundle's suitability check and its quantization config, and writes the calibrated bundle."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np
from tqdm import tqdm

from ..engine.bundle.manifest import CALIBRATION, SUITABILITY, WEIGHTS, Bundle, new_bundle, seal
from ..engine.errors import InputError, ModelError
from ..engine.families.colitis.pipeline import USABLE
from ..engine.frames import Frame, read_frame
from ..engine.runtime.pipeline import Pipeline
from .accuracy import fit_cpu_form, fit_symmetric_form
from .dataset import Sample
from .families.registry import CALIBRATION_FAMILIES
from .quantization.agreement import Reference
from .quantization.config import QuantizationConfig
from .quantization.quantize import check_modules, open_pipeline, record_golden, write_int8
from .quantization.ranges import measure_ranges
from .quantization.symmetric import has_backbone
from .suitability import fit_suitability

MIN_FRAMES = 20
_RANGE_FRAMES, _CHECK_FRAMES = 48, 150
_LARGE = 100e6  # bytes of float weights. A smaller model's step stays in the caches, and gains nothing from int4


def calibrate(
    source: Bundle,
    samples: Sequence[Sample],
    target: Path,
    *,
    vary: Callable[[np.ndarray], np.ndarray],
    synthetic: Sequence[np.ndarray],
    frames: int,
    gate_margin: float,
    keep_float: bool = False,
    int4: bool = True,
    overwrite: bool = False,
) -> QuantizationConfig:
    """Calibrates an fp32 bundle on up to `frames` of the samples, writes it to `target`, and returns its config.

    The new bundle is int8. With `keep_float` it stays fp32, and TensorRT's int8 form is put to the accuracy gate too.
    `vary`, `synthetic` and `gate_margin` are for `fit_suitability`; the synthetic frames make the demo pass it.
    `int4` permits 4-bit weights in the decode step.
    """
    if source.manifest.precision != "fp32":
        raise ModelError(f"{source.folder} is {source.manifest.precision}; calibrate the model's fp32 bundle.")
    if not 1 <= gate_margin <= 10:
        raise InputError(f"The gate's margin must be from 1 to 10, not {gate_margin}.")
    if not keep_float and target.resolve() == source.folder.resolve():
        raise InputError("An int8 bundle cannot become float again, so it may not replace its source; change --out.")
    check_modules(source)
    with new_bundle(target, overwrite) as folder:
        pipeline = open_pipeline(source)
        usable = _usable(pipeline, samples, frames)
        files = tqdm([sample.file for sample in usable], "suitability", disable=None, leave=False)
        suitability = fit_suitability(pipeline, files, synthetic, vary, gate_margin)
        # The frames that set the ranges are not those that judge them.
        split = min(_RANGE_FRAMES, len(usable) // 3)
        inputs = [pipeline.prepare(sample.frame(pipeline.options)) for sample in usable[: split + _CHECK_FRAMES]]
        config = measure_ranges(source, [model_input.tensors() for model_input in inputs[:split]])
        reference = Reference.record(pipeline, inputs[split:])
        del pipeline  # frees the fp32 sessions' memory for the trials
        config = fit_cpu_form(source, config, reference, int4 and source.path(WEIGHTS).stat().st_size > _LARGE)

        if keep_float:
            if has_backbone(source):
                config = msgspec.structs.replace(config, symmetric=fit_symmetric_form(source, config, reference))
            source.copy_files(folder)
            config.write(folder / CALIBRATION)
            manifest = source.manifest
        else:
            manifest = record_golden(write_int8(source, config, folder)).manifest
        suitability.write(folder / SUITABILITY)
        seal(folder, manifest)
    return config


def quantize_as_calibrated(source: Bundle, target: Path, overwrite: bool = False) -> None:
    """Writes to `target` the int8 form of a float bundle that already carries a quantization config."""
    check_modules(source)
    with new_bundle(target, overwrite) as folder:
        record_golden(write_int8(source, QuantizationConfig.read(source.path(CALIBRATION)), folder))


def _usable(pipeline: Pipeline, samples: Sequence[Sample], limit: int) -> list[Sample]:
    """Returns a seeded draw of up to `limit` samples, less blanks and unusable views, which the fit would then pass."""
    samples = [sample for sample in samples if sample.view in (None, USABLE)]
    usable: list[Sample] = []
    for index in np.random.default_rng(0).permutation(len(samples)):
        if len(usable) < limit and not pipeline.refuse(pipeline.prepare(Frame(read_frame(samples[index].file)))):
            usable.append(samples[index])
    if len(usable) < MIN_FRAMES:
        subject = CALIBRATION_FAMILIES[pipeline.manifest.family].subject
        raise InputError(f"Calibration needs {MIN_FRAMES} or more frames that show {subject}, and has {len(usable)}.")
    return usable
