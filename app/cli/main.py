"""The command line's grammar, and the one place where an error becomes a sentence and an exit code."""

import io
import os
import sys
import warnings
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from itertools import chain
from keyword import iskeyword
from pathlib import Path
from typing import Any

from .. import values

DEFAULT_MODEL_HELP = "a reference model's name or a bundle's folder (default: lux-mini)"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, or in the process's own arguments, and returns its exit code."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # PyTorch then asks for huge pages, which saves a third of a training step on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    warnings.filterwarnings("ignore", module=r"PIL\.")  # of odd metadata, which changes no result
    from ...engine.errors import LesioncapError
    from ...engine.machine import cpu_quota

    if quota := cpu_quota():  # PyTorch would start a thread for each of the host's cores
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))
    try:
        _choose_model(args)
        module = import_module(f".{args.module}", __package__)
        run_command = getattr(module, f"{args.command}_" if iskeyword(args.command) else args.command)
        return int(run_command(args))
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (LesioncapError, OSError) as error:
        print(f"lesioncap: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lesioncap: interrupted.", file=sys.stderr)
        return 130


def _choose_model(args: Namespace) -> None:
    """Refuses a model's name that is ambiguous, and fills in the command's default where none was typed."""
    from ...engine.bundle.store import check_name

    for option in ("model", "against", "peer"):
        check_name(getattr(args, option, None))
    for model in getattr(args, "models", ()):
        check_name(model)
    if getattr(args, "model", "") is None:
        args.model = "lux-mini"


class _Join(Action):
    """Makes one list of `--batch 1,4 8 --batch 16`, with each value once."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, lists: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, list(dict.fromkeys(chain(getattr(namespace, self.dest), *lists))))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lesioncap", description="Captions medical frames, and ties the words to regions.")
    parser.add_argument("--version", action="version", version=version("lesioncap"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> ArgumentParser:
        """Adds a command, which the function `name` of this package's `module` runs."""
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(module=module)
        return sub

    def model(sub: ArgumentParser) -> None:
        """Adds the model, which may be named by --model or by position."""
        sub.add_argument("--model", help=DEFAULT_MODEL_HELP)
        sub.add_argument("model", nargs="?", default=SUPPRESS, metavar="MODEL", help="the same as --model")

    def threads(sub: ArgumentParser) -> None:
        sub.add_argument("--threads", type=values.threads, help="CPU threads (default: the usable cores)")

    def device(sub: ArgumentParser) -> None:
        sub.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: auto")
        backends = ("auto", "onnxruntime", "tensorrt", "pytorch")
        sub.add_argument("--backend", choices=backends, default="auto", help="default: auto")

    def runtime(sub: ArgumentParser) -> None:
        device(sub)
        sub.add_argument("--threads", type=values.positive, help="CPU threads (default: the usable cores, up to 8)")

    def output(sub: ArgumentParser, what: str) -> None:
        sub.add_argument("--out", type=Path, required=True, metavar=what.upper(), help=f"the {what} to write")
        sub.add_argument("--overwrite", action="store_true", help=f"replace a {what} that is already there")

    def data(sub: ArgumentParser, split: str | None = None, required: bool = True) -> None:
        sub.add_argument(
            "--data", type=Path, required=required, metavar="DIR", help="labels.csv and images, or class folders"
        )
        if split:
            sub.add_argument("--split", help=f"a split's name, or `all` (default: {split}, if the data has splits)")

    def as_json(sub: ArgumentParser) -> None:
        sub.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")

    def captioning(sub: ArgumentParser) -> None:
        sub.add_argument("--model", help=DEFAULT_MODEL_HELP)
        sub.add_argument("--beams", type=values.positive, help="1 is greedy search (default: 1)")
        sub.add_argument("--min-tokens", type=int, default=0)
        sub.add_argument("--max-tokens", type=values.positive)
        sub.add_argument("--no-drafts", dest="drafts", action="store_false", help="decode token by token")
        sub.add_argument(
            "--mm-per-pixel", type=values.amount, metavar="X", help="the scale, in place of the file's own"
        )
        about = "a video's YUV matrix, in place of its own (default: its tag, or else by its size)"
        sub.add_argument("--colour-matrix", choices=("bt601", "bt709", "bt2020"), help=about)
        about = "what you have seen, for a dual-branch model; repeat it for more"
        sub.add_argument(
            "--finding", type=values.finding, action="append", default=[], metavar="NAME=VALUE", help=about
        )
        as_json(sub)
        runtime(sub)

    sub = command("demo", "caption", "Caption synthetic frames and write their report.")
    sub.add_argument("--out", type=Path, default=Path("lesioncap-demo"), metavar="DIR", help="default: %(default)s")
    model(sub)
    runtime(sub)

    sub = command("caption", "caption", "Caption images, DICOM files, videos and folders of them.")
    sub.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="an image, DICOM file, video or folder")
    about = "also write records, overlays and reports here; run it again to continue after an interruption"
    sub.add_argument("--out", type=Path, metavar="DIR", help=about)
    sub.add_argument(
        "--every", type=values.every, metavar="N|Ns", help="one frame in N, or one every N seconds, as 0.5s"
    )
    about = "the most overlays of one recording, spread along it; 0 draws none at all (default: 200)"
    sub.add_argument("--overlays", type=values.overlays, default=200, metavar="N|all", help=about)
    sub.add_argument("--mask", type=Path, metavar="FILE", help="one IVUS frame's mask, in place of the segmenter's")
    spread = sub.add_mutually_exclusive_group()
    spread.add_argument("--cluster", metavar="ADDRESS", help="a Dask scheduler whose workers see the same files")
    spread.add_argument("--workers", type=values.positive, metavar="N", help="start N Dask workers on this machine")
    captioning(sub)

    sub = command("serve", "serve", "Caption over HTTP: a JSON API, the Open Inference Protocol and a page.")
    sub.add_argument("--model", help=DEFAULT_MODEL_HELP)
    sub.add_argument("--host", default="127.0.0.1", help="any but loopback needs LESIONCAP_TOKEN (default: 127.0.0.1)")
    sub.add_argument("--port", type=values.port, default=8000, help="0 takes a free one (default: 8000)")
    about = "a name by which clients reach the server; repeat it for more"
    sub.add_argument("--allow-host", action="append", default=[], metavar="NAME", help=about)
    for name, default, about in (
        ("--queue", 64, "requests held at once, running or waiting"),
        ("--max-megabytes", 256, "of an upload"),
        ("--max-frames", 10_000, "in an upload"),
        ("--timeout", 900, "seconds for a whole request"),
    ):
        sub.add_argument(name, type=values.positive, default=default, metavar="N", help=f"{about} (default: {default})")
    runtime(sub)

    sub = command("live", "live", "Caption the newest frame of a camera, a stream, or a file played in real time.")
    about = "a camera's number such as 0, an rtsp:// address, a video, a DICOM cine, or - for standard input"
    sub.add_argument("source", metavar="SOURCE", help=about)
    sub.add_argument("--view", action="store_true", help="serve a full-screen page on this machine")
    sub.add_argument("--port", type=values.port, default=8000, help="the page's; 0 takes a free one (default: 8000)")
    sub.add_argument("--out", type=Path, metavar="DIR", help="also write records, overlays and reports here")
    about = "the most overlays, one every 10 seconds, besides those of kept frames (default: 200)"
    sub.add_argument("--overlays", type=values.overlays, default=200, metavar="N|all", help=about)
    sub.add_argument("--seconds", type=values.amount, help="stop after this long (default: at the end, or on Ctrl-C)")
    captioning(sub)

    sub = command("train", "commands", "Train from a recipe. Run it again to continue after an interruption.")
    sub.add_argument("recipe", metavar="RECIPE", help="a built-in recipe, such as lux-mini, or a TOML file")
    sub.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    about = "train this checkpoint further; repeat it to start from the mean of several"
    sub.add_argument("--start", type=Path, action="append", metavar="CHECKPOINT", help=about)
    sub.add_argument("--caveat", metavar="TEXT", help="a sentence on its labels, for every record and report")
    data(sub, required=False)
    threads(sub)
    output(sub, "checkpoint")

    sub = command("import", "commands", "Make a checkpoint, and its recipe, of parts that were trained elsewhere.")
    about = "a folder, a file of weights or a hub name: a ResNet, T5, SegFormer, SAM, BLIP-2, OPT or Llama"
    sub.add_argument("parts", nargs="+", metavar="PART", help=about)
    sub.add_argument("--family", choices=("lux", "dual", "plaquecap"), help="default: lux or plaquecap, by the parts")
    sub.add_argument("--size", type=values.positive, help="the input's side in pixels (default: 512, or 224 for IVUS)")
    output(sub, "checkpoint")

    sub = command("simulate", "commands", "Write a data folder of simulated IVUS frames, with masks and captions.")
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    sub.add_argument("--frames", type=values.positive, default=400, help="default: 400")
    sub.add_argument("--plaques", type=int, choices=range(4), help="in every frame (default: a mix)")
    sub.add_argument("--seed", type=values.positive, default=10_000, help="of the first frame (default: 10000)")

    sub = command("export", "commands", "Make a float bundle, checked against PyTorch stage by stage.")
    sub.add_argument(
        "model",
        metavar="NAME|CHECKPOINT",
        help="a reference model, a checkpoint, a .resume file or a float bundle",
    )
    sub.add_argument("--precision", choices=("fp32", "fp16"), default="fp32", help="fp16 is for GPUs (default: fp32)")
    sub.add_argument("--compact", action="store_true", help="store an fp32 bundle's weights as float16")
    threads(sub)
    output(sub, "bundle")

    sub = command("calibrate", "commands", "Fit the suitability check and make an int8 bundle that agrees with fp32.")
    sub.add_argument("model", metavar="BUNDLE", help="an fp32 bundle, or a reference model")
    sub.add_argument("--frames", type=values.positive, default=400, help="the most frames to use (default: 400)")
    about = "a higher one lets the suitability check pass frames further out of distribution (default: 2.1)"
    sub.add_argument("--gate-margin", type=float, default=2.1, help=about)
    sub.add_argument("--no-int4", dest="int4", action="store_false", help="keep 8-bit weights in the decode step")
    about = "write an fp32 bundle with the suitability check and the quantization config, for `build`"
    sub.add_argument("--keep-float", action="store_true", help=about)
    data(sub, "train")
    threads(sub)
    output(sub, "bundle")

    sub = command("build", "commands", "Build TensorRT engines for this machine's GPU, or for a named one.")
    sub.add_argument("model", metavar="BUNDLE", help="a float bundle, or a reference model")
    about = "a name such as t4, a100 or l4, or a compute capability such as sm89 or 8.9 (default: this machine's GPU)"
    sub.add_argument("--gpu", metavar="NAME|CAPABILITY", help=about)
    about = "int8 is for the backbone alone, and needs a bundle from `calibrate --keep-float` (default: fp16)"
    sub.add_argument("--precision", choices=("fp16", "int8"), default="fp16", help=about)
    sub.add_argument("--beams", type=values.positive, nargs="+", default=[], help="beam counts to build for, besides 1")
    sub.add_argument("--out", type=Path, metavar="DIR", help="default: the engine cache")
    sub.add_argument("--overwrite", action="store_true", help="replace engines that are already in --out")

    sub = command("sdk", "sdk", "Build the C library for this environment, with its header and examples.")
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    sub.add_argument("--overwrite", action="store_true", help="replace the files of an SDK that is already there")

    sub = command("verify", "commands", "Check a bundle's files and replay its golden cases on this machine.")
    model(sub)
    runtime(sub)

    sub = command("info", "commands", "Describe a bundle.")
    model(sub)
    as_json(sub)

    sub = command("evaluate", "evaluate", "Measure a model on labelled data, with bootstrap intervals.")
    sub.add_argument("--beams", type=values.positive, help="1 is greedy search (default: 1)")
    model(sub)
    data(sub, "test")
    about = "only the frames with this value in labels.csv; repeat it for more"
    sub.add_argument("--where", action="append", default=[], metavar="COLUMN=VALUE", help=about)
    sub.add_argument("--against", metavar="MODEL", help="also give each metric's difference from this model's, paired")
    about = "also measure how a thumbnail, a third of the exposure and H.264 change the grades"
    sub.add_argument("--robustness", action="store_true", help=about)
    sub.add_argument(
        "--out", type=Path, metavar="FILE", help="write each frame's labels and record here, as JSON lines"
    )
    sub.add_argument("--overwrite", action="store_true", help="replace that file if it is already there")
    as_json(sub)
    runtime(sub)

    sub = command("bench", "bench", "Time a model beside eager PyTorch, or size a deployment.")
    about = "a reference model or a bundle; name several to see them side by side (default: lux-base)"
    sub.add_argument("--model", dest="models", nargs="+", action="extend", default=[], metavar="MODEL", help=about)
    sub.add_argument("--peer", metavar="BUNDLE|CHECKPOINT", help="for an int8 bundle, the float model it came from")
    sub.add_argument("--image", type=Path, help="the frame to time (default: a synthetic 720 x 576 JPEG)")
    about = "tokens forced (default: 40 beside PyTorch, and each model's own captions in sizing)"
    sub.add_argument("--tokens", type=values.positive, help=about)
    sub.add_argument("--runs", type=values.positive, default=10, help="timed runs of each (default: 10)")
    sub.add_argument("--peers", action="store_true", help="also time other runtimes on the same model")
    sub.add_argument("--full", action="store_true", help="run the whole benchmark, which takes much longer")
    sub.add_argument("--plot", type=Path, metavar="FILE", help="also draw the timings to this file")
    sub.add_argument("--csv", type=Path, metavar="FILE", help="also write the timings to this file")
    sub.add_argument("--overwrite", action="store_true", help="replace that file if it is already there")
    data(sub, required=False)
    sub.add_argument("--gpu-check", action="store_true", help="check and time every GPU path, offline; prints JSON")
    sub.add_argument(
        "--budget", type=float, default=1.45, help="seconds an image that --gpu-check allows (default: 1.45)"
    )
    as_json(sub)
    device(sub)
    group = sub.add_argument_group("sizing a deployment")
    for name, item, about in (
        ("--threads", values.threads, "CPU threads, such as 1,2,4 (default: the usable cores, up to 8)"),
        ("--batch", values.batch, "frames given at once, such as 1,4,16 (default: 1)"),
        ("--rate", values.rate, "requests a second that arrive at the server, such as 5,10,20"),
    ):
        listed = values.list_of(item)
        group.add_argument(name, type=listed, nargs="+", action=_Join, default=[], metavar="N,N", help=about)
    group.add_argument("--seconds", type=values.amount, default=10, help="for each --rate (default: 10)")
    about = "your own images, DICOM files, videos or folders of them (default: those of --data, or synthetic ones)"
    group.add_argument("--frames", type=Path, nargs="+", action="extend", default=[], metavar="INPUT", help=about)
    return parser
