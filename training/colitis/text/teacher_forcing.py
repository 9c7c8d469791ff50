"""Captions as a colitis decoder is taught them: the forced grade prefix, then the rest, then the end token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ....engine.bundle.manifest import Decoding
from ....engine.families.colitis.text.descriptions import grade_prefix
from ....models.layers.t5 import PAD
from ....models.network import Network
from ...losses import IGNORED
from .alignment import alignment_prior

START, END = Decoding(0).start, Decoding(0).end


def prefix_tokens(model: Network, label: str) -> list[int]:
    return model.tokenizer.encode(grade_prefix(label), add_special_tokens=False).ids


def caption_tokens(model: Network, label: str, text: str) -> list[int]:
    """Returns a caption's tokens after the grade prefix, up to and including the end token."""
    return [*model.tokenizer.encode(_body(label, text), add_special_tokens=False).ids, END]


def teacher_tokens(model: Network, labels: Sequence[str], texts: Sequence[str | None]) -> tuple[Tensor, Tensor]:
    """Returns the decoder's inputs and targets. The forced grade prefix is no target."""
    inputs, targets = [], []
    for label, text in zip(labels, texts, strict=True):
        prefix, body = prefix_tokens(model, label), [] if text is None else caption_tokens(model, label, text)
        inputs.append(torch.tensor([START, *prefix, *body][:-1]))
        targets.append(torch.tensor([IGNORED] * len(prefix) + body))
    limit = model.config.decoder.max_tokens
    fed, wanted = pad_sequence(inputs, True, PAD), pad_sequence(targets, True, IGNORED)
    return fed[:, :limit].to(model.device), wanted[:, :limit].to(model.device)


def alignment_priors(
    model: Network, labels: Sequence[str], texts: Sequence[str | None], mass: Tensor, length: int
) -> Tensor:
    """Returns the prior of each of `teacher_tokens`' targets, (batch, length, nodes + 1), with zeros for padding."""
    priors = torch.zeros(len(labels), length, mass.shape[1] + 1)
    for row, label, text, masses in zip(priors, labels, texts, mass.detach().float().cpu().numpy(), strict=True):
        body = _body(label, text or "")
        offsets = model.tokenizer.encode(body, add_special_tokens=False).offsets if text else []
        unplaced = [(0, 0)] * len(prefix_tokens(model, label))
        prior = alignment_prior(body, [*unplaced, *offsets], masses, model.config.lesions)[:length]
        row[: len(prior)] = torch.from_numpy(prior)
    return priors.to(model.device)


def _body(label: str, text: str) -> str:
    return f" {text.removeprefix(grade_prefix(label)).strip()}"
