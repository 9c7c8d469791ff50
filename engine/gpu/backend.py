"""What the TensorRT and ONNX Runtime CUDA back ends share: a stream, buffers, copies and graph capture."""

import gc
from abc import abstractmethod
from functools import partial

import numpy as np

from ..backend import Backend, Run, capture_on_second_call
from ..bundle import Bundle
from .driver import DeviceArray, Owned, card, check, driver, pinned_like
from .fused import FusedGraph


class CudaBackend(Backend):
    device = "cuda"

    def __init__(self, bundle: Bundle, version: str) -> None:
        self.bundle, self.card, self.precision = bundle, card(), bundle.manifest.precision
        self.card.enter()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = Owned(check(driver.cuStreamCreate(flags)), driver.cuStreamDestroy)
        self.stream = int(self._stream.handle)
        self._staging: dict[tuple[int, tuple[int, ...], np.dtype], tuple[Owned, np.ndarray]] = {}
        self._uploading: set[int] = set()  # pinned buffers that the stream may still be reading
        self._fused = FusedGraph.of(self, bundle)
        self.identity = f"{self.name} {version} {self.card.name} {self.card.driver_version}"

    def allocate(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        self.card.enter()
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        array = DeviceArray(Owned(check(driver.cuMemAlloc(size)), driver.cuMemFree), 0, shape, np.dtype(dtype))
        check(driver.cuMemsetD8Async(array.data_ptr(), 0, size, self.stream))
        return array

    def write(self, buffer: DeviceArray, values: np.ndarray) -> None:
        host = self._host(buffer)
        if host.ctypes.data in self._uploading:
            self._wait()
        host[...] = values
        check(driver.cuMemcpyHtoDAsync(buffer.data_ptr(), host.ctypes.data, buffer.nbytes, self.stream))
        self._uploading.add(host.ctypes.data)

    def read(self, buffer: DeviceArray) -> np.ndarray:
        host = self._host(buffer)
        check(driver.cuMemcpyDtoHAsync(host.ctypes.data, buffer.data_ptr(), buffer.nbytes, self.stream))
        self._wait()
        return host.copy()

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        check(driver.cuMemcpyDtoDAsync(target.data_ptr(), source.data_ptr(), source.nbytes, self.stream))

    def bind(self, stage: str, inputs: dict[str, DeviceArray], outputs: dict[str, DeviceArray]) -> Run:
        self.card.enter()
        if stage == "graph" and self._fused:
            return self._fused.bind(inputs | outputs)
        return self.bind_network(stage, inputs, outputs)

    @abstractmethod
    def bind_network(self, stage: str, inputs: dict[str, DeviceArray], outputs: dict[str, DeviceArray]) -> Run: ...

    def current_stream(self) -> int:
        return self.stream

    def fuse(self, run: Run) -> Run:
        return capture_on_second_call(run, self._capture)

    def _capture(self, run: Run) -> Run:
        gc.collect()  # freeing device memory in the middle of a capture would void it
        self.card.enter()
        check(driver.cuStreamBeginCapture(self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            run()
        finally:
            ended = driver.cuStreamEndCapture(self.stream)
        graph = Owned(check(ended), driver.cuGraphDestroy)
        return partial(
            self._replay, Owned(check(driver.cuGraphInstantiate(graph.handle, 0)), driver.cuGraphExecDestroy)
        )

    def _replay(self, graph: Owned) -> None:
        self.card.enter()
        check(driver.cuGraphLaunch(graph.handle, self.stream))

    def _host(self, buffer: DeviceArray) -> np.ndarray:
        self.card.enter()
        key = (buffer.data_ptr(), buffer.shape, buffer.dtype)
        if key not in self._staging:
            self._staging[key] = pinned_like(buffer)
        return self._staging[key][1]

    def _wait(self) -> None:
        check(driver.cuStreamSynchronize(self.stream))
        self._uploading.clear()


def beams_of(stage: str, inputs: dict[str, DeviceArray]) -> int:
    """The decode step is specialised for each beam count, since a cache's length must be static."""
    return inputs["tokens"].shape[1] if stage == "step" else 1
