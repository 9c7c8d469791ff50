"""Frames in flight. Any number of threads add them, and whichever is waiting runs the next step for all."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from ..backends.base import STAGE_STEP, Backend
from ..bundle.manifest import Manifest
from ..decoding.beam import BeamSearch
from ..decoding.decoder import Decoder, TokenSequence
from ..decoding.greedy import DeviceGreedy, FusedGreedy, HostGreedy
from ..errors import LesioncapError, ModelError
from .task import ModelOutput, PipelineCoroutine, Task

_BULK_SECONDS = 0.1  # however many single frames go first, one of a longer job starts this often


class Runnable(Protocol):
    """What the scheduler needs of a pipeline."""

    backend: Backend
    manifest: Manifest

    def encode(self, inputs: list[Any], rows: range) -> None: ...
    def coroutine(self, task: Task, row: range) -> PipelineCoroutine: ...


class Scheduler:
    """A lone frame starts at once. Frames that meet share decode steps, and join or leave between any two."""

    def __init__(self) -> None:
        self._waiting: deque[Task] = deque()
        self._bulk: deque[Task] = deque()  # these wait for the others
        self._bulk_started = 0.0
        self._started: dict[int, tuple[Task, PipelineCoroutine]] = {}  # by row of the frames' workspace
        self._unplaced: list[TokenSequence] = []  # waiting for a row of their decoder
        self._outputs: list[tuple[Task, ModelOutput]] = []  # of the step that is under way
        self._decoders: dict[tuple[str, int], Decoder] = {}
        self._news, self._driving = threading.Condition(), False

    def submit(self, task: Task) -> Task:
        (self._bulk if task.bulk else self._waiting).append(task)
        return task

    def decoder(self, pipeline: Runnable, name: str = "", beams: int = 1) -> Decoder:
        """The decoder for a beam count, opened on first use."""
        if (name, beams) not in self._decoders:
            # Captured graphs are too costly to make again. Without them, greedy search's decoders are kept,
            # and those of one other beam count.
            if beams > 1 and not pipeline.backend.buckets:
                self._decoders = {key: d for key, d in self._decoders.items() if key[1] in (1, beams) or d.active}
            search = _search_for(pipeline.backend, beams)
            self._decoders[name, beams] = search(pipeline.backend, pipeline.manifest, name, beams)
        return self._decoders[name, beams]

    def close_decoders(self) -> None:
        self._decoders = {}

    def until(self, pipeline: Runnable, ready: Callable[[], bool], poll: float | None = None) -> None:
        """Returns once `ready` is true. With `poll`, it is also asked that often while another thread drives."""
        with self._news:
            while self._driving and not ready():
                self._news.wait(poll)
            if ready():
                return
            self._driving = True
        try:
            while not ready():
                pipeline.backend.call(partial(self._step_until_news, pipeline, ready))
        finally:
            self._hand_over()

    def alone[T](self, pipeline: Runnable, work: Callable[[], T]) -> T:
        """Runs `work` with the buffers to itself, once the frames in flight have finished."""
        with self._news:
            self._news.wait_for(lambda: not self._driving)
            self._driving = True
        try:
            self.complete(pipeline, [])
            return work()
        finally:
            self._hand_over()

    def complete(self, pipeline: Runnable, tasks: list[Task]) -> None:
        """Runs these tasks and those in flight to their ends, and starts no other. It is for use within `alone`."""

        def work() -> None:
            waiting = deque(tasks)
            while waiting or self._started:
                self._step(pipeline, waiting)

        pipeline.backend.call(work)

    def _step_until_news(self, pipeline: Runnable, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._step(pipeline, self._waiting):
                with self._news:
                    self._news.notify_all()
                return

    def _hand_over(self) -> None:
        with self._news:
            self._driving = False
            self._news.notify_all()

    def _step(self, pipeline: Runnable, waiting: deque[Task]) -> bool:
        """One frame's stages, or one step of each decoder. Returns whether a waiting thread may have news."""
        began = time.perf_counter()
        try:
            self._drop_finished()
            tasks = self._start(pipeline, waiting) or self._decode(pipeline)
        except BaseException as error:
            self._abandon(error, waiting)
            if not isinstance(error, Exception):
                raise
            return True
        seconds = time.perf_counter() - began
        for task in tasks:
            task.network_seconds += seconds / len(tasks)
        for task, output in self._outputs:  # only now, since a caller on another thread then reads the time
            task.output = output
        self._outputs = []
        news = any(not task.live or task.streamed for task in tasks)
        self._drop_finished()
        return news

    def _start(self, pipeline: Runnable, waiting: deque[Task]) -> list[Task]:
        """Encodes waiting frames into free rows, and returns their tasks."""
        rows: list[int] = []
        while len(rows) < pipeline.backend.encode_rows and len(self._started) < pipeline.backend.rows:
            if (task := self._next(waiting)) is None:
                break
            if task.live:
                rows.append(next(row for row in range(pipeline.backend.rows) if row not in self._started))
                self._started[rows[-1]] = task, pipeline.coroutine(task, range(rows[-1], rows[-1] + 1))
        for part in _consecutive(rows):
            pipeline.encode([self._started[row][0].input for row in part], part)
        for row in rows:
            self._resume(row)
        return [self._started[row][0] for row in rows]

    def _next(self, waiting: deque[Task]) -> Task | None:
        """Takes the task that may start now out of its queue."""
        started = [task for task, _ in self._started.values()]
        if any(task.retried for task in started):
            return None
        if waiting and waiting[0].retried:
            return None if started else waiting.popleft()
        if self._bulk and waiting is self._waiting:
            overdue = time.perf_counter() - self._bulk_started > _BULK_SECONDS
            if overdue or not (waiting or any(not task.bulk for task in started)):
                self._bulk_started = time.perf_counter()
                return self._bulk.popleft()
        return waiting.popleft() if waiting else None

    def _decode(self, pipeline: Runnable) -> list[Task]:
        """Advances every decoder, and returns the tasks in flight."""
        unplaced, self._unplaced = self._unplaced, []
        for sequence in unplaced:
            decoder = self.decoder(pipeline, sequence.decoder, sequence.params.beams)
            if decoder.full:
                self._unplaced.append(sequence)
            else:
                decoder.admit(sequence)
        for decoder in self._decoders.values():
            decoder.advance()
        for row, (task, _) in self._started.items():
            if all(sequence.done for sequence in task.sequences):
                self._resume(row)
        return [task for task, _ in self._started.values()]

    def _resume(self, row: int) -> None:
        task, coroutine = self._started[row]
        try:
            sequences = next(coroutine)
        except StopIteration as finished:
            self._outputs.append((task, finished.value))
        else:
            task.sequences += sequences
            self._unplaced += sequences

    def _drop_finished(self) -> None:
        for row in [row for row, (task, _) in self._started.items() if not task.live]:
            for sequence in self._started.pop(row)[0].sequences:
                sequence.done = True
            self._unplaced = [sequence for sequence in self._unplaced if not sequence.done]
            for decoder in self._decoders.values():
                decoder.release()

    def _abandon(self, error: BaseException, waiting: deque[Task]) -> None:
        """A failure is the frame's own only if it ran alone, so frames that shared the step are retried one by one.

        An interrupt is one thread's, so they all start again.
        """
        tasks = [task for task, _ in self._started.values() if task.live]
        failed, alone = isinstance(error, Exception), len(self._started) == 1
        self._started, self._unplaced, self._outputs = {}, [], []
        for decoder in self._decoders.values():
            decoder.reset()
        for task in reversed(tasks):
            if failed and alone:
                task.error = _as_our_error(error)
            else:
                task.sequences, task.retried = [], task.retried or failed
                waiting.appendleft(task)


def _as_our_error(error: BaseException) -> LesioncapError:
    """Returns the error itself if it is one of ours, and otherwise a `ModelError` that it caused."""
    if isinstance(error, LesioncapError):
        return error
    failure = ModelError(f"The model failed: {' '.join(str(error).split())}")
    failure.__cause__ = error
    return failure


def _consecutive(rows: list[int]) -> list[range]:
    """Rising numbers as the fewest ranges."""
    ranges: list[range] = []
    for row in rows:
        if ranges and ranges[-1].stop == row:
            ranges[-1] = range(ranges[-1].start, row + 1)
        else:
            ranges.append(range(row, row + 1))
    return ranges


def _search_for(backend: Backend, beams: int) -> type[Decoder]:
    if beams > 1:
        return BeamSearch
    if not backend.asynchronous:
        return HostGreedy
    return DeviceGreedy if backend.step == STAGE_STEP else FusedGreedy
