"""The grading network of both colitis families, and LUX's encoder, which adds the fused features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import IMAGENET_MEAN, IMAGENET_STD, ColitisConfig
from ..layers.resnet import Backbone
from ..stages import Table
from .heads import GradeHead, PeakPooling, levels_of


class Encoding(NamedTuple):
    """What a model does not have is None."""

    visual: Tensor | None  # (batch, cells, width); LUX only
    grade_logits: Tensor  # (batch, labels)
    heat: Tensor  # (batch, cells): Grad-CAM, from 0 to 1
    descriptor: Tensor  # (batch, channels), for the suitability check
    finding_logits: Tensor | None  # (batch, findings, 2): cumulative, of levels 1 and 2
    view_logits: Tensor | None  # (batch, views)
    lesion_logits: Tensor | None  # (batch, lesions, cells)
    features: Tensor | None = None  # (batch, cells, channels), which the heads read


class Pixels(nn.Module):
    """A uint8 image, channels last, as a ResNet takes it."""

    mean: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        # Tiled to a row of pixels: broadcasting along an axis of 3 is ten times slower.
        mean, std = (255 * torch.tensor(x).repeat(size) for x in (IMAGENET_MEAN, IMAGENET_STD))
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("gain", 1 / std, persistent=False)

    def normalise(self, image: Tensor, dtype: torch.dtype) -> Tensor:
        """Not `forward`, which would put this module into the exported names that int8 ranges are stored by."""
        rows, mean, gain = image.float().flatten(2), self.mean, self.gain
        if rows.shape[2] < len(mean):  # training's first epochs may be at a smaller size
            mean, gain = mean[: rows.shape[2]], gain[: rows.shape[2]]
        return ((rows - mean) * gain).to(dtype).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


def projection(inputs: int, outputs: int, rank: int) -> nn.Module:
    """Returns a linear map, factored at `rank` unless that is 0."""
    if not rank:
        return nn.Linear(inputs, outputs, bias=False)
    return nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False))


class Grader(nn.Module):
    centre: Tensor
    gain: Tensor

    def __init__(self, config: ColitisConfig, attended: tuple[int, ...] = (0, 1, 2, 3)) -> None:
        super().__init__()
        self.config, channels = config, sum(config.backbone.widths[1:])
        self.pixels, self.backbone = Pixels(config.preprocessing.size), Backbone(config.backbone, attended)
        self.head = GradeHead(channels, len(config.labels), config.ordinal_head, config.peak_pooling)
        self.peaks = PeakPooling(channels) if config.peak_pooling or config.findings or config.views else None
        self.finding_head = nn.Linear(2 * channels, 2 * len(config.findings)) if config.findings else None
        self.view_head = nn.Linear(2 * channels, len(config.views)) if config.views else None
        self.lesion_head = nn.Linear(channels, len(config.lesions)) if config.lesions else None
        # Training sets these from the data, so that the three scales weigh alike.
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("gain", torch.ones(channels))

    def forward(self, image: Tensor, field: Tensor, grade: Tensor | None = None) -> Encoding:
        """image: uint8 (batch, size, size, 3). field: (batch, cells).

        The Grad-CAM map explains each row's `grade`, or the likeliest one where that is absent or -1.
        """
        features, share = self.features(image), field_share(field)
        means = (features * share).sum(1)
        peaks = self.peaks(features) if self.peaks else None
        logits, evidence = self.head(features, share, peaks)
        top = logits.argmax(1)
        heat = grad_cam(evidence * share, top if grade is None else torch.where(grade >= 0, grade, top))
        # As one token, so that a head exports as a MatMul: TensorRT accumulates no fp16 Gemm in fp32 on a T4.
        pooled = (means if peaks is None else torch.cat([means, peaks], 1)).to(features.dtype)[:, None]
        return Encoding(
            self.visual_tokens(features),
            logits,
            heat,
            means[:, : self.config.backbone.widths[1]],  # conv3_x best tells another scope's mucosa from a photograph
            self.finding_head(pooled)[:, 0].float().unflatten(1, (-1, 2)) if self.finding_head else None,
            self.view_head(pooled)[:, 0].float() if self.view_head else None,
            self.lesion_head(features).float().transpose(1, 2) if self.lesion_head else None,
            features,
        )

    def visual_tokens(self, features: Tensor) -> Tensor | None:
        return None

    @property
    def outputs(self) -> list[str]:
        """The names of what `stage` returns."""
        heads = {"finding_logits": self.finding_head, "view_logits": self.view_head, "lesion_maps": self.lesion_head}
        return ["grade_logits", "heat", "descriptor", *(name for name, head in heads.items() if head)]

    def stage(self, image: Tensor, field: Tensor) -> list[Tensor]:
        """The `encoder` stage: `forward`'s tensors, with the lesions' logits turned into maps."""
        encoding = self(image, field)
        tensors = encoding._asdict()
        if self.lesion_head:
            tensors["lesion_maps"] = self.lesion_maps(encoding.lesion_logits, field, levels_of(encoding.finding_logits))
        return [tensors[name] for name in self.outputs]

    def lesion_maps(self, logits: Tensor, field: Tensor, levels: Tensor) -> Tensor:
        """Returns each kind's map in turn, (batch, lesions x cells), given each finding's level.

        A map is scaled to a peak of 1 where its finding is present, and is empty where it is not. So every lesion
        that a caption states has a region, and no other has.
        """
        first = self.config.findings.index(self.config.lesions[0])
        present = levels[:, first : first + len(self.config.lesions), None] > 0
        maps = logits.sigmoid().clamp(min=1e-6) * field[:, None]
        return (maps / maps.amax(2, keepdim=True).clamp(min=1e-12) * present).flatten(1)

    def features(self, image: Tensor) -> Tensor:
        """Returns the three scales, pooled to the grid, concatenated and standardised: (batch, cells, channels)."""
        dtype = self.head.score.weight.dtype
        maps = self.backbone(self.pixels.normalise(image, dtype))
        grid = maps[-1].shape[2]
        maps = [m if m.shape[2] == grid else F.avg_pool2d(m, m.shape[2] // grid) for m in maps]
        cells = torch.cat([m.permute(0, 2, 3, 1) for m in maps], 3).flatten(1, 2)
        return ((cells - self.centre) * self.gain).to(dtype)

    def table(self, dtype: str) -> Table:
        """Returns the dtypes and shapes of the tensors that both colitis families have."""
        config = self.config
        side, cells, nodes = config.preprocessing.size, config.preprocessing.grid**2, config.graph.nodes
        return {
            "image": ("uint8", (side, side, 3)),
            "field": ("float32", (cells,)),
            "visual": (dtype, (cells, config.decoder.width)),
            "grade_logits": ("float32", (len(config.labels),)),
            "heat": ("float32", (cells,)),
            "descriptor": ("float32", (config.backbone.widths[1],)),
            "finding_logits": ("float32", (len(config.findings), 2)),
            "view_logits": ("float32", (len(config.views),)),
            "lesion_maps": ("float32", (config.maps * cells,)),
            "mass": ("float32", (nodes,)),
            "owner": ("int32", (config.maps * cells,)),
            "zone": ("int32", (nodes,)),
            "node_keys": (dtype, (config.decoder.attention_width, nodes + config.null_region)),
        }


class Encoder(Grader):
    def __init__(self, config: ColitisConfig) -> None:
        super().__init__(config)
        # Eq. 2: a 1x1 convolution is a linear map of each cell.
        self.fusion = projection(len(self.centre), config.decoder.width, config.fusion_rank)

    def visual_tokens(self, features: Tensor) -> Tensor:
        return self.fusion(features)

    @property
    def outputs(self) -> list[str]:
        return ["visual", *super().outputs]


def field_share(field: Tensor) -> Tensor:
    """Returns weights (batch, cells, 1) for a mean over the field of view, without borders and insets."""
    return (field / field.sum(1, keepdim=True).clamp(min=1e-6))[:, :, None]


def grad_cam(evidence: Tensor, grade: Tensor) -> Tensor:
    """Eq. 3, scaled to a peak of 1.

    The head is linear in pooled features, so its weights are the mean gradients up to a scale, and
    `evidence` (batch, cells, labels), the head applied to each cell, needs no backward pass.
    """
    chosen = grade[:, None, None] == torch.arange(evidence.shape[2], device=grade.device)
    heat = (evidence * chosen).sum(2).relu()
    return heat / heat.amax(1, keepdim=True).clamp(min=1e-12)
