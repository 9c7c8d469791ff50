"""The training that both colitis families share: the encoder's heads, then captions, then pseudo-captions."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...calibration.dataset import Sample
from ...engine.bundle.manifest import RegionKind
from ...engine.errors import InputError
from ...models.backend import torch_pipeline
from ...models.checkpoint import TEACHER, Header
from ...models.colitis.dual import DualBranch
from ...models.colitis.lux import Lux
from ...models.config import ColitisConfig
from ...models.families import build_network
from ...models.network import Network
from ..recipes.fields import Phase
from ..task import Seed, TrainingTask
from ..text.tokenizer import check_captions, make_tokenizer
from .batches import Epoch, draw_samples
from .objective import Objective, grade_weights
from .pseudo_captions import pseudo_captions, with_captions
from .setup import at_size, configure, fit_statistics, match_prevalence
from .teacher import Teacher
from .text.teacher_forcing import caption_tokens, prefix_tokens
from .text.templates import tokenizer_texts
from .validation import caption_scores, head_scores

_EARLY = tuple(f"backbone.{part}" for part in ("stem", "stages.0", "stages.1", "attention.0"))
_HEADS = ("head", "finding_head", "view_head", "lesion_head")


class ColitisTask(TrainingTask):
    needs_data = "graded frames"
    objective_type: ClassVar[type[Objective]]
    model: Lux | DualBranch
    epoch_config: ColitisConfig  # the model's, at the latest epoch's input size
    teacher: Teacher | None = None

    def build(self, earlier: tuple[Network, set[str], Header] | None) -> None:
        recipe, usable = self.recipe, [sample for sample in self.samples if sample.usable]
        weights = grade_weights(usable, recipe.model.labels, recipe.loss.balance)
        captions = [sample.caption for sample in usable if sample.caption]
        self.templates = not captions
        if recipe.pseudo.epochs and not captions:
            raise InputError("The pseudo-caption round needs some frames with a `caption`; set its epochs to 0.")
        config = configure(recipe, self.samples, earlier[0].config if earlier else None)
        for size in (*recipe.teacher.sizes, *recipe.grade.sizes):
            at_size(config, size)  # raises for a wrong one, before the slow part
        if earlier and earlier[0].config == config:
            self.model, self.frozen = earlier[:2]  # type: ignore[assignment]
        else:
            tokenizer = make_tokenizer(config.decoder, captions or tokenizer_texts(config))
            self.model = build_network(config, tokenizer)  # type: ignore[assignment]
            self.frozen = self.model.start_from_pretrained()
            if earlier:
                self._start_from_other_family(earlier[0])
        self._check_captions()
        on_device = torch.tensor(weights, device=self.device)
        if recipe.teacher.epochs:  # as a part of the model, it is optimised and resumed with it
            self.teacher = Teacher(recipe.teacher, config)
            self.model.add_module(TEACHER, self.teacher)
        self.objective = self.objective_type(self.model, recipe.loss, on_device, self.templates, self.teacher)

    def _start_from_other_family(self, other: Network) -> None:
        """Starts the grading network from the other colitis family's. LUX's is the same, with CBAM and the fusion."""
        ours, theirs = self.model.config, other.config
        if isinstance(theirs, ColitisConfig) and theirs.family != ours.family and theirs.labels == ours.labels:
            own, given = (_grading_tensors(model) for model in (self.model, other))
            if {name: x.shape for name, x in own.items()} == {name: x.shape for name, x in given.items()}:
                self.model.encoder.load_state_dict(given, strict=False)
                return
        raise InputError("The checkpoint to start from is not the model that the recipe's [model] describes.")

    def begin(self, name: str, fresh: bool) -> None:
        if fresh and name == next((x for x in self.phases if x != "teacher" and getattr(self.recipe, x).epochs), None):
            usable = [sample for sample in self.samples if sample.usable]
            fit_statistics(self.model, usable, getattr(self.recipe, name).batch_statistics)

    def finish(self) -> None:
        if self.teacher:
            delattr(self.model, TEACHER)
        if self.recipe.match_prevalence:
            match_prevalence(self.model, [sample for sample in self.samples if sample.usable])

    def epoch(self, name: str, phase: Phase, seed: Seed) -> tuple[int, Iterator[Any]]:
        samples = self._samples(name, phase, np.random.default_rng([*seed, 2]))
        self.epoch_config = self.model.config
        if name in ("teacher", "grade") and seed[-1] < len(phase.sizes):
            self.epoch_config = at_size(self.model.config, phase.sizes[seed[-1]])
        batches = Epoch(samples, self.epoch_config, self.recipe.augmentation, seed).batches(phase.batch, self.device)
        return math.ceil(len(samples) / phase.batch), batches

    def loss(self, name: str, phase: Phase) -> Callable[[Any], Tensor]:
        if name == "teacher":
            return self.objective.teaching
        return self.objective.grading if name == "grade" else partial(self.objective.captioning, phase=phase)

    def rate(self, parameter: str, phase: Phase, epoch: int) -> float:
        branch, _, name = parameter.partition(".")
        if self.teacher and branch == TEACHER:
            return self.teacher.rate(name, phase)
        if phase is self.recipe.teacher:
            return 0
        if name.startswith(_EARLY) and epoch < phase.frozen_epochs:
            return 0
        if branch == "features" and not name.startswith(("backbone.stem", "backbone.stages")):
            return phase.graph_rate
        if name.startswith("backbone.attention") or ".normalization." in name:
            return phase.attention_rate
        if name.startswith(("backbone", *_HEADS)):
            return phase.backbone_rate if name.startswith("backbone") else phase.head_rate
        if branch in ("decoder", "reader", "refiner") and ".gate." not in name:
            return phase.decoder_rate
        return phase.graph_rate

    def set_mode(self, phase: Phase) -> None:
        self.model.train()
        learns = phase.backbone_rate and (phase.batch_statistics or not self.model.config.backbone.pretrained)
        for name, module in self.model.named_modules():
            if name.endswith(".backbone") and (not learns or f"{name}.stem.normalization.running_mean" in self.frozen):
                module.eval()  # small batches would spoil the batch norms' statistics
        if self.teacher:
            self.teacher.train(phase is self.recipe.teacher)

    def validate(self, name: str | None = None) -> dict[str, float | None]:
        scores: dict[str, float | None] = {}
        if name is None or getattr(self.recipe, name).head_rate:
            self.model.eval()
            network = self.teacher if self.teacher and name == "teacher" else self.model.encoder
            scores |= head_scores(network, self.validation, self.epoch_config if name else self.model.config)
        if name in (None, "caption", "pseudo") and (self.recipe.caption.epochs or self.recipe.pseudo.epochs):
            scores["cider"], self.sample_captions = caption_scores(self.model, self.validation, self.templates)
        return scores

    def region_kind(self) -> RegionKind:
        masks = self.recipe.loss.localisation > 0 and any(sample.mask for sample in self.samples)
        return "lesion" if masks or self.model.config.lesions else "evidence"

    def caption_tokens(self) -> list[tuple[str | None, list[int]]]:
        return [(s.group, caption_tokens(self.model, self._label(s), s.caption)) for s in self.samples if s.caption]

    def _check_captions(self) -> None:
        model = self.model
        texts = [(str(s.file), self._label(s), s.caption) for s in self.samples if s.caption and s.usable]
        if self.templates and model.config.findings:
            name = "a frame, as it is written from its findings,"
            texts = [
                (name, max(model.config.labels, key=len), t.partition(": ")[2]) for t in tokenizer_texts(model.config)
            ]
        captions = [
            (name, text, len(prefix_tokens(model, label)) + len(caption_tokens(model, label, text)))
            for name, label, text in texts
        ]
        check_captions(model.tokenizer, captions, model.config.decoder.max_tokens)

    def _label(self, sample: Sample) -> str:
        labels = self.model.config.labels
        return labels[int(sample.target(labels).argmax())]

    def _samples(self, name: str, phase: Phase, rng: np.random.Generator) -> list[Sample | None]:
        samples = [sample for sample in self.samples if sample.usable]
        if name == "pseudo":
            if self.pseudo_captions is None:
                pipeline = torch_pipeline(self.model.eval(), Header(self.recipe.name, self.model.config))
                self.pseudo_captions = pseudo_captions(pipeline, samples, self.recipe.pseudo)
            samples = with_captions(samples, self.pseudo_captions)
        if name in ("teacher", "grade", "graph"):
            samples = [s for s in samples if s.mes or s.mask or s.readings or s.view in self.model.config.views]
        elif not (self.templates or phase.head_rate):  # a frame with no text has nothing left to teach
            return [*draw_samples([sample for sample in samples if sample.caption], phase.frames, rng)]
        samples = draw_samples(samples, phase.frames, rng)
        phantoms = [None] * round(self.recipe.phantoms * len(samples))
        for view in self.model.config.views[1:] if phase.head_rate else ():
            samples += draw_samples([sample for sample in self.samples if sample.view == view], phase.view_frames, rng)
        return [*samples, *phantoms]


def _grading_tensors(model: Network) -> dict[str, Tensor]:
    state = model.get_submodule("encoder").state_dict()
    return {name: x for name, x in state.items() if not name.startswith(("backbone.attention", "fusion"))}
