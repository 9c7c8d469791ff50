"""The `evaluate` command."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from ...calibration.dataset import Sample, matching, read_samples, select
from ...calibration.evaluation.evaluate import evaluate as evaluate_model
from ...calibration.evaluation.metrics import Estimate
from ...calibration.evaluation.results import Evaluation
from ...engine import InputError, Result
from ...engine.bundle.manifest import Bundle
from ...engine.families.colitis.text.observed import LEVELS
from ...engine.files import atomic
from ...engine.result import NOTICE
from ...training.colitis.text.grammar_errors import inject_grammar_errors
from . import models
from .commands import show
from .extras import require


def evaluate(args: Namespace) -> int:
    require("evaluate", "evaluate")
    if args.out and (args.out.is_dir() or (args.out.exists() and not args.overwrite)):
        raise InputError(f"{args.out} exists; choose another --out, or add --overwrite to replace a file.")
    samples = select(read_samples(args.data), args.split or "test")
    for condition in args.where:
        samples = matching(samples, condition)
    if args.against:
        Bundle.open(models.resolve(args.against))  # a wrong name is reported before the slow part
    evaluation = _evaluate(args, args.model, samples)
    if args.out:
        _write_frames(args.out, samples, evaluation.results)
    differences = evaluation.minus(_evaluate(args, args.against, samples)) if args.against else None

    split = "/".join(sorted({sample.split or "all" for sample in samples}))
    if args.json:
        fields = {name: getattr(evaluation, name) for name in ("frames", "metrics", "confusion")}
        fields |= {"against": args.against, "differences": differences} if args.against else {}
        print(json.dumps({"model": args.model, "split": split, **msgspec.to_builtins(fields), "notice": NOTICE}))
        return 0
    _print_table(f"{args.model} on {evaluation.frames} frames ({split})", evaluation.metrics)
    show({f"labelled {label}, predicted": row for label, row in evaluation.confusion.items()})
    if differences is not None:
        _print_table(f"\n{args.model} less {args.against}, on the frames that both were scored on", differences)
    print(NOTICE)
    return 0


def _evaluate(args: Namespace, model: str, samples: Sequence[Sample]) -> Evaluation:
    rng = np.random.default_rng(0)

    def corrupt(caption: str) -> str:
        return inject_grammar_errors(caption, int(rng.integers(1, 4)), rng)

    with models.load(Namespace(**vars(args) | {"model": model})) as captioner:
        return evaluate_model(captioner, samples, args.beams, corrupt, args.robustness)


def _print_table(title: str, estimates: Mapping[str, Estimate]) -> None:
    print(f"{title}\n{'metric':30}value   95% interval      frames")
    for name, estimate in estimates.items():
        value, low, high = ("n/a" if x is None else f"{x:.3f}" for x in (estimate.value, estimate.low, estimate.high))
        print(f"{name:29}{value:>6}  {low:>6} to {high:>6}  {estimate.frames:6}")


def _write_frames(path: Path, samples: Sequence[Sample], results: Sequence[Result]) -> None:
    """Writes each frame's record, with its labels under `labelled`."""
    with atomic(path) as partial, partial.open("wb") as file:
        for sample, result in zip(samples, results, strict=True):
            labelled = {name: getattr(sample, name) for name in ("mes", "by_expert", "view", "group", "caption")}
            labelled["readings"] = {
                reading.reader: {name: LEVELS[name][level] for name, level in reading.levels}
                for reading in sample.readings
            }
            file.write(msgspec.json.encode(result.to_dict() | {"labelled": labelled}) + b"\n")
