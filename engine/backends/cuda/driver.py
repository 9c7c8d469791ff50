"""The CUDA driver, through cuda-python: the GPU, the one thread that uses it, and the lifetime of its resources.

A context, the handles of cuBLAS and cuDNN, a capture and ONNX Runtime's graphs all belong to a thread. So every
call to the GPU, for every model in the process, is made on one thread, and nothing can come between the start
and the end of a capture.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial, wraps
from queue import SimpleQueue
from typing import Any

from cuda.bindings import driver

from ...errors import DeviceError


def check(returned: tuple[Any, ...]) -> Any:
    """The value of a driver call, which follows its status. A failure raises `DeviceError`."""
    if returned[0] != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA cannot be used: the driver reports {returned[0].name}.")
    return returned[1] if len(returned) > 1 else None


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 75 for a T4
    driver_version: int
    context: Any  # the primary one, which TensorRT, ONNX Runtime and PyTorch use too


@cache
def current_gpu() -> Gpu:
    """The first visible GPU. CUDA_VISIBLE_DEVICES chooses which that is."""
    check(driver.cuInit(0))
    device, attribute = check(driver.cuDeviceGet(0)), driver.CUdevice_attribute
    major = check(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = check(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    name = check(driver.cuDeviceGetName(128, device)).partition(b"\0")[0].decode()
    context = check(driver.cuDevicePrimaryCtxRetain(device))
    return Gpu(name, 10 * major + minor, check(driver.cuDriverGetVersion()), context)


class GpuThread:
    """Runs work in the order given, with the GPU's context current.

    It is no `ThreadPoolExecutor`, since a finalizer may post to it at any moment and so must take no lock.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any] | None] | None] = SimpleQueue()
        self._process, context = os.getpid(), current_gpu().context
        self._thread = threading.Thread(target=self._serve, name="lesioncap-gpu", daemon=True)
        self._thread.start()
        atexit.register(self._stop)
        self.call(lambda: check(driver.cuCtxSetCurrent(context)))

    def call[T](self, work: Callable[[], T]) -> T:
        """Returns `work()`, or raises what it raised."""
        if threading.current_thread() is self._thread:
            return work()
        if os.getpid() != self._process or not self._thread.is_alive():
            raise DeviceError("CUDA cannot be used after a fork or at exit; start processes with `spawn`.")
        future: Future[T] = Future()
        self._queue.put((work, future))
        return future.result()

    def post(self, work: Callable[[], object]) -> None:
        """Queues work whose outcome nobody needs. It runs after the present call, even from this thread."""
        self._queue.put((work, None))

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Apart from the loop, so that no variable keeps a finished call's model alive."""
        if (entry := self._queue.get()) is None:
            return False
        work, future = entry[0], entry[1] or Future()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        return True

    def _stop(self) -> None:
        self._queue.put(None)
        self._thread.join()


_starting = threading.Lock()
_threads: list[GpuThread] = []


def gpu_thread() -> GpuThread:
    """The process's one GPU thread, which starts on first use."""
    if not _threads:
        with _starting:
            if not _threads:
                _threads.append(GpuThread())
    return _threads[0]


def on_gpu_thread[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function run on the GPU thread, whichever thread calls it."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return gpu_thread().call(partial(function, *args, **kwargs))

    return call


class Owned:
    """A resource that is released on the GPU thread after its last reference. At exit the driver does so itself."""

    def __init__(self, handle: Any, release: Callable[[Any], object]) -> None:
        self.handle = handle
        weakref.finalize(self, gpu_thread().post, partial(release, handle)).atexit = False
