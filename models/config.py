"""What defines a network of each family. The defaults are the papers', and our choices where they are silent."""

from typing import TYPE_CHECKING, Any, Literal

from ..engine.bundle.preprocessing import Preprocessing
from ..engine.families.colitis.pipeline import UNUSABLE_VIEWS, USABLE
from ..engine.families.colitis.text.observed import LESIONS, LEVELS
from ..engine.settings import Count, Positive, Settings, Share, Size

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Config(Settings, frozen=True, tag_field="family"):
    """The base of each family's configuration. A subclass's `tag` is its family's name.

    A subclass has a field `decoder`. Where its `pretrained` names a model, that model's tokenizer is used.
    """

    if TYPE_CHECKING:

        @property
        def decoder(self) -> Any: ...

    @property
    def family(self) -> str:
        return str(self.__struct_config__.tag)


def _check_rank(part: "BackboneConfig | DecoderConfig") -> None:
    if part.rank and not part.pretrained:
        raise ValueError("a rank adapts pretrained weights, so it needs `pretrained`")


class BackboneConfig(Settings, frozen=True):
    pretrained: str | None = "microsoft/resnet-50"  # a hub name, a folder or a file; None starts from random weights
    revision: str | None = None
    block: Literal["basic", "bottleneck"] = "bottleneck"
    stem: Size = 64
    widths: tuple[Size, Size, Size, Size] = (256, 512, 1024, 2048)
    depths: tuple[Size, Size, Size, Size] = (3, 4, 6, 3)  # fewer than the pretrained model's drops its last blocks
    last_stride: Literal[1, 2] = 2
    reduction: Size = 16  # CBAM's
    rank: Count = 0  # adapt the frozen weights at this rank; 0 trains them whole
    adapter: bool = True  # merge a PEFT adapter that lies with the pretrained weights

    def __post_init__(self) -> None:
        _check_rank(self)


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
    head_size: Count = 0  # 0 shares the width among the heads
    gated: bool = False  # GEGLU in place of ReLU, as from T5 v1.1 on
    tied: bool = True  # the output layer is the embedding, which it is not from v1.1 on
    adapter: bool = True

    def __post_init__(self) -> None:
        _check_rank(self)
        if self.width % self.heads and not self.head_size:
            raise ValueError("the decoder's width must be a multiple of its heads")

    @property
    def attention_width(self) -> int:
        """Of all the heads' queries, or keys, or values."""
        return self.head_size * self.heads or self.width


class ColitisConfig(Config, frozen=True):
    labels: tuple[str, ...] = ("0", "1", "2", "3")
    preprocessing: Preprocessing = Preprocessing()
    backbone: BackboneConfig = BackboneConfig()
    ordinal_head: bool = False  # one severity score behind all the grades, which suits few and noisy labels
    peak_pooling: bool = False  # the grade head reads each channel's peak as well as its mean, as the other heads do
    fusion_rank: Count = 0  # factor the projection to the decoder's width at this rank; 0 keeps it whole
    graph: GraphConfig = GraphConfig()  # the dual-branch model takes only `nodes` and `threshold`, for its regions
    decoder: DecoderConfig = DecoderConfig()
    # Training sets the rest, from the labels that its data has.
    findings: tuple[str, ...] = ()  # each has a head, whose level the decoder is told
    lesions: tuple[str, ...] = ()  # each has a map, and an equal share of the nodes. With none, nodes are Grad-CAM's
    views: tuple[str, ...] = ()  # the view head's classes
    null_region: bool = False  # the alignment has a key for words that rest on no region

    def __post_init__(self) -> None:
        side, grid = self.preprocessing.size, self.preprocessing.grid
        if side != grid * 16 * self.backbone.last_stride or grid % 2:
            raise ValueError(f"size {side} must be 16 x last_stride x grid, and grid {grid} must be even")
        if len(set(self.labels)) < max(2, len(self.labels)):
            raise ValueError("labels must be two or more different grades")
        known = tuple(name for name in LEVELS if name in self.findings)
        if self.findings != known or self.lesions != tuple(x for x in known if x in LESIONS and x in self.lesions):
            raise ValueError(f"findings are among {list(LEVELS)}, in that order, and lesions among the last two")
        if self.views and not {USABLE} < set(self.views) <= {USABLE, *UNUSABLE_VIEWS}:
            raise ValueError(f"views are `{USABLE}` and some of {list(UNUSABLE_VIEWS)}")
        if self.graph.nodes % self.maps:
            raise ValueError(f"graph.nodes must be a multiple of the {self.maps} kinds of lesion")

    @property
    def maps(self) -> int:
        """How many maps the regions are cut from."""
        return len(self.lesions) or 1


class LuxConfig(ColitisConfig, frozen=True, tag="lux"):
    pass


class DualConfig(ColitisConfig, frozen=True, tag="dual"):
    """`backbone` is the grading branch. The feature branch has its shape and its pretrained weights."""

    freeze_features: bool = False  # keep the feature branch's ResNet as it was pretrained
    region_code: bool = True  # tell every visual token where the heaviest region lies
    prompt_tokens: Size = 48
    refiner: DecoderConfig = DecoderConfig("google-t5/t5-small", width=512, heads=8, layers=6, feed_forward=2048)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.refiner.max_tokens != self.decoder.max_tokens:
            raise ValueError("the refiner's max_tokens must be the decoder's")


class SegmenterConfig(Settings, frozen=True):
    """SegFormer-B0's encoder."""

    widths: tuple[Size, Size, Size, Size] = (32, 64, 160, 256)
    heads: tuple[Size, Size, Size, Size] = (1, 2, 5, 8)
    depths: tuple[Size, Size, Size, Size] = (2, 2, 2, 2)
    decoder_width: Size = 64
    lumen: bool = True  # background, wall and lumen; without it, binary plaque masks as in the paper
    close_up: Positive | None = None  # segment again, out to this many times the vessel's reach from the catheter
    close_up_scale: Positive = 0.93  # of `close_up`, at inference. On a tighter one, less plaque is taken for lumen
    reductions: tuple[Size, Size, Size, Size] = (8, 4, 2, 1)  # each level attends to its map shrunk this much
    expansions: tuple[Size, Size, Size, Size] = (4, 4, 4, 4)  # of each level's feed-forward layers
    # A pretrained one reads grey as three colours, normalised so, and has a softmax over its classes.
    pretrained: str | None = None
    revision: str | None = None
    adapter: bool = True
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[Positive, Positive, Positive] = IMAGENET_STD


class SamConfig(Settings, frozen=True):
    pretrained: str | None = "facebook/sam-vit-base"
    revision: str | None = None
    width: Size = 768
    heads: Size = 12
    layers: Size = 12
    window: Size = 14
    global_layers: tuple[Count, ...] = (2, 5, 8, 11)
    channels: Size = 256
    feed_forward: Count = 0  # 0 is four times the width
    adapter: bool = True


class QFormerConfig(Settings, frozen=True):
    """BLIP-2's size."""

    queries: Size = 32
    width: Size = 768
    heads: Size = 12
    layers: Size = 12
    cross_every: Size = 2
    rank: Size = 32  # of the prompt's injection
    dropout: Share = 0.1
    patches: bool = True  # the mixer also reads the pixels, since SAM's tokens keep little of their brightness
    feed_forward: Count = 0  # 0 is four times the width
    encoder_width: Count = 0  # of the image tokens that it reads. Where that is not SAM's, a linear map is learnt
    pretrained: str | None = None  # BLIP-2's, which normalises after each residual sum and not before
    revision: str | None = None
    adapter: bool = True


class LanguageConfig(Settings, frozen=True):
    pretrained: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    style: Literal["llama", "opt"] = "llama"
    vocabulary: Size = 49152
    width: Size = 576
    heads: Size = 9
    key_heads: Size = 3
    layers: Size = 30
    feed_forward: Size = 1536
    tied: bool = True  # the output layer is the embedding
    rope_theta: Positive = 100_000.0
    norm_epsilon: Positive = 1e-5
    stop_token: Count = 198  # a line break, as in BLIP-2: one comes before the caption, and one ends it
    max_tokens: Size = 96
    adapter: bool = True

    def __post_init__(self) -> None:
        if self.width % self.heads or self.heads % self.key_heads:
            raise ValueError("width must be a multiple of heads, and heads of key_heads")


class PlaqueConfig(Config, frozen=True, tag="plaquecap"):
    size: Size = 224
    segmenter: SegmenterConfig = SegmenterConfig()
    sam: SamConfig = SamConfig()
    qformer: QFormerConfig = QFormerConfig()
    decoder: LanguageConfig = LanguageConfig()

    def __post_init__(self) -> None:
        if self.size % 32:
            raise ValueError(f"size {self.size} must be a multiple of 32")
        if self.segmenter.close_up and not self.segmenter.lumen:
            raise ValueError("segmenter.close_up needs segmenter.lumen, since it is cut about the vessel")


def family_of(model: object) -> str:
    """Takes the `model` table of a recipe, a checkpoint or a manifest, and returns its family. The default is LUX."""
    return str(model.get("family", "lux")) if isinstance(model, dict) else "lux"
