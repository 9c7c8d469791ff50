"""Training from a recipe and a data folder: grades, then captions, then the optional pseudo-caption round."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from tqdm import tqdm

from ..calibration.dataset import Sample, read_samples
from ..calibration.metrics import kappa
from ..engine.errors import InputError
from ..engine.files import sha256
from ..engine.frames import read_frame
from ..engine.machine import fingerprint
from ..engine.preprocess import lab_histogram, prepare
from ..models.backend import torch_device, torch_pipeline
from ..models.checkpoint import Header, open_checkpoint, read_tensors, save_checkpoint, write_tensors
from ..models.config import LuxConfig
from ..models.encoder import field_share
from ..models.lux import Lux
from .batches import Batch, Epoch
from .captions import all_templates, make_tokenizer
from .objective import Objective
from .phase import PhaseRun, autocast
from .pseudo import pseudo_captions, with_captions
from .recipe import Phase, Recipe
from .split import grade_weights, training_split

PHASES = ("grade", "caption", "pseudo")
_STATISTICS_FRAMES = 160  # enough for a mean and a spread


class Progress(msgspec.Struct):
    """How far a run has come, stored with its tensors after every epoch."""

    run: str  # a digest of the recipe and the data
    epochs: dict[str, int] = msgspec.field(default_factory=dict)
    pseudo_captions: dict[int, str] | None = None


def train(
    recipe: Recipe, data: Path, out: Path, device: str = "auto", overwrite: bool = False, start: Path | None = None
) -> dict[str, Any]:
    """Writes the checkpoint and returns its provenance. An interrupted run goes on from its last whole epoch.

    `start` is a checkpoint of the same model, to train further.
    """
    if out.is_dir() or (out.exists() and not overwrite):
        raise InputError(f"{out} exists; choose another --out, or add --overwrite to replace a checkpoint.")
    trainer = Trainer(recipe, read_samples(data), out.with_name(f"{out.name}.resume"), torch_device(device), start)
    trainer.start()
    for name in PHASES:
        trainer.run_phase(name)
    header = trainer.header()
    save_checkpoint(out, trainer.model, trainer.frozen, header)
    trainer.state_file.unlink(missing_ok=True)
    return header.provenance


class Trainer:
    def __init__(
        self, recipe: Recipe, samples: list[Sample], state_file: Path, device: torch.device, start: Path | None = None
    ) -> None:
        self.recipe, self.state_file, self.device = recipe, state_file, device
        self.samples, self.validation = training_split(samples, recipe.validation, recipe.seed)
        weights = grade_weights(self.samples, recipe.model.labels, recipe.loss.balance)
        captions = [sample.caption for sample in self.samples if sample.caption]
        if recipe.pseudo.epochs and not captions:
            raise InputError("The pseudo-caption round needs some frames with a `caption`; set its epochs to 0.")
        rows = [(s.file.name, s.file.stat().st_size, s.mes, s.caption, bool(s.mask)) for s in self.samples]
        self.progress = Progress(fingerprint(repr(recipe), repr(rows), *([sha256(start)] if start else [])))
        self.optimizer_state: dict[str, torch.Tensor] = {}

        torch.manual_seed(recipe.seed)
        self.earlier: Header | None = None
        if start:
            self.model, self.frozen, self.earlier = open_checkpoint(start)
            if self.model.config != self._config(self.model.config.preprocessing.histogram):
                raise InputError(f"{start} is not the model that the recipe's [model] describes.")
        else:
            config = self._config(self._histogram() if recipe.match_histogram else None)
            self.model = Lux(config, make_tokenizer(config.decoder, captions or all_templates(config.labels) * 5))
            self.frozen = self.model.start_from_pretrained()
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.objective = Objective(self.model, recipe.loss, torch.tensor(weights, device=device), not captions)

    def start(self) -> None:
        if self.state_file.exists():
            self._resume()
        elif not self.earlier:
            self._standardise()

    def _standardise(self) -> None:
        encoder = self.model.encoder
        means = self._map(_spread(self.samples), lambda b: (encoder.features(b.image) * field_share(b.field)).sum(1))
        spread = means.std(0)
        with torch.no_grad():
            encoder.centre.copy_(means.mean(0))
            # The floor holds down channels that barely fire. A cell varies about 4 times as much as a frame's mean.
            if self.model.config.backbone.pretrained:
                encoder.gain.copy_(0.25 / (spread + 0.1 * spread.mean()))
            encoder.head.score.weight.zero_()

    def run_phase(self, name: str) -> None:
        phase: Phase = getattr(self.recipe, name)
        if self.progress.epochs.get(name, 0) >= phase.epochs:
            return
        samples = self._samples(name, phase)
        steps = math.ceil(len(samples) / phase.batch)
        run = PhaseRun(self.model, self.frozen, self.recipe, phase, steps)
        if name in self.progress.epochs:
            run.restore(self.optimizer_state)
        captioning = partial(self.objective.captioning, smoothing=phase.label_smoothing)
        for index in range(self.progress.epochs.get(name, 0), phase.epochs):
            seed, title = (self.recipe.seed, PHASES.index(name), index), f"{name} {index + 1}/{phase.epochs}"
            torch.manual_seed(int(np.random.default_rng(seed).integers(2**31)))
            batches = Epoch(samples, self.model.config, self.recipe.augmentation, seed).batches(
                phase.batch, self.device
            )
            bar = tqdm(batches, title, steps, unit="batch", disable=None, leave=False)
            loss = run.epoch(index, bar, self.objective.grading if name == "grade" else captioning)
            self.progress.epochs[name] = index + 1
            state = {key: value for key, value in self.model.state_dict().items() if key not in self.frozen}
            write_tensors(self.state_file, state | run.state(), self.progress)
            score = self.validate() if phase.head_rate else None
            tqdm.write(f"{title}: loss {loss:.4f}" + ("" if score is None else f", validation kappa {score:.3f}"))

    def validate(self) -> float | None:
        labels = self.model.config.labels
        graded = [sample for sample in self.validation if sample.target(labels).max() == 1]
        if not graded:
            return None
        predicted = (
            self._map(graded, lambda b: self.model.encoder(b.image, b.field).grade_logits).argmax(1).cpu().numpy()
        )
        score = kappa(np.array([sample.target(labels).argmax() for sample in graded]), predicted, len(labels))
        return None if math.isnan(score) else round(score, 4)

    def header(self) -> Header:
        provenance = {
            "notice": self.recipe.notice,
            "captions": "template-written" if self.objective.templates else "from the training data",
            "pseudo_captions": len(self.progress.pseudo_captions or {}),
            "training_frames": len(self.samples),
            "validation_frames": len(self.validation),
            "validation_kappa": self.validate(),
            "seed": self.recipe.seed,
            **({"started_from": self.earlier.provenance} if self.earlier else {}),
        }
        masks = self.recipe.loss.localisation > 0 and any(sample.mask for sample in self.samples)
        return Header(self.recipe.name, self.model.config, "lesion" if masks else "evidence", provenance)

    def _samples(self, name: str, phase: Phase) -> list[Sample | None]:
        samples = self.samples
        if name == "pseudo":
            if self.progress.pseudo_captions is None:
                pipeline = torch_pipeline(self.model.eval(), Header(self.recipe.name, self.model.config))
                self.progress.pseudo_captions = pseudo_captions(pipeline, samples, self.recipe.pseudo)
            samples = with_captions(samples, self.progress.pseudo_captions)
        if name == "grade":
            samples = [sample for sample in samples if sample.mes or sample.mask]
        elif not (self.objective.templates or phase.head_rate):  # a frame with no text has nothing left to teach
            return [sample for sample in samples if sample.caption]
        return [*samples, *[None] * round(self.recipe.phantoms * len(samples))]

    def _config(self, histogram: list[list[float]] | None) -> LuxConfig:
        config = self.recipe.model
        matched = msgspec.structs.replace(config.preprocessing, histogram=histogram)
        return msgspec.structs.replace(config, preprocessing=matched) if histogram else config

    def _histogram(self) -> list[list[float]]:
        plain = msgspec.structs.replace(self.recipe.model.preprocessing, histogram=None, clahe=None, gamma=1.0)
        middling = [sample for sample in self.samples if {1, 2} & set(sample.mes)] or self.samples
        return np.mean([lab_histogram(prepare(read_frame(s.file), plain).image) for s in _spread(middling)], 0).tolist()

    @torch.no_grad()
    def _map(self, samples: Sequence[Sample], function: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        self.model.eval()
        with autocast(self.device):
            return torch.cat([function(batch) for batch in Epoch(samples, self.model.config).batches(4, self.device)])

    def _resume(self) -> None:
        tensors, fields = read_tensors(self.state_file)
        if fields.get("run") != self.progress.run:
            raise InputError(f"{self.state_file} is from a run with another recipe or data; delete it to start again.")
        self.progress = msgspec.convert(fields, Progress, str_keys=True)
        self.optimizer_state = {name: tensor for name, tensor in tensors.items() if "/" in name}
        self.model.load_state_dict(tensors, strict=False)


def _spread(samples: Sequence[Sample]) -> Sequence[Sample]:
    return samples[:: math.ceil(len(samples) / _STATISTICS_FRAMES)]
