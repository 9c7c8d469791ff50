"""The `torch.compile` peer."""

from dataclasses import replace
from functools import partial

import torch

from ...engine.backends.base import Run
from ...models.backend import TorchBackend
from ...models.network import Network


class CompiledBackend(TorchBackend):
    def __init__(self, model: Network) -> None:
        super().__init__(model)
        # Its best settings: CUDA graphs on a GPU, and on a CPU weights that are folded and packed.
        best = {"triton.cudagraphs": True} if self.asynchronous else {"freezing": True}
        compiled = partial(torch.compile, options=best, dynamic=False)
        self.stages = {name: replace(stage, run=compiled(stage.run)) for name, stage in self.stages.items()}

    def bind(self, stage: str, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]) -> Run:
        for buffer in inputs.values():  # or it would copy the caches, and not capture a step that writes them
            torch._dynamo.mark_static_address(buffer)
        return super().bind(stage, inputs, outputs)
