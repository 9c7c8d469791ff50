"""A batch to LUX's loss."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..engine.lux import grade_prefix
from ..engine.search import END, START
from ..models.encoder import Encoding
from ..models.lux import Lux
from . import losses
from .batches import Batch
from .captions import template_caption
from .recipe import LossWeights

_EMPTY_MAPS = 0.08


@dataclass(frozen=True)
class Objective:
    model: Lux
    weights: LossWeights
    grade_weights: Tensor  # (labels,)
    templates: bool  # write the captions, since the data has none

    def grading(self, batch: Batch) -> Tensor:
        return self._visual(batch, 1.0)[0]

    def captioning(self, batch: Batch, smoothing: float) -> Tensor:
        loss, encoding, grades = self._visual(batch, self.weights.grade)
        heat = encoding.heat.detach()
        if self.templates:  # real maps are seldom empty, and the decoder must not invent a position for one
            heat = heat * (torch.rand_like(heat[:, :1]) > _EMPTY_MAPS)
        graph = self.model.graph(encoding.visual, heat)
        labels = [self.model.config.labels[grade] for grade in grades.tolist()]
        if self.templates:  # written here, after augmenting, so that the position is true
            zones = [zone[mass > 0].tolist() for zone, mass in zip(graph.zone, graph.mass, strict=True)]
            texts: list[str | None] = [template_caption(*pair) for pair in zip(labels, zones, strict=True)]
        else:
            texts = batch.captions
        inputs, targets = (tensor.to(grades.device) for tensor in teacher_tokens(self.model, labels, texts))
        logits, scores = self.model(inputs, encoding.visual, graph)
        alignment = losses.alignment_loss(scores, graph.mass, targets)
        return loss + losses.caption_loss(logits, targets, smoothing) + self.weights.alignment * alignment

    def _visual(self, batch: Batch, grade_weight: float) -> tuple[Tensor, Encoding, Tensor]:
        known = torch.where(batch.target.sum(1) > 0, batch.target.argmax(1), -1)
        encoding = self.model.encoder(batch.image, batch.field, known)
        logits = encoding.grade_logits
        grade = losses.grade_loss(logits, batch.target, self.grade_weights)
        localisation = losses.localisation_loss(encoding.heat, batch.mask)
        loss = grade_weight * grade + self.weights.localisation * localisation
        return loss, encoding, torch.where(known >= 0, known, logits.argmax(1))


def teacher_tokens(model: Lux, labels: list[str], texts: list[str | None]) -> tuple[Tensor, Tensor]:
    """The decoder's inputs and targets. The grade prefix is forced when decoding, so it is no target."""
    inputs, targets = [], []
    for label, text in zip(labels, texts, strict=True):
        prefix = model.tokenizer.encode(grade_prefix(label), add_special_tokens=False).ids
        body = [] if text is None else caption_tokens(model, label, text)
        inputs.append(torch.tensor([START, *prefix, *body][:-1]))
        targets.append(torch.tensor([losses.IGNORED] * len(prefix) + body))
    limit = model.config.decoder.max_tokens
    return pad_sequence(inputs, True, START)[:, :limit], pad_sequence(targets, True, losses.IGNORED)[:, :limit]


def caption_tokens(model: Lux, label: str, text: str) -> list[int]:
    """The tokens that follow the grade prefix, to the end token."""
    body = text.removeprefix(grade_prefix(label)).strip()
    return [*model.tokenizer.encode(f" {body}", add_special_tokens=False).ids, END]
