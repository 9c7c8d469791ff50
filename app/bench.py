"""The `bench` command."""

import json
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import msgspec

from ..engine import Captioner, InputError
from ..engine.gpu import require_cuda
from ..engine.ort import default_threads
from ..engine.store import EXPORTED_MODELS
from . import models
from .extras import require


def bench(args: Namespace) -> int:
    require("export", "bench")
    return _gpu_check(args.budget) if args.gpu_check else _latency(args)


def _gpu_check(budget: float) -> int:
    require_cuda()
    from ..benchmarks.gpu_check import gpu_check

    report = gpu_check(budget)
    print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1


def _latency(args: Namespace) -> int:
    import torch

    from ..benchmarks.latency import Work, caption_forced, interleave, machine, peak_megabytes, synthetic_work
    from ..models.backend import TorchBackend

    threads = args.threads or default_threads()
    torch.set_num_threads(threads)
    engine = models.load(args)
    manifest, device = engine.bundle.manifest, engine.backend.device
    if manifest.precision == "int8" and args.model not in EXPORTED_MODELS and not args.peer:
        raise InputError("An int8 bundle holds no float weights for PyTorch; name its fp32 bundle with --peer.")
    network = models.load_torch(args.peer or args.model)[0].to(device)
    if (
        network.stages().keys() != manifest.stages.keys()
        or network.manifest_fields()["preprocessing"] != manifest.preprocessing
    ):
        raise InputError(f"{args.peer} is not the model that {args.model} was made from.")
    eager = Captioner(engine.bundle, TorchBackend(network))

    with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
        image = Work(args.image) if args.image else synthetic_work(manifest.family, Path(scratch))
        contenders = {"engine": engine, "eager_pytorch": eager}
        timings = interleave(
            {name: partial(caption_forced, c, image, args.tokens) for name, c in contenders.items()}, args.runs
        )
        memory = peak_megabytes(engine.bundle.folder, image, args.tokens, args.device, threads)

    speedup = round(timings["eager_pytorch"].median_ms / timings["engine"].median_ms, 2)
    setup = {"model": manifest.name, "precision": manifest.precision, "device": device, "threads": threads}
    hardware = machine()
    if args.json:
        figures = {"tokens": args.tokens, "runs": args.runs, **timings, "speedup": speedup, "peak_memory_mb": memory}
        print(json.dumps(msgspec.to_builtins(setup | figures | {"machine": hardware})))
        return 0
    print(f"{manifest.name} {manifest.precision} on {device}, {threads} threads")
    print(f"File to caption, {args.tokens} tokens forced: the median of {args.runs} runs, and their range")
    for name, timing in timings.items():
        print(f"  {name:14}{timing.median_ms:8.1f} ms  ({timing.min_ms:.1f} to {timing.max_ms:.1f})")
    print(f"  speed-up      {speedup:8.2f} x\n  peak memory   {memory:8.0f} MB  (the engine, in a process of its own)")
    print("  " + ", ".join(f"{name} {value}" for name, value in hardware.items()))
    return 0
