"""What defines a LUX network. The defaults are the paper's, and our choices where it is silent."""

from typing import Literal

from ..engine.preprocess import Preprocessing
from ..engine.settings import Count, Positive, Settings, Share, Size


class BackboneConfig(Settings, frozen=True):
    pretrained: str | None = "microsoft/resnet-50"  # a hub name or a folder; None starts from random weights
    revision: str | None = None
    block: Literal["basic", "bottleneck"] = "bottleneck"
    stem: Size = 64
    widths: tuple[Size, Size, Size, Size] = (256, 512, 1024, 2048)
    depths: tuple[Size, Size, Size, Size] = (3, 4, 6, 3)  # fewer than the pretrained model's drops its last blocks
    last_stride: Literal[1, 2] = 2
    reduction: Size = 16  # CBAM's
    rank: Count = 0  # adapt the frozen weights at this rank; 0 trains them whole


class GraphConfig(Settings, frozen=True):
    nodes: Size = 8
    threshold: Share = 0.5
    sigma: Positive = 0.25
    spatial_weight: float = 0.5
    cosine_weight: float = 0.5
    hidden: Size = 512
    dropout: Share = 0.3


class DecoderConfig(Settings, frozen=True):
    pretrained: str | None = "google-t5/t5-base"
    revision: str | None = None
    vocabulary: Size = 32128
    width: Size = 768
    heads: Size = 12
    layers: Size = 12
    feed_forward: Size = 3072
    max_tokens: Size = 96
    rank: Count = 0


class LuxConfig(Settings, frozen=True):
    labels: tuple[str, ...] = ("0", "1", "2", "3")
    preprocessing: Preprocessing = Preprocessing()
    backbone: BackboneConfig = BackboneConfig()
    ordinal_head: bool = False  # one severity score behind all the grades, which suits few and noisy labels
    fusion_rank: Count = 0  # factor eq. 2's projection at this rank; 0 keeps it whole
    graph: GraphConfig = GraphConfig()
    decoder: DecoderConfig = DecoderConfig()

    def __post_init__(self) -> None:
        side, grid = self.preprocessing.size, self.preprocessing.grid
        if side != grid * 16 * self.backbone.last_stride or grid % 2:
            raise ValueError(f"size {side} must be 16 x last_stride x grid, and grid {grid} must be even")
        if len(set(self.labels)) < max(2, len(self.labels)):
            raise ValueError("labels must be two or more different grades")
        if self.decoder.width % self.decoder.heads:
            raise ValueError("the decoder's width must be a multiple of its heads")
        if any(part.rank and not part.pretrained for part in (self.backbone, self.decoder)):
            raise ValueError("a rank adapts pretrained weights, so it needs `pretrained`")
