"""What is quantized in a stage, and what calibration measured: the content of calibration.json."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from ...engine.settings import Settings


@dataclass(frozen=True)
class TextEncoder:
    module: str
    tokens: str  # the stage's input that it reads, padded with zeros


@dataclass(frozen=True)
class VisualTokens:
    """Cross-attention's first keys, which a `memory` stage reads as its input `visual`."""

    module: str  # the matmuls that make their K/V
    # Takes a function from a weight's name to its values. Returns rows that span the differences between the tokens.
    span: Callable[[Callable[[str], np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class QuantizedModules:
    """The PyTorch modules of one stage that are quantized, by path. In a path, `*` stands for any one name."""

    backbone: str | None = None  # a ResNet. Its stem, blocks and CBAMs are parts, which can each stay in float
    matmuls: tuple[str, ...] = ()  # each is a part too. A matmul belongs to the first that it lies in
    per_channel: tuple[str, ...] = ()  # those within `matmuls` that read many rows; the rest are blockwise
    embedding: str | None = None  # its table is stored as fp16
    text_encoder: TextEncoder | None = None  # its matmuls skip the padding
    visual_tokens: VisualTokens | None = None  # where the model has a `fusion_rank`, attention works at that rank


def decode_step(decoder: str) -> QuantizedModules:
    """Returns the modules of a decoder's step: each layer, the output layer (the decoder itself) and the embedding."""
    return QuantizedModules(matmuls=(f"{decoder}.layers.*", decoder), embedding=f"{decoder}.embedding")


class Agreement(Settings, frozen=True, omit_defaults=True):
    """The shares on which the CPU's int8 form agrees with fp32."""

    frames: int
    grade: float | None
    next_token: float  # given fp32's tokens and stage inputs, past the forced prefix
    caption: float
    dice: float | None = None  # in place of the grade, where the first stage segments
    findings: float | None = None  # all of a frame's, with each frame's error paired with every frame's margins


class SymmetricConfig(Settings, frozen=True):
    """How the symmetric int8 backbone, which TensorRT takes, fared at the accuracy gate."""

    passed: bool
    frames: int
    agreement: float  # by the family's metric, as counted
    expected_agreement: float  # with each frame's error paired with every frame's margin
    required: float  # of both
    float_parts: tuple[str, ...]
    logit_offsets: tuple[float, ...]
    finding_offsets: tuple[float, ...] = ()


class QuantizationConfig(Settings, frozen=True):
    """A float bundle that carries this becomes int8 with no data."""

    ranges: dict[str, tuple[float, float]]  # of the ResNets' activations, by value name
    means: dict[str, list[float]]  # of each channel of the maps that convolutions read
    peaks: dict[str, list[float]]  # of the same channels
    float_parts: tuple[str, ...] = ()  # left unquantized in the CPU form
    logit_offsets: tuple[float, ...] = ()  # cancel the mean shift that the CPU form gives the grades
    finding_offsets: tuple[float, ...] = ()  # and the findings
    agreement: Agreement | None = None
    int4_step: bool = msgspec.field(default=False, name="narrow_step")  # the decode step's weights are int4
    symmetric: SymmetricConfig | None = None  # measured only for a bundle that stays in float

    @classmethod
    def read(cls, path: Path) -> "QuantizationConfig":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.encode(self))
