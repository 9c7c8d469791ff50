"""A batch to a colitis model's loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...calibration.dataset import Sample
from ...engine.errors import InputError
from ...engine.families.colitis.text.prompt import prompt, reported
from ...models.colitis.dual import DualBranch
from ...models.colitis.encoder import Encoding
from ...models.colitis.lux import Lux
from ...models.layers.t5 import PAD
from .. import losses
from ..recipes.fields import LossWeights, Phase
from .batches import Batch
from .conditions import Conditions, draw_conditions, write_captions
from .teacher import Teacher
from .text.teacher_forcing import END, alignment_priors, teacher_tokens
from .text.templates import random_findings


class Decoded(NamedTuple):
    """A batch of captions, scored with teacher forcing."""

    logits: Tensor
    alignment: Tensor  # (rows, tokens, keys), before its softmax
    targets: Tensor
    texts: Sequence[str | None]
    mass: Tensor  # of each row's nodes


@dataclass(frozen=True)
class Objective(ABC):
    """The losses that both colitis families share. A subclass adds its decoder's."""

    model: Lux | DualBranch
    weights: LossWeights
    grade_weights: Tensor  # (labels,)
    templates: bool  # write the captions, since the data has none
    teacher: Teacher | None = None

    def teaching(self, batch: Batch) -> Tensor:
        """Returns the loss of the `teacher` phase."""
        return self._visual(batch, 1.0, self.teacher)[0]

    def grading(self, batch: Batch) -> Tensor:
        """Returns the loss of the `grade` phase."""
        copies = math.ceil(len(batch.samples) / 4) if self.weights.consistency else 0
        loss, encoding = self._visual(batch.with_compressed_copies(copies) if copies else batch, 1.0)
        if self.teacher:
            loss = loss + self.teacher.distillation_loss(encoding, batch.image, batch.field)
        if not copies:
            return loss
        answers = [encoding.grade_logits.softmax(1)]
        if encoding.finding_logits is not None:
            answers.append(encoding.finding_logits.sigmoid())
        return loss + self.weights.consistency * sum(F.mse_loss(x[:copies], x[-copies:]) for x in answers)

    def captioning(self, batch: Batch, phase: Phase) -> Tensor:
        """Returns the loss of the `caption` and `pseudo` phases."""
        loss, encoding = self._visual(batch, self.weights.grade)
        rng = np.random.default_rng(int(torch.randint(2**31, ())))
        conditions = draw_conditions(self.model.encoder, batch, encoding, phase if self.templates else None, rng)
        logits, scores, targets, texts, mass = self._decode(batch, encoding, conditions, phase, rng)
        loss = loss + losses.caption_loss(logits, targets, phase.label_smoothing)
        if not self.model.config.null_region:  # an older checkpoint's words keep the regions that they have
            return loss
        priors = alignment_priors(self.model, conditions.labels, texts, mass, scores.shape[1])
        return loss + self.weights.alignment * losses.alignment_loss(scores, priors)

    @abstractmethod
    def _decode(
        self, batch: Batch, encoding: Encoding, conditions: Conditions, phase: Phase, rng: np.random.Generator
    ) -> Decoded:
        """Scores each condition's caption."""

    def _texts(
        self, batch: Batch, conditions: Conditions, zone: Tensor, mass: Tensor, rng: np.random.Generator
    ) -> Sequence[str | None]:
        """Returns each row's caption. Templates are written here, after augmenting, so that their position is true."""
        if self.templates:
            return write_captions(self.model.config, conditions, zone, mass, rng)
        return [sample.caption if sample.usable else None for sample in batch.samples]

    def _visual(self, batch: Batch, heads_weight: float, network: Teacher | None = None) -> tuple[Tensor, Encoding]:
        """Returns the sum of the heads' and the maps' losses, and the output of `network` or else the encoder."""
        known = torch.where(batch.target.sum(1) > 0, batch.target.argmax(1), -1)
        encoding: Encoding = (network or self.model.encoder)(batch.image, batch.field, known)
        heads = losses.grade_loss(encoding.grade_logits, batch.target, self.grade_weights)
        maps = losses.localisation_loss(encoding.heat, batch.mask)
        if encoding.finding_logits is not None:
            heads = heads + self.weights.findings * losses.ordinal_loss(encoding.finding_logits, batch.findings)
        if encoding.view_logits is not None:
            heads = heads + self.weights.view * losses.view_loss(encoding.view_logits, batch.view)
        if encoding.lesion_logits is not None:
            maps = maps + losses.lesion_loss(encoding.lesion_logits, batch.lesions)
        return heads_weight * heads + self.weights.localisation * maps, encoding


class LuxObjective(Objective):
    model: Lux

    def graph_pretraining(self, batch: Batch) -> Tensor:
        """Returns the loss of the `graph` phase, LUX's first: the graph's descriptor must tell the grade.

        Its first channels are read as the logits, so the phase adds no weights of its own.
        """
        loss, encoding = self._visual(batch, self.weights.grade)
        conditions = draw_conditions(self.model.encoder, batch, encoding, None, np.random.default_rng(0))
        descriptor = self.model.graph(encoding.visual, conditions.maps).nodes[:, -1]
        return loss + losses.grade_loss(descriptor[:, : batch.target.shape[1]], batch.target, self.grade_weights)

    def _decode(
        self, batch: Batch, encoding: Encoding, conditions: Conditions, phase: Phase, rng: np.random.Generator
    ) -> Decoded:
        assert encoding.visual is not None
        visual = encoding.visual[conditions.frames]
        graph = self.model.graph(visual, conditions.maps)
        texts = self._texts(batch, conditions, graph.zone, graph.mass, rng)
        inputs, targets = teacher_tokens(self.model, conditions.labels, texts)
        if phase.token_dropout:
            kept = max(round(visual.shape[1] * (1 - phase.token_dropout)), 1)
            visual = visual[:, rng.permutation(visual.shape[1])[:kept].tolist()]
        logits, scores = self.model(inputs, visual, graph, conditions.levels)
        return Decoded(logits, scores, targets, texts, graph.mass)


class DualObjective(Objective):
    model: DualBranch

    def _decode(
        self, batch: Batch, encoding: Encoding, conditions: Conditions, phase: Phase, rng: np.random.Generator
    ) -> Decoded:
        branch, labels = self.model.features, conditions.labels
        tokens = branch.tokens(batch.image, encoding.heat.detach())[conditions.frames]
        features = branch.with_codes(tokens, conditions.maps, conditions.levels)
        findings = [sample.supplied() for sample in batch.samples]
        texts = self._texts(batch, conditions, features.zone, features.mass, rng)
        if self.templates:
            # Findings drawn at random teach the decoder to repeat what it is told, and not to take it for what it sees.
            findings = [random_findings(rng) for _ in labels]
            texts = [f"{text}{reported(drawn)}" for text, drawn in zip(texts, findings, strict=True)]
        inputs, targets = teacher_tokens(self.model, labels, texts)
        prompts = [prompt(label, supplied) for label, supplied in zip(labels, findings, strict=True)]
        padded = self._padded(prompts, self.model.config.prompt_tokens)
        logits, scores = self.model(inputs, features.visual, features.owner, padded)
        return Decoded(logits, scores, targets, texts, features.mass)

    def refining(self, pairs: Sequence[tuple[str, str]]) -> Tensor:
        """Takes pairs of a corrupted caption and its clean form, and returns the refiner's loss."""
        corrupted, clean = zip(*pairs, strict=True)
        labels = [text.partition(":")[0].removeprefix("MES ") for text in clean]
        inputs, targets = teacher_tokens(self.model, labels, clean)
        text = self._padded(corrupted, self.model.config.decoder.max_tokens)
        return losses.caption_loss(self.model.refiner(inputs, text), targets, 0)

    def _padded(self, texts: Sequence[str], longest: int) -> Tensor:
        encode = self.model.tokenizer.encode
        rows = [torch.tensor([*encode(text, add_special_tokens=False).ids, END]) for text in texts]
        return pad_sequence(rows, True, PAD)[:, :longest].to(self.model.device)


def grade_weights(samples: Sequence[Sample], labels: Sequence[str], balance: float) -> np.ndarray:
    """Returns each label's weight in the grade loss, with a mean of 1 over the samples."""
    counts = np.sum([sample.target(labels) for sample in samples], 0) * np.ones(len(labels), np.float32)
    if not counts.all():
        raise InputError(
            f"No training frame has the grade {labels[int(counts.argmin())]}; give the data a `mes` column "
            "or class folders, or change the recipe's labels."
        )
    weights = counts**-balance
    return weights * counts.sum() / (weights * counts).sum()
