"""The C library's overhead and memory: `python -m lesioncap.benchmarks.interfaces.library`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from ...engine import Captioner, PixelBuffer
from ...engine.bundle.store import DEFAULT_MODEL
from ...training.synthetic import synthetic_frame

_SCENES, _SAMPLES = 16, 10
Ask = Callable[[str], float]


@contextmanager
def _host(model: str, threads: int, frames: np.ndarray) -> Iterator[tuple[Ask, psutil.Process]]:
    """Builds the library and library.cpp, and yields the function that gives that program a command."""
    with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
        sdk, program, raw = (Path(scratch, name) for name in ("sdk", "host", "frames"))
        subprocess.run([sys.executable, "-m", "lesioncap.app", "sdk", "--out", sdk], check=True, capture_output=True)
        linking = [f"-I{sdk}/include", f"{sdk}/lib/liblesioncap.so", f"-Wl,-rpath,{sdk}/lib"]
        subprocess.run(["c++", "-O2", Path(__file__).with_suffix(".cpp"), *linking, "-o", program], check=True)
        frames.tofile(raw)
        command = map(str, (program, model, threads, raw, frames.shape[2], frames.shape[1]))
        with subprocess.Popen(list(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:

            def ask(line: str) -> float:
                assert host.stdin and host.stdout
                print(line, file=host.stdin, flush=True)
                return float(host.stdout.readline())

            yield ask, psutil.Process(host.pid)


def overhead(ask: Ask, captioner: Captioner, frames: np.ndarray, runs: int) -> dict[str, float]:
    """The two take turns on the same frames, and the figure is the median of their differences."""
    pairs = []
    for run in range(runs):
        frame, began = frames[run % len(frames)], time.perf_counter()
        captioner.caption(PixelBuffer(frame, frame.shape[1], frame.shape[0], "rgb"))
        pairs.append((1000 * (time.perf_counter() - began), ask(f"caption {run % len(frames)}")))
    python, c = map(median, zip(*pairs, strict=True))
    return {"python_ms": round(python, 3), "c_ms": round(c, 3), "more_ms": round(median(b - a for a, b in pairs), 3)}


def resident_mb(process: psutil.Process, step: Callable[[int], object], steps: int) -> list[int]:
    """The process's memory after each tenth of the steps."""
    samples = []
    for done in range(1, steps + 1):
        step(done)
        if done * _SAMPLES // steps > (done - 1) * _SAMPLES // steps:
            samples.append(round(process.memory_info().rss / 1e6))
    return samples


def measure(model: str, threads: int, runs: int, count: int, opens: int) -> dict[str, Any]:
    with Captioner.load(model, "cpu", threads or None) as captioner:
        family = captioner.bundle.manifest.family
        frames = np.array([synthetic_frame(family, index).pixels for index in range(_SCENES)])
        with _host(model, threads, frames) as (ask, process):
            found: dict[str, Any] = {"first_open_ms": round(ask("open"))}
            found["call"] = overhead(ask, captioner, frames, runs) if runs else None
            found["mb_over_frames"] = resident_mb(process, lambda done: ask(f"draw {done % _SCENES}"), count)
            found["mb_over_opens"] = resident_mb(process, lambda _: [*map(ask, ("close", "open", "caption 0"))], opens)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    for name, default in (("--threads", 0), ("--runs", 400), ("--frames", 20_000), ("--opens", 50)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    print(json.dumps(measure(args.model, args.threads, args.runs, args.frames, args.opens), indent=1))
