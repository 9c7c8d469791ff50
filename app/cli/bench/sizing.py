"""`bench`, for sizing a deployment. It needs no PyTorch."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ....benchmarks.latency import machine
from ....benchmarks.sizing.arrivals import time_arrivals
from ....benchmarks.sizing.batches import time_batches
from ....benchmarks.sizing.rows import Row, Setup
from ....calibration.dataset import Sample, read_samples, select
from ....engine import Captioner, InputError
from ....engine.backends.onnxruntime import default_threads
from ....engine.backends.selection import precision_for
from ....engine.bundle.manifest import Bundle
from ....engine.frames import open_frames
from ....engine.sampling import Every
from ....training.synthetic import synthetic_frame
from ...batch.inputs import Input, find_inputs
from ...reporting.csv import write_rows
from .. import models

MAX_FRAMES = 48  # that are timed, spread over the inputs
_SYNTHETIC_FRAMES = 12
_SHOWN_METRICS = ("quadratic_kappa", "mean_finding_kappa", "dice", "burden_error")
_HEADINGS = {
    "model": "model",
    "precision": "precision",
    "threads": "threads",
    "batch": "batch",
    "rate": "requests/s",
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "frames_per_s": "frames/s",
    "captioned": "captioned",
    "rejected": "rejected",
    "peak_memory_mb": "peak MB",
}


def size_deployment(args: Namespace) -> None:
    """Times every model on every thread count, and prints and writes the rows."""
    samples = select(read_samples(args.data), "test") if args.data else []
    paths = [*args.frames, *filter(None, [args.image])] or [sample.file for sample in samples]
    own_files = _files(paths) if paths else None
    bundles = {name: _bundle(name, args) for name in args.models}  # a wrong name is reported before the slow part
    rows: list[Row] = []
    accuracy: dict[str, dict[str, float | None]] = {}
    for name, bundle in bundles.items():
        accuracy[name] = _accuracy(bundle, samples, args) if samples else {}
        files = own_files or _synthetic_files(bundle.manifest.family)
        for threads in args.threads or [default_threads()]:
            print(f"Timing {name} with --threads {threads}.", file=sys.stderr)
            setup = Setup(name, bundle.folder, args.device, args.backend, threads, args.tokens, files)
            rows += time_batches(setup, args.batch or [1], args.runs)
            if args.rate:
                rows += time_arrivals(setup, rows[-1], args.rate, args.seconds)

    table = [asdict(row) | accuracy[row.model] for row in rows]
    frames = f"{len(own_files)} of your frames" if own_files else "synthetic frames"
    captions = f"{args.tokens} tokens forced" if args.tokens else "own captions"
    title = f"File to caption: {frames}, {captions}, {machine()['cpu']}"
    if args.json:
        print(json.dumps({"rows": table, "tokens": args.tokens, "own_frames": bool(own_files), "machine": machine()}))
    else:
        _print(title, table)
    if args.csv:
        write_rows(args.csv, table)
    if args.plot:
        from ....benchmarks.sizing.plot import draw

        draw(rows, title, args.plot)


def _bundle(name: str, args: Namespace) -> Bundle:
    return Bundle.open(models.resolve(name, precision_for(name, args.device, args.backend)))


def _accuracy(bundle: Bundle, samples: Sequence[Sample], args: Namespace) -> dict[str, float | None]:
    from ....calibration.evaluation.evaluate import evaluate

    with Captioner.load(bundle.folder, args.device, backend=args.backend) as captioner:
        return {name: estimate.value for name, estimate in evaluate(captioner, samples).metrics.items()}


def _files(paths: list[Path]) -> list[bytes]:
    """Returns up to `MAX_FRAMES` files of one frame each. They stay in memory."""
    inputs = find_inputs(paths).files
    if not inputs:
        raise InputError(f"{paths[0]} holds no image, DICOM file or video.")
    chosen = inputs[:: -(-len(inputs) // MAX_FRAMES)]
    return [file for one in chosen for file in _single_frames(one, MAX_FRAMES // len(chosen))]


def _single_frames(one: Input, count: int) -> Iterator[bytes]:
    """Yields a still as it is, and up to `count` frames from along a recording as JPEG."""
    if one.problem:
        raise InputError(one.problem)
    if one.is_recording or one.contents.frames > 1:
        every = Every(max(one.contents.frames // count, 1))
        yield from (_jpeg(frame.pixels) for frame in islice(open_frames(one.path, every=every), count))
    else:
        next(open_frames(one.path))  # a damaged file is named now, and not timed
        yield one.path.read_bytes()


def _synthetic_files(family: str) -> list[bytes]:
    return [_jpeg(synthetic_frame(family, index).pixels) for index in range(_SYNTHETIC_FRAMES)]


def _jpeg(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()


def _print(title: str, table: list[dict[str, Any]]) -> None:
    headings = _HEADINGS | {name: name for name in _SHOWN_METRICS}
    columns = [
        [heading, *(_cell(row.get(name)) for row in table)]
        for name, heading in headings.items()
        if any(row.get(name) is not None for row in table)
    ]
    print(title)
    for line in zip(*([cell.rjust(max(map(len, column))) for cell in column] for column in columns), strict=True):
        print("  ".join(line))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{round(value, 3):g}"
    return "" if value is None else str(value)
