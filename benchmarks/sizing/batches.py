"""Latency, throughput and memory in process, by the number of frames that are given at once."""

import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice

from ...engine import Captioner, InputError
from ...engine.options import Options
from ..latency import peak_resident_megabytes
from .rows import Row, Setup, percentiles


def time_batches(setup: Setup, batches: Sequence[int], runs: int) -> list[Row]:
    """Returns a row for each batch size, from a fresh process that holds only the engine."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_batches, setup, batches, runs).result()


def _time_batches(setup: Setup, batches: Sequence[int], runs: int) -> list[Row]:
    with Captioner.load(setup.bundle, setup.device, setup.threads, setup.backend) as captioner:
        # The smallest goes first, since a process's peak memory never falls.
        return [_time_batch(captioner, setup, batch, runs) for batch in sorted(batches)]


def _time_batch(captioner: Captioner, setup: Setup, batch: int, runs: int) -> Row:
    """Times at least `runs` batches, and enough to see every file. A frame's latency is its whole batch's."""
    options: Options = {"min_tokens": setup.tokens, "max_tokens": setup.tokens, "drafts": False} if setup.tokens else {}
    first, *_ = captioner.caption_many(list(islice(cycle(setup.files), batch)), **options)
    files, ms, captioned = cycle(setup.files), [], 0
    for _ in range(max(runs, -(-len(setup.files) // batch))):
        given, started = list(islice(files, batch)), time.perf_counter()
        results = list(captioner.caption_many(given, **options))
        ms.append(1000 * (time.perf_counter() - started))
        captioned += sum(result.status == "ok" for result in results)
    if not captioned:
        raise InputError(f"{setup.label} captions none of these frames, so it cannot be timed on them. {first.reason}")
    frames = batch * len(ms)
    return Row(
        model=setup.label,
        **{name: first.model[name] for name in ("precision", "backend", "device")},
        threads=setup.threads,
        batch=batch,
        rate=None,
        frames=frames,
        **percentiles(ms),
        frames_per_s=round(1000 * frames / sum(ms), 1),
        captioned=round(captioned / frames, 3),
        rejected=None,
        peak_memory_mb=peak_resident_megabytes(),
    )
