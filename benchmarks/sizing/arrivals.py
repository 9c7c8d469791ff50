"""Latency against arrival rate, through `lesioncap serve` on loopback."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from ..interfaces.client import Reply, Served, connected, served
from .rows import Row, Setup, percentiles

_WARM_UP = 8  # requests at once


def time_arrivals(setup: Setup, in_process: Row, rates: Sequence[float], seconds: float) -> list[Row]:
    """Returns a row for each rate. `in_process` is one of the same setup, and says what runs it."""
    runtime = ("--device", setup.device, "--backend", setup.backend, "--threads", setup.threads)
    query = f"?min_tokens={setup.tokens}&max_tokens={setup.tokens}&drafts=false" if setup.tokens else ""
    rows = []
    with served("--model", setup.bundle, *runtime) as server:
        asyncio.run(_send(server, query, setup.files, [0.0] * _WARM_UP))
        for rate in sorted(rates):
            started = time.perf_counter()
            replies = asyncio.run(_send(server, query, setup.files, arrival_times(rate, seconds)))
            elapsed = max(time.perf_counter() - started, len(replies) / rate)
            answered = [reply for reply in replies if reply and reply.status == 200]
            captioned = sum(json.loads(reply.body)["status"] == "ok" for reply in answered)
            row = replace(
                in_process,
                batch=None,
                rate=rate,
                frames=len(replies),
                **percentiles([reply.ms for reply in answered]),
                frames_per_s=round(len(answered) / elapsed, 1),
                captioned=round(captioned / len(replies), 3),
                rejected=round(1 - len(answered) / len(replies), 3),
                peak_memory_mb=None,
            )
            rows.append(row)
    return rows


def arrival_times(rate: float, seconds: float) -> list[float]:
    """Returns the seconds at which requests arrive: a seeded Poisson process, given that it keeps the rate exactly."""
    count = max(round(rate * seconds), 1)
    return np.sort(np.random.default_rng(0).uniform(0, count / rate, count)).tolist()


async def _send(server: Served, query: str, files: Sequence[bytes], times: Sequence[float]) -> list[Reply | None]:
    """Sends each request at its time, whether or not earlier ones are answered, and counts its latency from then."""
    began = time.perf_counter()

    async def request(file: bytes, due: float) -> Reply | None:
        try:
            async with connected(server) as connection:
                reply = await connection.post(file, query)
        except (OSError, asyncio.IncompleteReadError):  # an overloaded server may hang up on an upload
            return None
        return replace(reply, ms=1000 * (time.perf_counter() - began - due))

    requests = []
    for file, due in zip(islice(cycle(files), len(times)), times, strict=True):
        await asyncio.sleep(began + due - time.perf_counter())
        requests.append(asyncio.create_task(request(file, due)))
    return await asyncio.gather(*requests)
