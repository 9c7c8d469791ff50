"""A colitis model's scores on the validation frames, between epochs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ...calibration.dataset import Sample
from ...calibration.evaluation.metrics import kappa
from ...calibration.evaluation.text_metrics import cider
from ...engine.decoding.search import DecodingParams
from ...engine.families.colitis.text.descriptions import POSITIONS, describe
from ...engine.frames import Frame, read_frame
from ...models.backend import torch_pipeline
from ...models.checkpoint import Header
from ...models.colitis.dual import DualBranch
from ...models.colitis.heads import levels_of
from ...models.colitis.lux import Lux
from ...models.config import ColitisConfig
from ..phase import autocast
from .batches import Epoch, draw_samples
from .text.templates import template_caption, with_prefix

_CAPTIONED_FRAMES = 32  # a pretrained decoder takes about a second for each on a CPU
_SAMPLE_CAPTIONS = 4


@torch.no_grad()
def head_scores(encoder: nn.Module, samples: Sequence[Sample], config: ColitisConfig) -> dict[str, float | None]:
    """Returns the kappa of the grade and of each finding, and the view head's accuracy at telling usable frames.

    `config` is the model's, at the input size that it is being trained at.
    """
    if not samples:
        return {"kappa": None}
    device = next(encoder.parameters()).device
    with autocast(device):
        batches = Epoch(samples, config).batches(4, device)
        outputs = [encoder(batch.image, batch.field)._replace(visual=None, features=None) for batch in batches]
    grades = torch.cat([output.grade_logits for output in outputs]).argmax(1).tolist()
    targets = [sample.target(config.labels) * (sample.usable and sample.by_expert) for sample in samples]
    graded = [(target.argmax(), grade) for target, grade in zip(targets, grades, strict=True) if target.max() == 1]
    scores = {"kappa": _kappa(graded)}
    for index, name in enumerate(config.findings):
        levels = levels_of(torch.cat([output.finding_logits for output in outputs]))[:, index].tolist()
        read = [(x, level) for s, level in zip(samples, levels, strict=True) if s.usable for x in s.levels(name)]
        scores[f"{name.replace(' ', '_')}_kappa"] = _kappa(read)
    if config.views:
        passed = (torch.cat([output.view_logits for output in outputs]).softmax(1)[:, 0] >= 0.5).tolist()
        right = [s.usable == passes for s, passes in zip(samples, passed, strict=True) if s.view in config.views]
        scores["view_accuracy"] = round(float(np.mean(right)), 4) if right else None
    return scores


def _kappa(pairs: Sequence[tuple[int, int]]) -> float | None:
    score = kappa(*np.array(pairs).reshape(-1, 2).T)
    return None if math.isnan(score) else round(score, 4)


@torch.no_grad()
def caption_scores(
    model: Lux | DualBranch, samples: Sequence[Sample], templates: bool
) -> tuple[float | None, list[str]]:
    """Returns the CIDEr of the model's captions for some of the samples, and the first few of those captions.

    With `templates`, the references are written from the samples' labels, and the positions of the model's regions.
    """
    config = model.eval().config
    known = [
        s for s in samples if s.usable and ((s.readings if config.findings else s.mes) if templates else s.caption)
    ]
    chosen = draw_samples(known, _CAPTIONED_FRAMES, np.random.default_rng(0))
    if not chosen:
        return None, []
    pipeline = torch_pipeline(model, Header("validation", config))
    inputs = [pipeline.prepare(Frame(read_frame(sample.file))) for sample in chosen]
    outputs = pipeline.infer(inputs, DecodingParams(config.decoder.max_tokens), check_suitability=False)
    captions, references = [], []
    for sample, model_input, output in zip(chosen, inputs, outputs, strict=True):
        fields = pipeline.describe(model_input, output)
        label = config.labels[int(sample.target(config.labels).argmax())] if sample.mes else fields["grade"].label
        zones = [(region.kind, POSITIONS.index(region.position)) for region in fields["regions"]]
        if not templates:
            texts = [with_prefix(label, str(sample.caption))]
        elif config.findings:
            texts = [describe(label, dict(reading.levels), dict(reversed(zones))) for reading in sample.readings]
        else:
            texts = [template_caption(label, [zone for _, zone in zones])]
        captions.append(fields["caption"])
        references.append(texts)
    return round(float(cider(captions, references).mean()), 4), captions[:_SAMPLE_CAPTIONS]
