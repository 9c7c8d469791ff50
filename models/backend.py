"""The PyTorch back end: the stages that are exported, run as they were written."""

from collections.abc import Mapping

import msgspec
import numpy as np
import torch
from torch import Tensor

from ..engine.backend import Backend, Run
from ..engine.bundle import FORMAT, Decoding, Manifest
from ..engine.lux import LuxPipeline
from ..engine.machine import processor
from .checkpoint import Header
from .lux import Lux
from .stages import Stage


class TorchBackend(Backend):
    name = "pytorch"

    def __init__(self, stages: Mapping[str, Stage], device: str = "cpu") -> None:
        self.stages, self.device = stages, device
        self.identity = f"pytorch {torch.__version__} {processor()}"

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def write(self, buffer: Tensor, values: np.ndarray) -> None:
        buffer.copy_(torch.from_numpy(values.copy()))

    def read(self, buffer: Tensor) -> np.ndarray:
        return buffer.to("cpu", copy=True).numpy()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def bind(self, stage: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Run:
        definition = self.stages[stage]
        arguments = [inputs[name] for name in definition.spec.inputs]
        targets = [outputs[name] for name in definition.spec.outputs]

        @torch.inference_mode()
        def run() -> None:
            for target, value in zip(targets, definition.run(*arguments), strict=True):
                if value is not target:
                    target.copy_(value)

        return run


def torch_pipeline(model: Lux, header: Header) -> LuxPipeline:
    """The whole pipeline over a model that is in memory. Its manifest lists no files."""
    config, stages = model.config, model.stages()
    manifest = Manifest(
        format=FORMAT,
        name=header.name,
        family="lux",
        precision=model.precision,
        labels=config.labels,
        region_kind=header.region_kind,
        preprocessing=config.preprocessing,
        decoding=Decoding(config.decoder.max_tokens),
        stages={name: stage.spec for name, stage in stages.items()},
        model=msgspec.to_builtins(config),
        provenance=header.provenance,
    )
    return LuxPipeline(manifest, model.tokenizer, TorchBackend(stages, model.prefixes.device.type))
