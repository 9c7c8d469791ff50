"""Knowledge distillation: a pretrained vision transformer learns the labels, and then teaches the grading network."""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.colitis.encoder import Encoding
from ...models.config import IMAGENET_MEAN, IMAGENET_STD, ColitisConfig
from ...models.pretrained import Source
from ..recipes.fields import Phase, TeacherPhase
from .setup import LESION_PRIOR

_FEATURES, _CLASSES, _FINDINGS = 4, 0.5, 3  # weights of the distillation's terms; the maps have the findings'
_FROZEN_LAYERS, _LAYER_DECAY = 2, 0.9


class Teacher(nn.Module):
    """It has the grading network's heads, and is dropped once training ends."""

    def __init__(self, phase: TeacherPhase, config: ColitisConfig) -> None:
        from transformers import AutoModel

        super().__init__()
        self.phase, source = phase, Source(phase.pretrained, phase.revision)
        source.weight_files()  # so that the hub's cache has them beside the configuration
        self.backbone = AutoModel.from_pretrained(source.own_file("config.json").parent)
        width = self.backbone.config.hidden_size
        self.sizes = [len(config.labels), 2 * len(config.findings), len(config.views)]
        self.standardise = nn.Sequential(nn.BatchNorm1d(3 * width, affine=False), nn.Dropout(0.2))
        self.head, self.lesion_head = nn.Linear(3 * width, sum(self.sizes)), nn.Linear(width, len(config.lesions))
        for head in (self.head, self.lesion_head):
            nn.init.zeros_(head.weight)
        nn.init.constant_(self.lesion_head.bias, LESION_PRIOR)
        self.projection = nn.Linear(sum(config.backbone.widths[1:]), width)  # of the student's features, onto ours

    def forward(self, image: Tensor, field: Tensor, grade: Tensor | None = None) -> Encoding:
        """Takes what the grading network does. `features` are the patch tokens, resized to its grid."""
        pixels = F.interpolate(
            image.permute(0, 3, 1, 2).float() / 255, self.phase.size, mode="bilinear", antialias=True
        )
        mean, std = (pixels.new_tensor(x)[:, None, None] for x in (IMAGENET_MEAN, IMAGENET_STD))
        tokens = self.backbone((pixels - mean) / std).last_hidden_state.float()
        first, patches = tokens[:, 0], tokens[:, 1:]
        pooled = self.standardise(torch.cat([first, patches.mean(1), patches.amax(1)], 1))
        grades, findings, views = self.head(pooled).float().split(self.sizes, 1)
        planes = patches.transpose(1, 2).unflatten(2, (math.isqrt(patches.shape[1]), -1))
        cells = F.interpolate(planes, math.isqrt(field.shape[1]), mode="bilinear", antialias=True).flatten(2).mT
        return Encoding(
            None,
            grades,
            torch.zeros_like(field),
            first,
            findings.unflatten(1, (-1, 2)) if findings.numel() else None,
            views if views.numel() else None,
            self.lesion_head(cells).float().mT if self.lesion_head.out_features else None,
            cells,
        )

    def rate(self, parameter: str, phase: Phase) -> float:
        """Returns a parameter's peak learning rate. Each layer's is a little under that of the one above it."""
        if parameter.startswith("projection"):
            return self.phase.projection_rate if phase is not self.phase else 0
        if phase is not self.phase:
            return 0
        if not parameter.startswith("backbone"):
            return phase.head_rate
        layers = self.backbone.config.num_hidden_layers
        layer = int(found[1]) if (found := re.search(r"layers?\.(\d+)\.", parameter)) else layers - 1
        frozen = "embeddings" in parameter or layer < _FROZEN_LAYERS
        return 0 if frozen else phase.backbone_rate * _LAYER_DECAY ** (layers - 1 - layer)

    def distillation_loss(self, student: Encoding, image: Tensor, field: Tensor) -> Tensor:
        """Returns how far the first rows of the student's features and answers lie from the teacher's on these."""
        with torch.no_grad():
            target = self(image, field)
        rows = len(image)
        assert student.features is not None
        distance = 1 - F.cosine_similarity(self.projection(student.features[:rows]).float(), target.features, 2)
        loss = _FEATURES * (distance * field).sum() / field.sum().clamp(min=1)
        for name in ("grade_logits", "view_logits", "finding_logits", "lesion_logits"):
            ours, theirs = getattr(student, name), getattr(target, name)
            if theirs is not None and name.startswith(("grade", "view")):
                loss = loss + _CLASSES * F.cross_entropy(ours[:rows], theirs.softmax(1))
            elif theirs is not None:
                loss = loss + _FINDINGS * F.binary_cross_entropy_with_logits(ours[:rows], theirs.sigmoid())
        return loss
