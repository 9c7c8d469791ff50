"""The `bench` command."""

import json
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import msgspec
from PIL import Image

from ..engine import Captioner, InputError
from ..engine.ort import default_threads, onnxruntime
from ..engine.store import EXPORTED_MODELS
from . import models
from .extras import require


def bench(args: Namespace) -> int:
    require("export", "bench")
    import torch

    from ..benchmarks.latency import caption_forced, interleave, machine, peak_megabytes
    from ..models.backend import TorchBackend

    threads = args.threads or default_threads()
    torch.set_num_threads(threads)
    engine = models.load(args)
    manifest, device = engine.bundle.manifest, engine.backend.device
    if manifest.precision == "int8" and args.model not in EXPORTED_MODELS and not args.peer:
        raise InputError("An int8 bundle holds no float weights for PyTorch; name its fp32 bundle with --peer.")
    network = models.load_torch(args.peer or args.model)[0].to(device)
    if network.stages().keys() != manifest.stages.keys() or network.config.preprocessing != manifest.preprocessing:
        raise InputError(f"{args.peer} is not the model that {args.model} was made from.")
    eager = Captioner(engine.bundle, TorchBackend(network.stages(), device))

    with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
        image = args.image or Path(scratch) / "synthetic.jpg"
        if not args.image:
            Image.fromarray(models.phantoms([2])[0]).resize((720, 576)).save(image, quality=92)
        contenders = {"engine": engine, "eager_pytorch": eager}
        timings = interleave({name: partial(caption_forced, c, image, args.tokens) for name, c in contenders.items()}, args.runs)
        memory = peak_megabytes(engine.bundle.folder, image, args.tokens, args.device, threads)

    speedup = round(timings["eager_pytorch"].median_ms / timings["engine"].median_ms, 2)
    setup = {"model": manifest.name, "precision": manifest.precision, "device": device, "threads": threads}
    hardware = machine() | {"onnxruntime": onnxruntime.__version__}
    if args.json:
        figures = {"tokens": args.tokens, "runs": args.runs, **timings, "speedup": speedup, "peak_memory_mb": memory}
        print(json.dumps(msgspec.to_builtins(setup | figures | {"machine": hardware})))
        return 0
    print(f"{manifest.name} {manifest.precision} on {device}, {threads} threads: file to caption, {args.tokens} tokens forced")
    for name, timing in timings.items():
        print(f"  {name:14}{timing.median_ms:8.1f} ms  (median of {args.runs}; {timing.min_ms:.1f} to {timing.max_ms:.1f})")
    print(f"  speed-up      {speedup:8.2f} x\n  peak memory   {memory:8.0f} MB  (the engine, in a process of its own)")
    print("  " + ", ".join(f"{name} {value}" for name, value in hardware.items()))
    return 0
