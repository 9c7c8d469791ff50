"""The PyTorch back end: the stages that are exported, run as they were written."""

from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from ..engine import Captioner
from ..engine.backends.base import Backend, Run
from ..engine.backends.cuda import require_cuda
from ..engine.bundle.manifest import FORMAT, Bundle, Manifest
from ..engine.bundle.store import locate
from ..engine.errors import DeviceError, InputError
from ..engine.families.registry import PIPELINES
from ..engine.machine import processor
from ..engine.runtime.pipeline import Pipeline
from .binding import bind_stage
from .checkpoint import Header, load_bundle
from .network import Network


class TorchBackend(Backend):
    """Plain eager PyTorch, on the device that holds the model."""

    name = "pytorch"

    def __init__(self, model: Network) -> None:
        self.stages, self.device, self.precision = model.stages(), model.device.type, model.precision
        self.asynchronous = self.device == "cuda"
        hardware = torch.cuda.get_device_name() if self.asynchronous else processor()
        self.identity = f"{type(self).__name__} {torch.__version__} {self.precision} {hardware}"

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def write(self, buffer: Tensor, values: np.ndarray) -> None:
        host = torch.from_numpy(values.copy())
        buffer.copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)

    def read(self, buffer: Tensor) -> np.ndarray:
        return torch.empty(buffer.shape, dtype=buffer.dtype, pin_memory=buffer.is_cuda).copy_(buffer).numpy().copy()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def bind(self, stage: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Run:
        return bind_stage(self.stages[stage], inputs, outputs, self.asynchronous and self.precision == "fp32")


def torch_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"device is auto, cpu or cuda, not `{name}`.")
    if name == "cuda" and not torch.cuda.is_available():
        raise DeviceError("PyTorch finds no usable CUDA device; install its CUDA build, or use the cpu device.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def torch_captioner(model: str | Path, device: str = "auto") -> Captioner:
    """`Captioner.load` with PyTorch as the back end, for a float bundle."""
    if torch_device(device).type == "cpu":
        bundle = Bundle.open(locate(model, "fp32"))
        return Captioner(bundle, TorchBackend(load_bundle(bundle)[0]))
    require_cuda()
    from .cuda_backend import TorchCudaBackend

    bundle = Bundle.open(locate(model, "fp16"))
    return Captioner(bundle, TorchCudaBackend(load_bundle(bundle)[0], bundle))


def torch_pipeline(model: Network, header: Header) -> Pipeline:
    """The whole pipeline over a model that is in memory. Its manifest lists no files."""
    config = msgspec.to_builtins(model.config)
    manifest = Manifest(
        format=FORMAT,
        name=header.name,
        family=config["family"],
        precision=model.precision,
        region_kind=header.region_kind,
        stages={name: stage.spec for name, stage in model.stages().items()},
        model=config,
        provenance=header.provenance,
        template_captions=header.template_captions,
        caveat=header.caveat,
        **model.manifest_fields(),
    )
    return PIPELINES[manifest.family](manifest, model.tokenizer, TorchBackend(model))
