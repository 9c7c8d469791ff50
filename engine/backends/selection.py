"""A device and a back end's name to a back end. A GPU that was asked for is used, or it is an error."""

from contextlib import suppress
from pathlib import Path

from ..bundle.manifest import Bundle
from ..bundle.store import DEFAULT_MODEL, REFERENCE_MODELS, cached_bundle, locate
from ..errors import DeviceError, InputError
from .base import Backend
from .cuda import require_cuda
from .cuda.engines import ENGINES, Target, engine_folder, import_runtime, installed_runtimes
from .onnxruntime import CUDA_PROVIDER, OrtBackend, check_installation, onnxruntime

DEVICES, BACKENDS = ("auto", "cpu", "cuda"), ("auto", "onnxruntime", "tensorrt")


def has_gpu() -> bool:
    """Whether there is a driver, a GPU and the packages that reach it."""
    try:
        _gpu()
    except DeviceError:
        return False
    return True


def wants_gpu(device: str, backend: str) -> bool:
    """Whether a GPU is demanded, rather than merely allowed."""
    if device not in DEVICES or backend not in BACKENDS:
        raise InputError(f"device is one of {DEVICES} and backend one of {BACKENDS}, not `{device}` and `{backend}`.")
    if (device, backend) == ("cpu", "tensorrt"):
        raise InputError("TensorRT runs on the cuda device, not on the cpu.")
    return device == "cuda" or backend == "tensorrt"


def gpu_can_run(bundle: Bundle, backend: str) -> bool:
    """For `auto`: there is a GPU, and either engines for it or ONNX Runtime's GPU package."""
    if bundle.manifest.precision == "int8" or not has_gpu():
        return False
    return has_ort_cuda() or (backend == "auto" and _engines(bundle) is not None)


def precision_for(model: str | Path, device: str, backend: str) -> str:
    """Which of a reference model's bundles to run: fp16 on a GPU, and int8 on a CPU."""
    if model not in REFERENCE_MODELS or device == "cpu":
        return "int8"
    if wants_gpu(device, backend):
        _gpu()
        return "fp16"
    half = locate(model, "fp16") if model == DEFAULT_MODEL else cached_bundle(str(model), "fp16")
    usable = has_gpu() and (has_ort_cuda() or (half.is_dir() and gpu_can_run(Bundle.open(half), backend)))
    return "fp16" if usable else "int8"


def open_backend(bundle: Bundle, device: str, backend: str, threads: int | None) -> tuple[Bundle, Backend]:
    """The back end, and the bundle that it runs: for TensorRT, the one that `build` made of this one."""
    check_installation()
    if threads is not None and not 1 <= threads <= 256:
        raise InputError(f"threads must be from 1 to 256, not {threads}.")
    if not (wants_gpu(device, backend) or (device == "auto" and gpu_can_run(bundle, backend))):
        return bundle, OrtBackend(bundle, threads)
    bundle.require_float()
    _gpu()
    if backend != "onnxruntime" and (built := _engines(bundle)):
        from .cuda.tensorrt import TensorRtBackend

        return built, TensorRtBackend(built)
    if backend == "tensorrt":
        raise DeviceError(f"{bundle.manifest.name} has no TensorRT engines for this GPU; run `lesioncap build` on it.")
    if not has_ort_cuda():
        raise DeviceError("CUDA needs engines from `lesioncap build`, or onnxruntime-gpu in place of onnxruntime.")
    from .cuda.onnxruntime import OrtCudaBackend

    return bundle, OrtCudaBackend(bundle)


def has_ort_cuda() -> bool:
    """Whether the installed ONNX Runtime is its GPU package."""
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def _gpu() -> tuple[str, int]:
    """The GPU's name and compute capability. Raises `DeviceError` if there is none."""
    require_cuda()
    from .cuda.driver import current_gpu

    return current_gpu().name, current_gpu().capability


def _engines(bundle: Bundle) -> Bundle | None:
    """The bundle itself if it holds engines; otherwise its fp16 engines for this GPU, from the cache."""
    if ENGINES in bundle.manifest.files:
        return bundle
    for name in installed_runtimes():
        with suppress(DeviceError):  # a runtime too old to use has no engines, and `build` says why
            folder = engine_folder(bundle, Target.of(import_runtime(name), *_gpu()), "fp16")
            if folder.is_dir():
                return Bundle.open(folder)
    return None
