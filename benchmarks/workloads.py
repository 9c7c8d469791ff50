"""Batches, speculative decoding, video and a cold start."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from ..engine import Captioner, Frame
from ..engine.decoding.search import DecodingParams
from ..engine.frames import read_frame
from ..training.synthetic import synthetic_frame
from .latency import Work, caption_forced, interleave

BATCHES = (1, 4, 16)
_VIDEO_FRAMES, _COLD_RUNS = 300, 3


def throughput(engine: Captioner, work: Work, tokens: int, runs: int) -> dict[int, float]:
    """Frames a second from files, by how many are given at once. Drafts are off."""

    def batch(size: int) -> None:
        list(
            engine.caption_many([work.image] * size, min_tokens=tokens, max_tokens=tokens, drafts=False, mask=work.mask)
        )

    timings = interleave({size: partial(batch, size) for size in BATCHES}, runs, warm_up=1)
    return {size: round(1000 * size / timing.median_ms, 2) for size, timing in timings.items()}


def own_captions(engine: Captioner, eager: Captioner, sources: Sequence[Path | Frame]) -> dict[str, Any]:
    """Each frame once, to the end of its own caption. The peer decodes token by token."""
    turns = {"drafts_on": (engine, True), "drafts_off": (engine, False), "eager_pytorch": (eager, False)}

    def each(captioner: Captioner, drafts: bool) -> Callable[[], object]:
        frames = iter([sources[0], *sources])
        return lambda: captioner.caption(next(frames), drafts=drafts)

    timings = interleave({name: each(*turn) for name, turn in turns.items()}, len(sources), warm_up=1)
    pipeline, search = engine.pipeline, DecodingParams(engine.bundle.manifest.decoding.max_tokens, drafts=True)
    inputs = (pipeline.prepare(x if isinstance(x, Frame) else Frame(read_frame(x))) for x in sources)
    drafters = [
        p.drafter for model_input in inputs for p in pipeline.infer([model_input], search)[0].sequences if p.drafter
    ]
    accepted, drafted = sum(d.accepted for d in drafters), sum(d.drafted for d in drafters)
    speedup = round(timings["eager_pytorch"].median_ms / timings["drafts_on"].median_ms, 2)
    return {"frames": len(sources), **timings, "speedup": speedup, "acceptance": round(accepted / max(drafted, 1), 3)}


def wrong_drafts(engine: Captioner, work: Work, tokens: int, runs: int) -> float:
    """The time with a table whose every guess is wrong, over the time with drafts off."""
    pipeline = engine.pipeline
    words = int(pipeline.manifest.stages["step"].outputs["logits"].shape[2])
    kept = pipeline.table, pipeline.manifest
    pipeline.table = {(token,): words - 1 for token in range(words)}
    pipeline.manifest = msgspec.structs.replace(pipeline.manifest, template_captions=False)  # or they would be drafted
    timings = interleave({on: partial(caption_forced, engine, work, tokens, on) for on in (True, False)}, runs)
    pipeline.table, pipeline.manifest = kept
    return round(timings[True].median_ms / timings[False].median_ms, 3)


def video_rate(engine: Captioner, scratch: Path) -> float:
    """Frames a second, with full captions, from a moving 1080p H.264 recording."""
    import av

    path, family = scratch / "1080p.mp4", engine.bundle.manifest.family
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast"}, width=1920, height=1080, pix_fmt="yuv420p")
        for index in range(_VIDEO_FRAMES):
            pixels = synthetic_frame(family, index // 30).pixels
            turn = cv2.getRotationMatrix2D((len(pixels) / 2,) * 2, index, 1080 / len(pixels)).astype(float)
            turn[:, 2] += np.array([960, 540]) - len(pixels) / 2
            picture = av.VideoFrame.from_ndarray(cv2.warpAffine(pixels, turn, (1920, 1080)), "rgb24")  # type: ignore
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    started = time.perf_counter()
    captioned = sum(result.status == "ok" for result in engine.caption_many([path]))
    return round(captioned / (time.perf_counter() - started), 1)


def cold_start(bundle: Path, work: Work, threads: int) -> float:
    """Seconds from a new Python to its first caption, with the files in the system's cache."""
    script = (
        "import sys, lesioncap.engine as e; e.Captioner.load(sys.argv[1], 'cpu', int(sys.argv[2])).caption(sys.argv[3])"
    )
    command = [sys.executable, "-c", script, str(bundle), str(threads), str(work.image)]
    timing = interleave({"cold": partial(subprocess.run, command, check=True)}, _COLD_RUNS, warm_up=0)["cold"]
    return round(timing.median_ms / 1000, 2)
