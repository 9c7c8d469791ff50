"""The `bench` command: one model beside its peers, a table for sizing a deployment, or the GPU check."""

import json
from argparse import Namespace

from ....engine import InputError
from ....engine.backends.cuda import require_cuda
from ....engine.bundle.manifest import Bundle
from ....engine.bundle.store import REFERENCE_MODELS, locate
from ..extras import installed, require
from .peers import compare_with_peers
from .sizing import size_deployment

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".svg", ".pdf", ".eps")


def bench(args: Namespace) -> int:
    if args.gpu_check:
        require("export", "--gpu-check")
        return _gpu_check(args.budget)
    args.models = list(dict.fromkeys(args.models)) or ["lux-base"]
    for option, extra in (("plot", "bench"), ("data", "evaluate"), ("rate", "serve")):
        if getattr(args, option):
            require(extra, f"--{option}")
    _check_outputs(args)
    if _is_sizing(args):
        size_deployment(args)
    else:
        compare_with_peers(args)
    return 0


def _check_outputs(args: Namespace) -> None:
    """Refuses, before the slow part, a file that could not be written, or a table that is already there."""
    for path in filter(None, (args.csv, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path} must be a file in a folder that exists.")
    if args.plot and args.plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot takes a file that ends in one of {', '.join(_PICTURES)}.")
    if args.csv and args.csv.exists() and not args.overwrite:
        raise InputError(f"{args.csv} exists; choose another --csv, or add --overwrite to replace it.")


def _is_sizing(args: Namespace) -> bool:
    """Whether the options ask for a table of the engine alone, and not for one model beside its peers."""
    beside_peers = args.peer or args.peers or args.full
    if len(args.models) > 1 or len(args.threads) > 1 or args.batch or args.rate or args.frames:
        if beside_peers:
            raise InputError(
                "--peer, --peers and --full time one model on one thread count, with no --batch, --rate or --frames."
            )
        if args.backend == "pytorch":
            raise InputError("A deployment is sized with the onnxruntime or the tensorrt back end.")
        return True
    (model,) = args.models
    has_float_weights = model in REFERENCE_MODELS or Bundle.open(locate(model)).manifest.precision != "int8"
    if not (has_float_weights or args.peer) and beside_peers:
        raise InputError("An int8 bundle holds no float weights for PyTorch; name its fp32 bundle with --peer.")
    return not (beside_peers or args.backend == "pytorch" or (has_float_weights and installed("export")))


def _gpu_check(budget: float) -> int:
    require_cuda()
    from ....benchmarks.gpu.check import gpu_check

    report = gpu_check(budget)
    print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1
