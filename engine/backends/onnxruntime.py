"""The ONNX Runtime back end on the CPU, and the one place that imports ONNX Runtime."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

import numpy as np

from ..bundle.manifest import Bundle
from ..errors import DeviceError, ModelError
from ..machine import processor, usable_cores
from .base import GRAPH_STAGE, Backend, Buffer, Run

# ONNX Runtime reports to its makers unless this is set before it loads; its API's switch comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_ADVICE = "ONNX Runtime cannot load CUDA or cuDNN; install onnxruntime-gpu[cuda,cudnn]."
CHOSEN_THREADS = ContextVar[int | None]("threads", default=None)  # for a command that opens many sessions
_LIGHT_STAGES = (GRAPH_STAGE, "pick")  # too little work to pay for waking a thread
# A serialised graph, since the base install has no `onnx`: int32[4,16] y = MatMulInteger(uint8[4,64] a, int8[64,16] b)
_MATMUL = bytes.fromhex(
    "080a3a610a180a01610a0162120179220d4d61744d756c496e746567657212066d61746d756c5a130a0161120e0a0c080212080a0208040a"
    "0208405a130a0162120e0a0c080312080a0208400a02081062130a0179120e0a0c080612080a0208040a02081042040a001015"
)


def check_installation() -> None:
    """Raises `DeviceError` if ONNX Runtime's CPU and GPU packages are both installed."""
    found = {
        path.name.partition("-")[0] for path in Path(onnxruntime.__file__).parents[1].glob("onnxruntime*.dist-info")
    }
    if {"onnxruntime", "onnxruntime_gpu"} <= found:
        raise DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and they own the same files; "
            "run `pip uninstall onnxruntime onnxruntime-gpu`, then install one of them."
        )


def default_threads() -> int:
    """The cores that this process may use. A decode step is bound by memory, and gains nothing past 8."""
    return CHOSEN_THREADS.get() or min(usable_cores(), 8)


@cache
def saturates() -> bool:
    """Whether u8 x s8 products overflow 16 bits here, as on x86 with no VNNI of either width.

    Asking the kernel itself holds for any processor, and for an emulated one.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_MATMUL, options, ["CPUExecutionProvider"])
    (product,) = session.run(None, {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)})
    return bool((product != 64 * 255 * 127).any())


def open_session(
    model: Path,
    threads: int | None = None,
    provider: str = "CPUExecutionProvider",
    settings: dict[str, str] | None = None,
    sizes: dict[str, int] | None = None,
    may_saturate: bool = True,
) -> onnxruntime.InferenceSession:
    """Loads a graph on one provider, with its `settings`. `sizes` fixes axes by name.

    `may_saturate` is the manifest's `int8_may_saturate`.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised
    options.intra_op_num_threads = threads or default_threads()
    # Each stage has its own threads. They spin long enough to bridge two decode steps, and no longer,
    # or they would take the next stage's cores.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "400")
    # Without VNNI, u8 x s8 products can saturate. This makes them u8 x u8, which takes 1.4 times as long there.
    options.add_session_config_entry("session.x64quantprecision", "1" if may_saturate and saturates() else "0")
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    try:
        session = onnxruntime.InferenceSession(model, options, [provider], [settings or {}], enable_fallback=False)
    except Exception as error:  # its exceptions share no narrower base
        raise ModelError(f"ONNX Runtime cannot load {model}: {' '.join(str(error).split())}") from None
    if provider not in session.get_providers():  # it would run on the CPU without a word
        raise DeviceError(CUDA_ADVICE)
    return session


def bind_session(
    session: onnxruntime.InferenceSession,
    device: str,
    inputs: dict[str, Buffer],
    outputs: dict[str, Buffer],
    address: Callable[[Buffer], int],
) -> onnxruntime.IOBinding:
    """Binds a session's tensors to buffers on `device`. `address` gives a buffer's pointer."""
    binding = session.io_binding()
    for bind, buffers in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, buffer in buffers.items():
            bind(name, device, 0, buffer.dtype, buffer.shape, address(buffer))
    return binding


class OrtBackend(Backend):
    name, device = "onnxruntime", "cpu"

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        self.identity = f"onnxruntime {onnxruntime.__version__} {processor()} {saturates()}"
        self._opened_with = bundle, threads
        self.precision, stages = bundle.manifest.precision, bundle.manifest.stages
        self.overlaps = (threads or default_threads()) >= 4  # with fewer, either stage fills the cores
        opened = partial(open_session, may_saturate=bundle.manifest.int8_may_saturate)
        self.sessions = {
            name: opened(bundle.path(stage.file), 1 if name.endswith(_LIGHT_STAGES) else threads)
            for name, stage in stages.items()
        }

    def reopened(self) -> "OrtBackend":
        return OrtBackend(*self._opened_with)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return np.zeros(shape, dtype)

    def write(self, buffer: np.ndarray, values: np.ndarray) -> None:
        buffer[...] = values

    def read(self, buffer: np.ndarray) -> np.ndarray:
        return buffer.copy()

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        target[...] = source

    def bind(self, stage: str, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> Run:
        session = self.sessions[stage]
        binding = bind_session(session, "cpu", inputs, outputs, lambda buffer: buffer.ctypes.data)
        return lambda: session.run_with_iobinding(binding)
