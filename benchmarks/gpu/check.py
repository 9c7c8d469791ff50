"""Checks and times every installed GPU back end, offline, with each of its decode steps."""

import copy
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ...engine import Captioner, Frame
from ...engine.backends.base import Backend
from ...engine.backends.cuda.engines import installed_runtimes
from ...engine.backends.selection import has_ort_cuda, open_backend
from ...engine.bundle.manifest import Bundle
from ...engine.frames import read_frame
from ...export.engines import build_engines
from ...models.backend import TorchBackend
from ...models.network import Network
from ...training.recipes.reader import read_recipe
from ...training.synthetic import synthetic_frame
from ..latency import Work, machine, synthetic_work
from ..peers.compiled import CompiledBackend
from .parity import check_backend, check_graph_kernels
from .stand_ins import stand_in
from .timing import TOKENS, time_captions, time_parts

MODELS = ("lux-base", "dual-base", "plaquecap-base")
_COMPILED_MODEL = "lux-base"  # `torch.compile` takes minutes for each
_RUNS, _PEER_RUNS = 15, 5

Opener = Callable[[], tuple[Bundle, Backend]]
Report = dict[str, Any]


def gpu_check(budget: float, models: Iterable[str] = MODELS, compiled: bool = True) -> Report:
    """The report, whose `passed` says whether every back end is right and each model's best is within `budget` s."""
    from ...engine.backends.cuda.driver import current_gpu

    started, reports, skipped = time.perf_counter(), {}, _skipped()
    device, exported = "cpu" if "pytorch" in skipped else "cuda", not {"tensorrt", "onnxruntime"} <= set(skipped)
    for name in tqdm(list(models), "gpu-check", disable=None, leave=False):
        config = read_recipe(name).model
        family = config.family
        with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
            work = synthetic_work(family, Path(scratch))
            frames = [Frame(read_frame(work.image)), synthetic_frame(family, 1, 3)]
            model, bundle = stand_in(name, config, frames, Path(scratch) / "bundle", device, exported)
            backends = {
                n: o for n, o in _backends(model, bundle, Path(scratch) / "engines").items() if n not in skipped
            }
            peers: dict[str, type[TorchBackend]] = {} if "pytorch" in skipped else {"eager": TorchBackend}
            if peers and compiled and name == _COMPILED_MODEL:
                peers["torch.compile"] = CompiledBackend
            reports[name] = check_model(model, bundle, backends, peers, frames, work, budget)
    return {
        "passed": all(report["passed"] for report in reports.values()),
        "budget_s": budget,
        "graph_kernels_error": check_graph_kernels(read_recipe(_COMPILED_MODEL).model),
        "models": reports,
        "skipped": skipped,
        "machine": machine() | {"gpu": current_gpu().name, "capability": current_gpu().capability},
        "seconds": round(time.perf_counter() - started),
    }


def _skipped() -> dict[str, str]:
    """Why each back end that is left out is."""
    missing = {
        "tensorrt": (installed_runtimes(), "neither tensorrt nor tensorrt-rtx is installed"),
        "onnxruntime": (has_ort_cuda(), "onnxruntime-gpu is not installed"),
        "pytorch": (torch.cuda.is_available(), "this PyTorch has no CUDA, so there are no peers either"),
    }
    return {name: reason for name, (present, reason) in missing.items() if not present}


def _backends(model: Network, bundle: Bundle, engines: Path) -> dict[str, Opener]:
    from ...models.cuda_backend import TorchCudaBackend

    def tensorrt() -> tuple[Bundle, Backend]:
        built = build_engines(bundle, out=engines, effort=1)  # lower than `build`'s, to keep the check short
        return open_backend(built.bundle, "cuda", "tensorrt", None)

    return {
        "tensorrt": tensorrt,
        "onnxruntime": partial(open_backend, bundle, "cuda", "onnxruntime", None),
        "pytorch": lambda: (bundle, TorchCudaBackend(copy.deepcopy(model), bundle)),
    }


def check_model(
    model: Network,
    bundle: Bundle,
    backends: dict[str, Opener],
    peers: dict[str, type[TorchBackend]],
    frames: list[Frame],
    work: Work,
    budget: float,
) -> Report:
    """A model passes if every step of every back end is right, and the fastest is within the budget."""
    ours: dict[str, Report] = {}
    for name, opener in backends.items():
        try:
            built, backend = opener()
            # A stand-in has met no accuracy gate, so its int8 weights are held to the golden cases alone.
            for step in (*backend.steps, *(["fused-int8"] if "fused-fp16" in backend.steps[-1:] else [])):
                backend.use_step(step)
                ours[f"{name}, {step}"] = _check_step(Captioner(built, backend, verify=False), model, frames, work)
        except Exception as error:  # whatever a GPU library raises is this check's finding
            ours[name] = {"error": f"{type(error).__name__}: {error}"}
    theirs = {}
    for name, peer in peers.items():
        with Captioner(bundle, peer(model), verify=False) as captioner:
            theirs[name] = time_captions(captioner, work, _PEER_RUNS)

    timed = [report for report in ours.values() if "error" not in report]
    for report in timed:
        report["speedup_over"] = {name: round(x["forced_ms"] / report["forced_ms"], 2) for name, x in theirs.items()}
    best = min((report["forced_ms"] for report in timed), default=None)
    within = best is not None and best <= 1000 * budget
    summary = {"passed": within and len(timed) == len(ours), "within_budget": within, "best_ms": best}
    return summary | {"forced_tokens": TOKENS, "fused_step": _count_step(bundle), "backends": ours, "peers": theirs}


def _count_step(bundle: Bundle) -> Report | None:
    """The launches and bytes of the first decoder's fused step, if the kernels serve it."""
    from ...engine.backends.cuda.decode_step import decode_kernels

    if (kernels := decode_kernels(bundle.manifest, "")) is None:
        return None
    launches = kernels.launches(1, 1, bundle.manifest.decoding.slots(1), greedy=True)
    sizes = {"fp16_bytes": kernels.step_bytes(), "int8_bytes": replace(kernels, int8=True).step_bytes()}
    return {"launches": len(launches), **sizes}


def _check_step(captioner: Captioner, model: Network, frames: list[Frame], work: Work) -> Report:
    with captioner:
        report: Report = {"golden_cases": captioner.verify()}
        report |= check_backend(captioner.pipeline, model, [frame.pixels for frame in frames])
        return report | time_captions(captioner, work, _RUNS) | time_parts(captioner, work, _PEER_RUNS)
