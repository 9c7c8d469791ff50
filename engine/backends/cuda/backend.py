"""What every CUDA back end shares: two streams, the fused kernels and graph capture."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ....kernels.launch import source_digest
from ...bundle.manifest import Bundle
from ..base import GPU_ROWS, GRAPH_STAGE, STAGE_STEP, Backend, Run
from .decode_step import FUSED_INT8, FusedStep, fused_steps
from .driver import Owned, check, current_gpu, driver, gpu_thread, on_gpu_thread
from .graph_stage import FusedGraph
from .stream import DeviceArray, KernelSequence, Stream

Tensors = dict[str, DeviceArray]


class CudaBackend(Backend):
    """A subclass supplies the runtime that executes the exported stages."""

    device, rows, encode_rows = "cuda", GPU_ROWS, GPU_ROWS
    overlaps, asynchronous, buckets = True, True, (1, 2, 4, GPU_ROWS)

    @on_gpu_thread
    def __init__(self, bundle: Bundle, version: str) -> None:
        self.bundle, self.precision = bundle, bundle.manifest.precision
        self.identity = f"{self.name} {version} {current_gpu().name} {current_gpu().driver_version} {source_digest()}"
        self.stream, self._side_stream = Stream(), Stream()
        self._side_stages: set[str] = set()
        untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._events = [Owned(check(driver.cuEventCreate(untimed)), driver.cuEventDestroy) for _ in range(2)]
        self._runtime_objects = self.stream.own([], self.release)
        self.steps = (STAGE_STEP, *fused_steps(bundle))
        self._fused: dict[str, FusedGraph | FusedStep] = {}
        if graph := FusedGraph.of(self.stream, bundle):
            self._fused[GRAPH_STAGE] = graph

    @abstractmethod
    def bind_network(self, stage: str, inputs: Tensors, outputs: Tensors) -> Run:
        """A function that queues the exported stage on `stream_of(stage)`. Both run on the GPU thread."""

    def capture_network(self, run: Run) -> Run:
        """`capture`, for work that includes exported stages and has been run once."""
        return self.stream.capture(run)

    def keep[T](self, runtime_object: T) -> T:
        """Holds one of the runtime's objects for the back end's lifetime, so that it is never freed in a capture."""
        self._runtime_objects.handle.append(runtime_object)
        return runtime_object

    @staticmethod
    def release(runtime_objects: list[Any]) -> None:
        """Frees what was kept, the newest first."""
        while runtime_objects:
            runtime_objects.pop()

    def stream_of(self, stage: str) -> int:
        return (self._side_stream if stage in self._side_stages else self.stream).handle

    def allocate(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return self.stream.allocate(shape, dtype)

    def write(self, buffer: DeviceArray, values: np.ndarray) -> None:
        self.stream.write(buffer, values)

    def read(self, buffer: DeviceArray) -> np.ndarray:
        return self.stream.read([buffer])[0]

    def read_many(self, buffers: Sequence[DeviceArray]) -> list[np.ndarray]:
        return self.stream.read(buffers)

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        self.stream.copy(target, source)

    @on_gpu_thread
    def bind(self, stage: str, inputs: Tensors, outputs: Tensors) -> Run:
        if fused := self._fused.get(stage):
            return fused.bind(inputs | outputs)
        return partial(_run_network, self.bind_network(stage, inputs, outputs), inputs | outputs)

    def bind_side(self, stage: str, inputs: Tensors, outputs: Tensors) -> Run:
        self._side_stages.add(stage)
        return _OnSideStream(self, self.bind(stage, inputs, outputs))

    @on_gpu_thread
    def capture(self, run: Run) -> Run:
        run()  # libraries load their kernels and make their handles on a first run, which a capture forbids
        return self.stream.capture(run) if isinstance(run, KernelSequence) else self.capture_network(run)

    def use_step(self, step: str) -> None:
        if step == self.step:
            return
        self.step, self._fused = STAGE_STEP, {name: fused for name, fused in self._fused.items() if name == GRAPH_STAGE}
        if step != STAGE_STEP:
            fused = {name: FusedStep(self.stream, self.bundle, name, step) for name in self.bundle.manifest.decoders}
            self._fused |= {f"{name}{stage}": fused[name] for name in fused for stage in ("step", "greedy")}
            self.step = step

    def concurrently(self, side: Run, main: Run) -> Run:
        assert isinstance(side, _OnSideStream)
        return partial(self.fork, side.run, main)

    @on_gpu_thread
    def fork(self, side: Run, main: Run | None = None) -> None:
        """Events order the two streams, and are captured with them as a graph's edges."""
        forked, joined = (event.handle for event in self._events)
        check(driver.cuEventRecord(forked, self.stream.handle))
        check(driver.cuStreamWaitEvent(self._side_stream.handle, forked, 0))
        side()
        check(driver.cuEventRecord(joined, self._side_stream.handle))
        if main:
            main()
        check(driver.cuStreamWaitEvent(self.stream.handle, joined, 0))

    @staticmethod
    def call[T](work: Callable[[], T]) -> T:
        return gpu_thread().call(work)

    @property
    def step_precision(self) -> str:
        return "int8" if self.step == FUSED_INT8 else self.precision

    def describe(self) -> dict[str, str]:
        return super().describe() | {"step": self.step}


@on_gpu_thread
def _run_network(run: Run, buffers: Tensors) -> None:
    """`buffers` is passed along to keep them alive, since a runtime holds only their addresses."""
    run()


@dataclass(frozen=True)
class _OnSideStream:
    """The stage that runs on the second stream. Run alone, it is joined at once."""

    backend: CudaBackend
    run: Run

    def __call__(self) -> None:
        self.backend.fork(self.run)
