"""Every field of a recipe, with its default. Those under `[model]` are in `models/config.py`."""

from ...engine.settings import Count, Positive, Settings, Share, Size
from ...models.config import Config
from ..augment import Augmentation


class Phase(Settings, frozen=True):
    epochs: Count = 0
    batch: Size = 16
    accumulate: Size = 1  # batches whose gradients are averaged for one step
    backbone_rate: float = 0.0  # 0 freezes the backbone and the grade head
    attention_rate: float = 0.0  # CBAM and the batch norms' gains
    head_rate: float = 0.0  # of the grade, the findings, the view and the lesion maps
    graph_rate: float = 0.0  # the fusion, GCN, attention gates and codes; the feature branch's CBAM and projection
    decoder_rate: float = 0.0  # the refiner's too
    segmenter_rate: float = 0.0
    qformer_rate: float = 0.0  # the prompt mixer's too
    simulated: Count = 0  # IVUS frames added to each epoch; for the refiner, the corrupted captions in one
    unseen: Count = 0  # more simulated frames for captions, new in each epoch. They skip SAM, which costs 20 times more
    frozen_epochs: Count = 0  # the stem, conv2_x and conv3_x wait this long
    average: Share = 0.0  # the phase ends with the mean of the weights over this last share of its steps
    label_smoothing: Share = 0.0  # of the caption loss
    batch_statistics: bool = False  # a pretrained backbone's batch norms learn new ones, which needs batches of 16
    sizes: tuple[Size, ...] = ()  # progressive resizing: a smaller input side for each of `grade`'s first epochs
    muon: bool = False  # Muon for the linear layers' weights, in place of AdamW
    frames: Count = 0  # an epoch draws this many of the training frames; 0 takes them all
    view_frames: Count = 0  # and at most this many of each unusable view; 0 takes them all
    variants: Size = 1  # captions written for each frame, where the data has none
    recomposed: Share = 0.0  # of those, the share whose grade, findings and positions are drawn at random
    token_dropout: Share = 0.0  # LUX's decoder reads only the other visual tokens, which saves time
    patience: Count = 0  # stop, and go back to the best epoch, after this many with no higher validation CIDEr


class PseudoRound(Phase, frozen=True):
    min_confidence: Share = 0.7  # the geometric mean of a caption's token probabilities
    min_cider: float = 0.5  # against the given captions of the same grade


class TeacherPhase(Phase, frozen=True):
    """A vision transformer learns the labels, and `grade` then also learns from it."""

    pretrained: str = "facebook/dinov2-small"
    revision: str | None = None
    size: Size = 224
    projection_rate: float = 2e-3  # in `grade`, of the map from the student's features to the teacher's


class LossWeights(Settings, frozen=True):
    alignment: float = 0.1  # beta
    localisation: float = 0.2  # gamma
    grade: float = 0.3  # delta; in grade pre-training it is 1
    findings: float = 2.0  # these two are relative to the grade's
    view: float = 0.4
    consistency: float = 0.0  # in `grade`: between a quarter of the frames and their copies after H.264
    balance: Share = 1.0  # a grade weighs its frequency to the power of minus this
    bce: float = 1.0  # PlaqueCap's eqs. 6 and 8
    dice: float = 1.0
    caption: float = 1.0


class Recipe[C: Config](Settings, frozen=True, kw_only=True):
    """A network and how to train it. A family that needs other phases or settings adds them in a subclass."""

    name: str
    notice: str = ""  # credit and terms, copied into the checkpoint and its bundles
    caveat: str = ""  # what readers must know of its labels; every record and report carries it. `--caveat` sets it
    seed: Count = 0
    validation: Share = 0.15  # of the training groups, where the data has no `validation` split
    phantoms: Share = 0.0  # synthetic frames added to each epoch, as a share of the real ones
    match_histogram: bool = False  # appendix A: to the training frames of MES 1 and 2
    match_prevalence: bool = (
        False  # at the end, shift the two diffuse findings' logits until they fit the data's shares
    )
    weight_decay: float = 0.01
    warmup: Share = 0.05
    clip: Positive = 1.0
    model: C
    augmentation: Augmentation = Augmentation()
    loss: LossWeights = LossWeights()
    teacher: TeacherPhase = TeacherPhase()
    grade: Phase = Phase()
    graph: Phase = Phase()
    caption: Phase = Phase()
    pseudo: PseudoRound = PseudoRound()
    refiner: Phase = Phase()
    segment: Phase = Phase()
    query: Phase = Phase()
