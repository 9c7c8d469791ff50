"""A bundle's tensors, allocated once, and its stages, bound once to each run of rows."""

from functools import partial

import numpy as np

from .backend import Backend, Buffer, Run
from .bundle import Manifest, TensorSpec


class Workspace:
    """Room for `batch` frames, each decoded with `beams` beams."""

    def __init__(self, backend: Backend, manifest: Manifest, batch: int, beams: int) -> None:
        self.backend, self.beams, self._stages = backend, beams, manifest.stages
        self.slots = beams * manifest.decoding.max_tokens
        self._sizes = {"batch": batch, "beams": beams, "slots": self.slots}
        self._specs: dict[str, TensorSpec] = {}
        for stage in reversed(manifest.stages.values()):  # the first stage to name a tensor gives its shape
            self._specs |= stage.inputs | stage.outputs
        self._buffers: dict[str, Buffer] = {}
        self._runs: dict[tuple[tuple[str, ...], range], Run] = {}

    def write(self, name: str, rows: range, values: np.ndarray | float) -> None:
        """Values are broadcast over the rows."""
        buffer = self.view(name, rows)
        self.backend.write(buffer, np.broadcast_to(np.asarray(values, self._specs[name].dtype), buffer.shape))

    def read(self, name: str, rows: range) -> np.ndarray:
        return self.backend.read(self.view(name, rows))

    def run(self, stages: tuple[str, ...], rows: range) -> None:
        if (stages, rows) not in self._runs:
            steps = [step for stage in stages for step in self._bind(stage, rows)]
            self._runs[stages, rows] = self.backend.fuse(partial(_in_turn, steps))
        self._runs[stages, rows]()

    def view(self, name: str, rows: range) -> Buffer:
        if name not in self._buffers:
            spec = self._specs[name]
            shape = tuple(self._sizes[size] if isinstance(size, str) else size for size in spec.shape)
            self._buffers[name] = self.backend.allocate(shape, spec.dtype)
        return self._buffers[name][rows.start : rows.stop]

    def _bind(self, name: str, rows: range) -> list[Run]:
        stage = self._stages[name]
        inputs = {tensor: self.view(tensor, rows) for tensor in stage.inputs}
        outputs, carries = {}, []
        for tensor in stage.outputs:
            fed = tensor.removeprefix("next_")
            outputs[tensor] = inputs[fed] if fed in stage.in_place else self.view(tensor, rows)
            if fed != tensor and fed not in stage.in_place:
                carries.append(partial(self.backend.copy, inputs[fed], outputs[tensor]))
        return [self.backend.bind(name, inputs, outputs), *carries]


def _in_turn(steps: list[Run]) -> None:
    for step in steps:
        step()
