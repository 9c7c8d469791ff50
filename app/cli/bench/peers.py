"""`bench`, for one model beside PyTorch and other runtimes."""

import json
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ....calibration.dataset import read_samples, select
from ....engine import Captioner, Frame, InputError
from ....engine.backends.onnxruntime import OrtBackend, default_threads
from ....engine.bundle.manifest import Bundle
from ....engine.frames import read_frame
from ....training.synthetic import synthetic_frame
from ...reporting.csv import write_rows
from .. import models
from ..commands import show
from ..extras import require

if TYPE_CHECKING:
    from ....benchmarks.latency import Work

_OWN_FRAMES = 24  # for the figures on a model's own captions
_TOKENS = 40


def compare_with_peers(args: Namespace) -> None:
    require("export", "A comparison with PyTorch")
    threads = args.threads[0] if args.threads else default_threads()
    args = Namespace(**vars(args) | {"model": args.models[0], "threads": threads, "tokens": args.tokens or _TOKENS})
    if args.peers and args.tokens <= 8:
        raise InputError("--peers needs more than 8 --tokens, since it takes the time of the first 8 off.")
    with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
        report = msgspec.to_builtins(_measure(args, Path(scratch)))
    print(json.dumps(report)) if args.json else _print(report)
    if args.csv:
        setup = {name: report[name] for name in ("model", "device", "threads", "tokens")}
        rows = [
            setup | {"runtime": name, "precision": precision} | report[name]
            for name, precision in report["precisions"].items()
        ]
        write_rows(args.csv, rows)
    if args.plot:
        from ....benchmarks.plot import draw

        draw(report, args.plot)


def _measure(args: Namespace, scratch: Path) -> dict[str, Any]:
    import torch

    from ....benchmarks.latency import Work, caption_forced, interleave, machine, peak_megabytes, synthetic_work
    from ....benchmarks.peers.compare import Comparison
    from ....benchmarks.peers.compiled import CompiledBackend
    from ....benchmarks.profile import precision_of, stage_times
    from ....models.backend import TorchBackend

    threads = args.threads
    torch.set_num_threads(threads)
    engine = models.load(args)
    manifest, device = engine.bundle.manifest, engine.backend.device
    network = models.load_torch(args.peer or args.model)[0].to(device)
    shape = network.stages().keys(), network.manifest_fields()["preprocessing"]
    if shape != (manifest.stages.keys(), manifest.preprocessing):
        raise InputError(f"{args.peer} is not the model that {args.model} was made from.")
    # The peers run the float stages, which an int8 bundle's golden cases and shapes do not describe.
    float_stages = {name: stage.spec for name, stage in network.stages().items()}
    as_float = Bundle(engine.bundle.folder, msgspec.structs.replace(manifest, stages=float_stages))
    contenders = {"engine": engine, "eager_pytorch": Captioner(as_float, TorchBackend(network), verify=False)}
    if args.peers:
        contenders["torch_compile"] = Captioner(as_float, CompiledBackend(network), verify=False)

    work = Work(args.image) if args.image else synthetic_work(manifest.family, scratch)
    timings = interleave({n: partial(caption_forced, c, work, args.tokens) for n, c in contenders.items()}, args.runs)
    report = {"model": manifest.name, "precision": manifest.precision, "device": device, "threads": threads}
    report |= {"tokens": args.tokens, "runs": args.runs, **timings}
    report["precisions"] = dict.fromkeys(contenders, network.precision) | {"engine": precision_of(engine)}
    report["speedup"] = round(timings["eager_pytorch"].median_ms / timings["engine"].median_ms, 2)
    report["peak_memory_mb"] = peak_megabytes(engine.bundle.folder, work, args.tokens, args.device, threads)
    if isinstance(engine.backend, OrtBackend):
        report["stages_ms"] = stage_times(engine.bundle, work, args.tokens, threads, args.runs)
    if args.peers and not engine.backend.asynchronous:
        source, frame = _float_bundle(args.peer or args.model, scratch), Frame(read_frame(work.image), mask=work.mask)
        eager = contenders["eager_pytorch"]
        comparison = Comparison(engine, eager, network, source, frame, args.tokens, threads, args.runs, scratch)
        report |= {"encoder": comparison.encoder(), "decoder": comparison.decoder()}
    if args.full or args.data:
        report |= _workloads(args, engine, contenders["eager_pytorch"], work, threads, scratch)
    return report | {"machine": machine()}


def _float_bundle(model: str, scratch: Path) -> Bundle:
    """Takes a name, a float bundle or a checkpoint."""
    if Path(model).is_file():
        return models.export(model, scratch / "fp32")
    return Bundle.open(models.resolve(model, "fp32"))


def _workloads(
    args: Namespace, engine: Captioner, eager: Captioner, work: "Work", threads: int, scratch: Path
) -> dict[str, Any]:
    from ....benchmarks import workloads

    report: dict[str, Any] = {}
    sources: list[Path | Frame] = [synthetic_frame(engine.bundle.manifest.family, n) for n in range(args.runs)]
    if args.data:
        from ....calibration.evaluation.evaluate import evaluate

        samples = select(read_samples(args.data), "test")
        sources = [sample.file for sample in samples[:: max(len(samples) // _OWN_FRAMES, 1)]]
        report["accuracy"] = {name: found.value for name, found in evaluate(engine, samples).metrics.items()}
    report["own_captions"] = workloads.own_captions(engine, eager, sources)
    if args.full:
        report["wrong_drafts_ratio"] = workloads.wrong_drafts(engine, work, args.tokens, 2 * args.runs)
        report["frames_per_s"] = workloads.throughput(engine, work, args.tokens, max(args.runs // 2, 1))
        report["video_1080p_frames_per_s"] = workloads.video_rate(engine, scratch)
        report["cold_start_s"] = workloads.cold_start(engine.bundle.folder, work, threads)
    return report


def _print(report: dict[str, Any]) -> None:
    print(f"{report['model']} {report['precision']} on {report['device']}, {report['threads']} threads")
    print(f"File to caption, {report['tokens']} tokens forced, no speculative decoding, over {report['runs']} runs")
    print(f"  {'ms':14}" + "".join(f"{name:>9}" for name in ("p50", "p95", "p99", "least", "most")) + "  precision")
    for name, precision in report["precisions"].items():
        times = "".join(f"{report[name][f'{x}_ms']:9.1f}" for x in ("median", "p95", "p99", "min", "max"))
        print(f"  {name:14}{times}  {precision}")
    told = ("model", "precision", "precisions", "device", "threads", "tokens", "runs", *report["precisions"])
    show({name: value for name, value in report.items() if name not in told})
    if "own_captions" in report:
        print("Template captions flatter speculative decoding: free text repeats itself less.")
