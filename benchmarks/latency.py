"""File to caption, beside the same model in eager PyTorch with a KV cache, interleaved in one run."""

import multiprocessing
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..engine import Captioner, InputError
from ..engine.backends.onnxruntime import onnxruntime
from ..training.families import TRAINING_FAMILIES

_SETTLE = 0.05  # seconds for the other runtime's idle threads to stop spinning


@dataclass(frozen=True)
class Timing:
    median_ms: float
    min_ms: float
    max_ms: float
    p95_ms: float
    p99_ms: float


def interleave(contenders: dict[Any, Callable[[], object]], runs: int, warm_up: int = 2) -> dict[Any, Timing]:
    """Taking turns, each contender meets the same drift in the machine's speed."""
    seconds: dict[Any, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + runs):
        for name, run in contenders.items():
            time.sleep(_SETTLE)
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    spread = {name: 1000 * np.percentile(values[warm_up:], (50, 0, 100, 95, 99)) for name, values in seconds.items()}
    return {name: Timing(*ms.round(2).tolist()) for name, ms in spread.items()}


@dataclass(frozen=True)
class Work:
    image: Path
    mask: Path | None = None  # holds PlaqueCap to one plaque; the segmenter still runs


def synthetic_work(family: str, folder: Path) -> Work:
    """The family's benchmark frame as a JPEG in `folder`, with its mask if it has one."""
    entry = TRAINING_FAMILIES[family]
    frame = entry.benchmark_frame() if entry.benchmark_frame else entry.synthetic_frame(0, None)
    Image.fromarray(frame.pixels).save(folder / "synthetic.jpg", quality=92)
    if frame.mask is None:
        return Work(folder / "synthetic.jpg")
    Image.fromarray(np.asarray(frame.mask)).save(folder / "mask.png")
    return Work(folder / "synthetic.jpg", folder / "mask.png")


def caption_forced(captioner: Captioner, work: Work, tokens: int, drafts: bool = False) -> None:
    result = captioner.caption(work.image, min_tokens=tokens, max_tokens=tokens, drafts=drafts, mask=work.mask)
    if result.status != "ok" or not result.token_ids:
        raise InputError(f"{work.image} cannot be timed: {result.reason or 'it shows no plaque to caption.'}")


def peak_megabytes(bundle: Path, work: Work, tokens: int, device: str, threads: int | None) -> float:
    """The peak resident memory of a fresh process that loads the bundle and captions, without PyTorch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_megabytes, bundle, work, tokens, device, threads).result()


def _peak_megabytes(bundle: Path, work: Work, tokens: int, device: str, threads: int | None) -> float:
    captioner = Captioner.load(bundle, device, threads)
    for _ in range(3):
        caption_forced(captioner, work, tokens)
    return peak_resident_megabytes()


def peak_resident_megabytes() -> int:
    """This process's own, since it began."""
    if sys.platform == "linux":  # getrusage would report the parent's peak, which survives fork and exec
        return round(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6)
    import psutil

    memory = psutil.Process().memory_info()
    return round(getattr(memory, "peak_wset", memory.rss) / 1e6)


def machine() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return {
        "cpu": names[0].partition(": ")[2] if names else platform.processor(),
        "python": platform.python_version(),
        "onnxruntime": onnxruntime.__version__,
        **{name: version(name) for name in ("lesioncap", "torch", "ctranslate2") if find_spec(name)},
    }
