"""The LUX pipeline: its stages in order, and their outputs as results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from .backend import Backend
from .bundle import Manifest
from .errors import ModelError
from .formatter import format_caption
from .preprocess import View
from .regions import outline
from .result import Grade, Region, Token
from .search import Decoded, Search, check_finite, decode, log_softmax
from .workspace import Workspace

POSITIONS = (
    *("upper left", "upper part", "upper right"),
    *("left part", "centre", "right part"),
    *("lower left", "lower part", "lower right"),
)
FRAME_STAGES = ("encoder", "graph", "memory")
MAX_BATCH = 8


def grade_prefix(label: str) -> str:
    """Every caption is made to start with the head's grade, so the two cannot disagree."""
    return f"MES {label}:"


@dataclass(frozen=True)
class Reading:
    """The stages' outputs for one frame."""

    grade_logits: np.ndarray
    heat: np.ndarray
    descriptor: np.ndarray
    mass: np.ndarray
    owner: np.ndarray
    zone: np.ndarray
    decoded: Decoded

    @property
    def probabilities(self) -> np.ndarray:
        return np.exp(log_softmax(self.grade_logits))


class LuxPipeline:
    """Not safe across threads: it owns the buffers."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, backend: Backend) -> None:
        self.manifest, self.tokenizer, self.backend = manifest, tokenizer, backend
        self._workspaces: dict[int, Workspace] = {}

    def workspace(self, beams: int = 1) -> Workspace:
        if beams not in self._workspaces:  # greedy search's is kept, and the latest other one
            self._workspaces = {count: kept for count, kept in self._workspaces.items() if 1 in (count, beams)}
            self._workspaces[beams] = Workspace(self.backend, self.manifest, MAX_BATCH, beams)
        return self._workspaces[beams]

    def encode(self, views: Sequence[View], workspace: Workspace, stages: tuple[str, ...] = FRAME_STAGES) -> range:
        """Runs all that comes before the first token, and returns the rows used."""
        rows = range(len(views))
        workspace.write("image", rows, np.stack([view.image for view in views]))
        workspace.write("field", rows, np.stack([view.field.ravel() for view in views]))
        # On a CPU one frame already fills the cores, and several at once only spill the caches.
        for part in [range(row, row + 1) for row in rows] if self.backend.device == "cpu" else [rows]:
            workspace.run(stages, part)
        return rows

    def read(self, views: Sequence[View], search: Search) -> list[Reading]:
        """Up to MAX_BATCH frames through every stage."""
        workspace = self.workspace(search.beams)
        rows = self.encode(views, workspace)
        try:
            decoded = decode(workspace, rows, search)
            names = ("grade_logits", "heat", "descriptor", "mass", "owner", "zone")
            outputs = [workspace.read(name, rows) for name in names]
            check_finite(outputs[0])
        except ModelError:
            self._workspaces.clear()  # a NaN left in the cache would pass through any mask
            raise
        return [Reading(*row) for row in zip(*outputs, decoded, strict=True)]

    def describe(self, view: View, reading: Reading) -> dict[str, Any]:
        """A reading as the fields of a `Result`."""
        labels, shape = self.manifest.labels, view.field.shape
        label = labels[int(reading.grade_logits.argmax())]
        probabilities = dict(zip(labels, reading.probabilities.astype(float).round(6).tolist(), strict=True))
        # A normalised map peaks somewhere even on healthy mucosa.
        kind: Literal["evidence", "lesion"] = "evidence" if label.startswith("0") else self.manifest.region_kind
        regions = [
            Region(
                kind,
                *outline(reading.owner.reshape(shape) == index, view.box),
                POSITIONS[reading.zone[index]],
                round(float(reading.mass[index] / reading.mass.sum()), 4),
            )
            for index in np.flatnonzero(reading.mass > 0)
        ]
        stream = DecodeStream(skip_special_tokens=True)
        pieces = [
            Token(stream.step(self.tokenizer, token) or "", region if regions else None)
            for token, region in zip(reading.decoded.tokens, reading.decoded.regions, strict=True)
        ]
        words = format_caption(pieces, label)
        return {
            "caption": "".join(word.text for word in words),
            "grade": Grade(label, probabilities),
            "regions": regions,
            "tokens": words,
            "token_ids": reading.decoded.tokens,
            "heat": reading.heat.reshape(shape),
        }
