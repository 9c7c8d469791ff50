"""A run's units, spread over a Dask cluster. Dask places the tasks, and runs a lost worker's again."""

import logging
import os
import signal
import uuid
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import dask
from distributed import Client, Future, KilledWorker, LocalCluster
from distributed.comm import CommClosedError

from ...engine import Captioner, LesioncapError
from ...engine.backends.onnxruntime import default_threads
from ..reporting.text import tell
from .task import DaskTask, ModelSpec, run_task
from .worker import Options, Outcome, Unit

BATCH = 64  # frames a task: enough to fill the engine's batch slots, and little to lose with a worker
_VIDEO_PARTS = 8  # at most, since each part is decoded from the video's start
_AHEAD = 3  # tasks for each worker thread; results wait on the workers until it is their turn
_LOOPBACK = "127.0.0.1"
_NO_PAGES: dict[str, list[str]] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}


@contextmanager
def connect(args: Namespace, captioner: Captioner, options: Options) -> Iterator["Cluster"]:
    """Connects to the cluster that `args` name, or starts a local one.

    `captioner` has checked the options, and identifies the model that the workers must have. It is closed here.
    """
    threads = args.threads or (max(default_threads() // args.workers, 1) if args.workers else None)
    model = ModelSpec.of(args, captioner, threads)
    captioner.close()
    with ExitStack() as stack:
        address = args.cluster
        if args.workers:
            stack.enter_context(dask.config.set(_NO_PAGES))
            address = stack.enter_context(_local(args.workers))
        try:
            client = stack.enter_context(Client(address, set_as_default=False))
        except TypeError:  # Dask found no TLS context
            raise LesioncapError(
                f"{args.cluster} needs a CA file, a certificate and a key; set them in Dask's distributed.comm.tls."
            ) from None
        except (OSError, ValueError):
            raise LesioncapError(f"No Dask scheduler answers at {args.cluster}; give it as tcp://HOST:PORT.") from None
        if args.workers:
            client.run(_ignore_interrupts)
        yield Cluster(client, model, options)


def _ignore_interrupts() -> None:
    """Ctrl-C reaches every process of a terminal. The command closes its workers, which would each print a trace."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _local(workers: int) -> LocalCluster:
    if workers > (most := 4 * (os.cpu_count() or 1)):
        raise LesioncapError(f"--workers is at most {most} on this machine, since each loads the model.")
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host=_LOOPBACK,
        security=True,  # TLS with keys made for this run, since Dask runs the code of whoever connects
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"},  # it listens even with none
        memory_limit=0,  # with a limit, Dask spills results to disk
        silence_logs=logging.CRITICAL,
    )


class Cluster:
    def __init__(self, client: Client, model: ModelSpec, options: Options) -> None:
        self._client, self._model, self._options = client, model, options
        self.setups: set[str] = set()  # what the workers ran
        with _explained():
            if not client.nthreads():
                tell("Waiting for a worker to join the cluster.")
                client.wait_for_workers(1)
            # An empty task for each, so that a wrong model is found before anything is written.
            for future in [self._submit([], workers=[name], allow_other_workers=True) for name in client.nthreads()]:
                self._collect(future)

    def caption_units(self, units: list[Unit]) -> Iterator[Outcome]:
        """Yields the same outcomes as `caption_units` on one machine, in the same order."""
        inputs, last = {unit.number: unit.input for unit in units}, None
        for outcome in self._outcomes(units):
            if outcome.result.status != "error":
                # A worker draws the first frame that it is given, though the task before may have drawn that part.
                part = outcome.number, self._options.part(inputs[outcome.number], outcome.result.frame)
                if part == last:
                    outcome = replace(outcome, overlay=None)
                last = part
            yield outcome

    def _outcomes(self, units: list[Unit]) -> Iterator[Outcome]:
        pending: deque[Future] = deque()
        with _explained():
            for index, batch in enumerate(batches(units, self._options)):
                pending.append(self._submit(batch, priority=-index))
                while len(pending) > _AHEAD * sum(self._client.nthreads().values()):
                    yield from self._collect(pending.popleft())
            while pending:
                yield from self._collect(pending.popleft())

    def _submit(self, units: list[Unit], **placement: object) -> Future:
        task = DaskTask(self._model, units, self._options)
        return self._client.submit(run_task, task, key=f"lesioncap-{uuid.uuid4().hex}", **placement)

    def _collect(self, future: Future) -> list[Outcome]:
        done = future.result()
        if done.error:
            raise LesioncapError(done.error)
        self.setups.add(done.setup)
        return list(done.outcomes)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except KilledWorker:
        raise LesioncapError("Worker after worker died on the same frames; see that they have the memory.") from None
    except (CancelledError, CommClosedError):
        raise LesioncapError("The cluster was lost; with --out, the same command continues from here.") from None
    except ImportError:
        raise LesioncapError("The scheduler and every worker need this release of lesioncap installed.") from None


def batches(units: Iterable[Unit], options: Options) -> Iterator[list[Unit]]:
    """Yields lists of units with about `BATCH` frames each: stills are grouped, and long recordings split."""
    batch, frames = list[Unit](), 0
    for unit in units:
        contents, every = unit.input.contents, options.every
        rate = contents.frames / contents.duration_s if contents.duration_s else 0
        stride = max(every.frames, int(rate * (every.seconds or 0)))
        step = BATCH * stride
        if contents.kind == "video" and options.overlays is not None:  # a part's overlays must fit in memory
            step = max(step, contents.frames // _VIDEO_PARTS + 1)
        starts = range(unit.start, max(contents.frames, unit.start + 1), step)
        for start in starts:  # the last is left open, since a header's count may be wrong
            batch.append(replace(unit, start=start, stop=unit.stop if start == starts[-1] else start + step))
            frames += max(min(step, contents.frames - start) // stride, 1)
            if frames >= BATCH:
                yield batch
                batch, frames = [], 0
    if batch:
        yield batch
