"""The server's overhead, throughput, overload and memory, on loopback: `python -m lesioncap.benchmarks.serving`."""

import argparse
import asyncio
import json
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import psutil

from ..engine import Captioner, Result
from ..engine.bundle.store import DEFAULT_MODEL
from ..training.synthetic import synthetic_frame
from .interfaces.client import Reply, Served, connected, served

CLIENTS, QUEUE, OVERLOAD = 16, 32, 4
_SCENES = 32


async def _post_all(server: Served, files: Iterable[bytes], clients: int) -> list[Reply]:
    """In the files' order. Each client sends its next as soon as it has an answer."""
    waiting, replies = enumerate(files), dict[int, Reply]()

    async def client() -> None:
        async with connected(server) as connection:
            for index, file in waiting:
                replies[index] = await connection.post(file)

    await asyncio.gather(*(client() for _ in range(clients)))
    return [replies[index] for index in range(len(replies))]


class Frames:
    """JPEGs that all differ: a few scenes, each cropped to ever other sizes."""

    def __init__(self, family: str, scenes: int) -> None:
        self._scenes = [synthetic_frame(family, index).pixels[..., ::-1].copy() for index in range(scenes)]

    def __call__(self, count: int, start: int = 0) -> Iterator[bytes]:
        for index in range(start, start + count):
            crop, scene = divmod(index, len(self._scenes))
            pixels = self._scenes[scene][crop % 32 :, crop // 32 % 32 :]
            yield cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90 - crop // 1024 % 40])[1].tobytes()


async def latency(server: Served, captioner: Captioner, files: list[bytes]) -> dict[str, Any]:
    """The two take turns, so that a change in the machine's load meets both."""
    inside, outside = [], []
    async with connected(server) as connection:
        for file in files:
            began = time.perf_counter()
            captioner.caption(file)
            inside.append(1000 * (time.perf_counter() - began))
            await asyncio.sleep(0.002)  # until the other engine's threads have stopped spinning
            outside.append((await connection.post(file)).ms)
            await asyncio.sleep(0.002)
    base, overhead = statistics.median(inside), statistics.median(b - a for a, b in zip(inside, outside, strict=True))
    times = {"in_process_ms": base, "served_ms": statistics.median(outside), "overhead_ms": overhead}
    return times | {"holds": overhead <= max(3, base / 10)}


async def throughput(server: Served, captioner: Captioner, files: list[bytes], rounds: int) -> dict[str, Any]:
    inside, outside, own = [], [], 0
    for _ in range(rounds):
        began = time.perf_counter()
        results = list(captioner.caption_many(files))
        between = time.perf_counter()
        replies = await _post_all(server, files, CLIENTS)
        inside.append(len(files) / (between - began))
        outside.append(len(files) / (time.perf_counter() - between))
        own += sum(map(_is_own, replies, results))
    many, serving, own_share = statistics.median(inside), statistics.median(outside), own / rounds / len(files)
    rates = {"caption_many_per_s": many, "served_per_s": serving, "ratio": serving / many, "own_results": own_share}
    return rates | {"clients": CLIENTS, "holds": serving >= 0.9 * many and own_share == 1}


def _is_own(reply: Reply, result: Result) -> bool:
    """By what the frame's own stages give, since in int8 a batch's size may flip a word."""
    record, expected = json.loads(reply.body), result.to_dict()
    boxes = [[region["box"] for region in one.get("regions", ())] for one in (record, expected)]
    return all(record.get(name) == expected[name] for name in ("status", "field", "grade")) and boxes[0] == boxes[1]


async def overload(server: Served, files: list[bytes]) -> dict[str, Any]:
    async def one(index: int) -> Reply:
        return (await _post_all(server, [files[index % len(files)]], 1))[0]

    replies = await asyncio.wait_for(asyncio.gather(*map(one, range(OVERLOAD * QUEUE))), 600)
    statuses, refused = Counter(reply.status for reply in replies), [r.ms for r in replies if r.status == 503]
    slowest = max(refused, default=None)
    holds = set(statuses) == {200, 503} and max(refused) < 1000 and (await one(0)).status == 200
    return {"queue": QUEUE, "statuses": statuses, "slowest_refusal_ms": slowest, "holds": holds}


async def memory(server: Served, frames: Frames, count: int) -> dict[str, Any]:
    """The resident size after a tenth as many frames, and then after each tenth of them."""
    tenth, sizes, statuses = -(-count // 10), [], Counter[int]()
    for part in range(11):
        statuses.update(reply.status for reply in await _post_all(server, frames(tenth, part * tenth), CLIENTS))
        sizes.append(round(psutil.Process(server.process.pid).memory_info().rss / 1e6, 1))
    growth = sizes[-1] / sizes[0] - 1
    return {"frames": 10 * tenth, "megabytes": sizes, "growth": growth, "holds": growth < 0.05 and {*statuses} == {200}}


async def measure(model: str, threads: int | None, runs: int, rounds: int, memory_frames: int) -> dict[str, Any]:
    # The server goes first, since it exports a `-base` model that is not in the cache.
    arguments = ["--model", model, "--queue", QUEUE, *(["--threads", threads] if threads else [])]
    with served(*arguments) as server, Captioner.load(model, threads=threads) as captioner:
        frames = Frames(captioner.bundle.manifest.family, min(runs, _SCENES))
        files = list(frames(runs))
        setup, *_ = captioner.caption_many(files[: 2 * CLIENTS])
        await _post_all(server, files[: 2 * CLIENTS], CLIENTS)
        parts = {
            "latency": await latency(server, captioner, files),
            "throughput": await throughput(server, captioner, files, rounds),
            "overload": await overload(server, files),
        }
        if memory_frames:
            parts["memory"] = await memory(server, frames, memory_frames)
    rounded = {name: {k: round(v, 4) if isinstance(v, float) else v for k, v in p.items()} for name, p in parts.items()}
    return {"model": setup.model, **rounded}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--runs", type=int, default=300, help="frames for latency, and for a round of throughput")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-frames", type=int, default=20_000, help="0 leaves that part out")
    args = parser.parse_args(argv)
    if min(args.runs, args.rounds, args.memory_frames + 1) < 1:
        parser.error("the counts must be above 0")
    print(json.dumps(asyncio.run(measure(**vars(args))), indent=1))


if __name__ == "__main__":
    main()
