"""How closely one precision of a model follows another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.golden import follow
from ..engine.lux import MAX_BATCH, LuxPipeline, Reading
from ..engine.preprocess import View
from ..engine.search import Search


@dataclass(frozen=True)
class Match:
    share: float  # of decisions that are the same
    error: float  # ranks causes where the share is too coarse
    expected: float = 1.0  # the share if each frame's error met each frame's margin: it owes less to luck
    offsets: tuple[float, ...] = ()  # added to the tested logits first


def read_all(pipeline: LuxPipeline, views: Sequence[View]) -> list[Reading]:
    search = Search(pipeline.manifest.decoding.max_tokens)
    batches = (views[start : start + MAX_BATCH] for start in range(0, len(views), MAX_BATCH))
    return [reading for batch in batches for reading in pipeline.read(batch, search)]


class Reference:
    """The fp32 model's answers on some frames, and the inputs of its `memory` stage."""

    def __init__(self, pipeline: LuxPipeline, views: Sequence[View]) -> None:
        self.views = views
        self.readings: list[Reading] = []
        self.inputs: list[dict[str, np.ndarray]] = []
        names = pipeline.manifest.stages["memory"].inputs
        for start in range(0, len(views), MAX_BATCH):
            readings = read_all(pipeline, views[start : start + MAX_BATCH])
            self.readings += readings
            rows = (range(row, row + 1) for row in range(len(readings)))
            self.inputs += [{name: pipeline.workspace().read(name, row) for name in names} for row in rows]

    def grades(self, tested: LuxPipeline, frames: int | None = None) -> Match:
        workspace = tested.workspace()
        logits = [
            workspace.read("grade_logits", tested.encode([v], workspace, ("encoder",))) for v in self.views[:frames]
        ]
        theirs = np.stack([reading.grade_logits for reading in self.readings[:frames]])
        errors = np.concatenate(logits) - theirs
        errors -= errors.mean(1, keepdims=True)
        offsets = -np.median(errors, 0)
        errors += offsets
        kept = (theirs[:, None] + errors).argmax(2) == theirs.argmax(1)[:, None]
        return Match(
            float(kept.diagonal().mean()), float(np.abs(errors).mean()), float(kept.mean()), tuple(offsets.tolist())
        )

    def tokens(self, tested: LuxPipeline, frames: int | None = None) -> Match:
        """Next-token choices, given the reference's tokens and stage inputs. The forced prefix is no choice."""
        workspace, row = tested.workspace(), range(1)
        same, errors = [], []
        for reading, inputs in zip(self.readings[:frames], self.inputs, strict=False):
            for name, values in inputs.items():
                workspace.write(name, row, values)
            workspace.run(("memory",), row)
            tokens, prefix = reading.decoded.tokens, workspace.read("prefix", row)[0]
            for scores, token, forced in zip(follow(tested, tokens), tokens, prefix >= 0, strict=False):
                if not forced:
                    same.append(scores.argmax() == token)
                    errors.append(-scores[token])
        return Match(float(np.mean(same)), float(np.mean(errors)))

    def captions(self, tested: LuxPipeline) -> float:
        pairs = zip(read_all(tested, self.views), self.readings, strict=True)
        return float(np.mean([ours.decoded.tokens == theirs.decoded.tokens for ours, theirs in pairs]))
