"""The suitability gate: is this a frame that the model can judge? It holds statistics, never frames."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from .preprocess import View

GATE = "gate.safetensors"
MIN_TISSUE = 0.08  # of the frame; a field on a wide recorder's screen is about 0.3
MIN_SIDE = 64  # pixels across the field
MIN_SHARPNESS = 1.0  # where no gate is fitted, this still refuses a plain colour


@dataclass(frozen=True)
class Gate:
    """A Gaussian over the encoder's descriptors: its main axes, and one variance for all the others."""

    mean: np.ndarray  # (channels,)
    axes: np.ndarray  # (axes, channels), scaled so that whitening is x - (x @ axes.T) @ axes
    scale: np.ndarray  # (channels,)
    limits: np.ndarray  # the greatest distance, and the least sharpness

    @classmethod
    def read(cls, path: Path) -> "Gate":
        return cls(**{name: value.astype(np.float32) for name, value in load(path.read_bytes()).items()})

    def write(self, path: Path) -> None:
        arrays = {field.name: getattr(self, field.name).astype(np.float32) for field in fields(self)}
        path.write_bytes(save(arrays | {"axes": np.ascontiguousarray(self.axes, np.float16)}))

    def distance(self, descriptor: np.ndarray) -> float:
        """The Mahalanobis distance, up to a constant."""
        x = (descriptor - self.mean) * self.scale
        # einsum, not `@`: a BLAS call would leave threads spinning on the engine's cores.
        explained = np.square(np.einsum("ac,c->a", self.axes, x)).sum()
        return float(np.sqrt(max(np.square(x).sum() - explained, 0) / len(x)))


def refuse_view(view: View, gate: Gate | None) -> str | None:
    """Why a frame is unsuitable, where its pixels alone show it."""
    left, top, right, bottom = view.box
    if view.tissue < MIN_TISSUE:
        return "The frame shows too little that is coloured like mucosa in white light."
    if min(right - left, bottom - top) < MIN_SIDE:
        return f"The field is under {MIN_SIDE} pixels across."
    if view.sharpness < (gate.limits[1] if gate else MIN_SHARPNESS):
        return "The frame is too blurred or featureless to grade."
    return None


def refuse_descriptor(descriptor: np.ndarray, gate: Gate | None) -> str | None:
    if gate and gate.distance(descriptor) > gate.limits[0]:
        return "The frame is unlike the colonoscopy frames that this model was calibrated on."
    return None
