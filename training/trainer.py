"""Training any family from a recipe: its phases in turn, resumable after every epoch."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from tqdm import tqdm

from ..calibration.dataset import Sample, read_samples
from ..engine.errors import InputError
from ..engine.files import sha256
from ..engine.machine import fingerprint
from ..models.backend import torch_device
from ..models.checkpoint import Header, average_checkpoints, full_header, read_tensors, save_checkpoint, write_tensors
from .families import TRAINING_FAMILIES
from .phase import PhaseRun
from .recipes.fields import Phase, Recipe
from .split import training_split
from .text.phrases import recurring_phrases


class Progress(msgspec.Struct):
    """How far a run has come, stored with its tensors after every epoch."""

    run: str  # a digest of the recipe and the data
    epochs: dict[str, int] = msgspec.field(default_factory=dict)
    pseudo_captions: dict[int, str] | None = None
    ciders: dict[str, list[float]] = msgspec.field(default_factory=dict)  # of each epoch, in phases that may stop early
    stopped: list[str] = msgspec.field(default_factory=list)  # the phases that did


def train(
    recipe: Recipe,
    data: Path | None,
    out: Path,
    device: str = "auto",
    overwrite: bool = False,
    start: Path | Sequence[Path] | None = None,
) -> dict[str, Any]:
    """Writes the checkpoint and returns its provenance. An interrupted run goes on from its last whole epoch.

    `start` is a checkpoint to train further, or several whose weights are averaged.
    Each epoch's loss, scores and sample captions go to `<out>.log.jsonl`.
    """
    if out.is_dir() or (out.exists() and not overwrite):
        raise InputError(f"{out} exists; choose another --out, or add --overwrite to replace a checkpoint.")
    if data is None and (needed := TRAINING_FAMILIES[recipe.model.family].task().needs_data):
        raise InputError(f"This recipe needs {needed}; name their folder with --data.")
    samples = read_samples(data) if data else []
    trainer = Trainer(recipe, samples, out, torch_device(device), [start] if isinstance(start, Path) else start or ())
    for name in trainer.task.phases:
        trainer.run_phase(name)
    trainer.task.finish()
    header = trainer.header(trainer.task.validate())
    save_checkpoint(out, trainer.task.model, trainer.task.frozen, header)
    trainer.state_file.unlink(missing_ok=True)
    return header.provenance


class Trainer:
    def __init__(
        self, recipe: Recipe, samples: list[Sample], out: Path, device: torch.device, start: Sequence[Path] = ()
    ) -> None:
        """Its state and its log lie beside `out`."""
        self.recipe = recipe
        self.state_file, self.log_file = (out.with_name(f"{out.name}.{suffix}") for suffix in ("resume", "log.jsonl"))
        training, validation = training_split(samples, recipe.validation, recipe.seed) if samples else ([], [])
        rows = [_labels(sample) for sample in training]
        self.progress = Progress(fingerprint(repr(recipe), repr(rows), *map(sha256, start)))
        self.optimizer_state: dict[str, torch.Tensor] = {}
        self.best: dict[str, torch.Tensor] = {}  # the weights of the phase's epoch with the highest CIDEr

        torch.manual_seed(recipe.seed)
        task_type = TRAINING_FAMILIES[recipe.model.family].task()
        self.task = task_type(recipe, training, validation, device)
        earlier = average_checkpoints(start) if start else None
        self.earlier = earlier[2] if earlier else None
        self.task.build(earlier)
        self.task.model.to(device).to(memory_format=torch.channels_last)
        if self.state_file.exists():
            self._resume()
        else:
            self.log_file.parent.mkdir(parents=True, exist_ok=True)
            self.log_file.write_bytes(b"")

    def run_phase(self, name: str) -> None:
        """Trains the named phase's remaining epochs."""
        task, phase, done = self.task, getattr(self.recipe, name), self.progress.epochs.get(name, 0)
        if done >= phase.epochs or name in self.progress.stopped:
            return
        if not done:
            task.begin(name, fresh=not self.earlier)
        run = PhaseRun(task, phase)
        if done:
            run.restore(self.optimizer_state)
        for index in range(done, phase.epochs):
            if name not in self.progress.stopped:
                self._epoch(run, name, phase, index)
        self.best = {}

    def _epoch(self, run: PhaseRun, name: str, phase: Phase, index: int) -> None:
        task, started = self.task, time.perf_counter()
        seed, title = (self.recipe.seed, task.phases.index(name), index), f"{name} {index + 1}/{phase.epochs}"
        steps, batches = task.epoch(name, phase, seed)
        torch.manual_seed(int(np.random.default_rng(seed).integers(2**31)))
        bar = tqdm(batches, title, steps, unit="batch", disable=None, leave=False)
        loss = run.epoch(index, steps, bar, task.loss(name, phase))
        task.sample_captions = []
        scores = {what: score for what, score in task.validate(name).items() if score is not None}
        summary = "".join(f", validation {what.replace('_', ' ')} {score:.3f}" for what, score in scores.items())
        tqdm.write(f"{title}: loss {loss:.4f}{summary}")
        if phase.patience and "cider" in scores:
            self._stop_if_stale(name, phase, scores["cider"])

        self.progress.epochs[name], self.progress.pseudo_captions = index + 1, task.pseudo_captions
        extra = run.state() | {f"best/{key}": value for key, value in self.best.items()}
        header = msgspec.structs.replace(
            self.header(scores), progress=msgspec.to_builtins(self.progress, str_keys=True)
        )
        header.provenance["unfinished_after"] = title
        write_tensors(self.state_file, self._trained() | extra, full_header(task.model, header))
        entry = {"phase": name, "epoch": index + 1, "seconds": round(time.perf_counter() - started, 1), "loss": loss}
        with self.log_file.open("ab") as log:
            log.write(msgspec.json.encode(entry | {"validation": scores, "captions": task.sample_captions}) + b"\n")

    def _stop_if_stale(self, name: str, phase: Phase, cider: float) -> None:
        """Ends the phase with its best epoch's weights, once `patience` epochs in a row have scored less."""
        ciders = self.progress.ciders.setdefault(name, [])
        ciders.append(cider)
        if cider == max(ciders):
            self.best = {key: value.clone() for key, value in self._trained().items()}
        elif max(ciders) not in ciders[-phase.patience :]:
            self.task.model.load_state_dict(self.best, strict=False)
            self.progress.stopped.append(name)
            tqdm.write(f"{name}: stopped early, with the weights that had a validation CIDEr of {max(ciders):.3f}")

    def _trained(self) -> dict[str, torch.Tensor]:
        return {key: value for key, value in self.task.model.state_dict().items() if key not in self.task.frozen}

    def header(self, scores: Mapping[str, float | None]) -> Header:
        """Returns the header of the model's checkpoint, given its validation scores."""
        task = self.task
        provenance = {
            "notice": self.recipe.notice,
            "captions": "template-written" if task.templates else "from the training data",
            "pseudo_captions": len(task.pseudo_captions or {}),
            "training_frames": len(task.samples),
            "validation_frames": len(task.validation),
            **{f"validation_{name}": score for name, score in scores.items()},
            "seed": self.recipe.seed,
            **({"started_from": self.earlier.provenance} if self.earlier else {}),
        }
        imported = self.earlier and "imported" in self.earlier.provenance  # its caveat is that it has not been trained
        phrases = None if task.templates else recurring_phrases(task.caption_tokens())
        return Header(
            self.recipe.name,
            task.model.config,
            task.region_kind(),
            provenance,
            phrases=phrases,
            template_captions=task.templates,
            caveat=self.recipe.caveat or (self.earlier.caveat if self.earlier and not imported else ""),
        )

    def _resume(self) -> None:
        tensors, fields = read_tensors(self.state_file)
        progress = fields.get("progress") or {}
        if progress.get("run") != self.progress.run:
            raise InputError(f"{self.state_file} is from a run with another recipe or data; delete it to start again.")
        self.progress = msgspec.convert(progress, Progress, str_keys=True)
        self.task.pseudo_captions = self.progress.pseudo_captions
        self.best = {name.removeprefix("best/"): x for name, x in tensors.items() if name.startswith("best/")}
        self.optimizer_state = {name: x for name, x in tensors.items() if "/" in name and not name.startswith("best/")}
        self.task.model.load_state_dict(tensors, strict=False)


def _labels(sample: Sample) -> tuple[Any, ...]:
    """Returns all that a run depends on of a sample, wherever its folder has been moved."""
    readings = [(r.levels, [(x.kind, x.boxes, bool(x.mask)) for x in r.lesions]) for r in sample.readings]
    file = (sample.file.name, sample.file.stat().st_size)
    return *file, sample.mes, sample.caption, bool(sample.mask), sample.findings, sample.view, readings
