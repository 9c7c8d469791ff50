"""The public entry point."""

import gc
import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, Self, Unpack
from weakref import WeakSet

import numpy as np

from .backends.base import Backend
from .backends.selection import open_backend, precision_for, wants_gpu
from .bundle import golden
from .bundle.first_load import verified_step
from .bundle.manifest import Bundle
from .bundle.store import DEFAULT_MODEL, check_name, locate
from .decoding.search import DecodingParams
from .errors import Cancelled, DeviceError, InputError, ModelError
from .families.registry import open_pipeline, own_options
from .frames import Frame, Source, Unreadable, frames_to_caption, source_name, the_only
from .io.buffers import PixelBuffer
from .io.prefetch import chain_in_parallel, prefetch
from .machine import keep_for_ever, return_memory, usable_cores
from .options import Options, Request
from .result import NOTICE, Result, Token
from .runtime.pipeline import Pipeline
from .runtime.task import ModelOutput, Task

_TRIM = 200  # frames. Those of many sizes leave holes in the heap, which would otherwise stay resident
_READERS = 4  # threads that decode and preprocess for a GPU. More would only wait for the GIL
_POLL = 0.02  # seconds between a waiting thread's looks at its deadline and its cancel flag
_CLOSED = "This Captioner is closed; load the model again."


class Captioner:
    """Captions frames with one model. Threads and tasks may share it: frames that meet are batched."""

    def __init__(self, bundle: Bundle, backend: Backend, verify: bool = True) -> None:
        self.bundle = bundle
        self._inherited: Backend | None = None  # the parent's, in a forked process that has not used the model yet
        self._open(backend, verify)
        _CAPTIONERS.add(self)

    def _open(self, backend: Backend, verify: bool) -> None:
        bundle = self.bundle
        pipeline = open_pipeline(bundle, backend, check_suitability=True)
        pipeline.use_step(verified_step(bundle, pipeline) if verify else backend.step)
        self._pipeline: Pipeline | None = pipeline
        self._setup, self._result_type = backend.describe(), pipeline.result_type
        # More than the rows, so that a caption which ends early has one waiting to take its place.
        self.concurrency = backend.rows * 3 // 2
        # For asyncio, whose default executor is the host's, and too small to fill a batch. Threads start when needed.
        self._pool = ThreadPoolExecutor(self.concurrency, "lesioncap")
        self._results = count(1)

    @classmethod
    def load(
        cls, model: str | Path | None = None, device: str = "auto", threads: int | None = None, backend: str = "auto"
    ) -> Self:
        """`model` is a reference model's name or a bundle's folder, and by default `lux-mini`.

        `threads` defaults to the usable cores. `device` is auto, cpu or cuda, and `backend` is auto, onnxruntime or
        tensorrt. Each result's `model` says what was chosen.
        """
        check_name(model)
        named = DEFAULT_MODEL if model is None else model
        bundle = Bundle.open(locate(named, precision_for(named, device, backend)))
        try:
            return cls(*open_backend(bundle, device, backend, threads))
        except DeviceError:
            if device == "cpu" or wants_gpu(device, backend):
                raise
        return cls.load(model, "cpu", threads, backend)  # `auto` met a GPU that it cannot use

    @property
    def pipeline(self) -> Pipeline:
        if self._inherited:
            with self._reopening:
                if self._inherited:
                    self._open(self._inherited.reopened(), verify=False)
                    self._inherited = None
        if (pipeline := self._pipeline) is None:
            raise Cancelled(_CLOSED)
        return pipeline

    @property
    def backend(self) -> Backend:
        return self.pipeline.backend

    def caption(self, frame: Source | Frame, **options: Unpack[Options]) -> Result:
        """Captions a path, a file's bytes, a PIL image, an RGB array or a `PixelBuffer`, or raises `InputError`."""
        return self._caption(frame, *self._request(options))

    def caption_many(
        self, frames: Iterable[Source | Frame | Unreadable], **options: Unpack[Options]
    ) -> Iterator[Result]:
        """A result for each frame of each source: lazy, in order, and with status `error` where one is unreadable."""
        if isinstance(frames, str | bytes | Path | PixelBuffer) or (isinstance(frames, np.ndarray) and frames.ndim < 4):
            raise InputError("caption_many takes several frames, such as a list; use caption for one.")
        return self._many(frames, *self._request(options))

    def stream(self, frame: Source | Frame, **options: Unpack[Options]) -> Generator[Token | Result, None, None]:
        """The decoder's text, piece by piece, and then the result. Closing the iterator gives the frame up.

        The pieces are provisional: the result's caption has also been through the formatter and any refiner.
        """
        return self._stream(frame, *self._request(options))

    async def caption_async(self, frame: Source | Frame, **options: Unpack[Options]) -> Result:
        """`caption` on one of this captioner's own threads. Cancelling the task gives the frame up."""
        request, params = self._request(options)
        try:
            return await self._off_loop(partial(self._caption, frame, request, params), request)
        finally:
            request.abandoned.set()

    async def stream_async(
        self, frame: Source | Frame, **options: Unpack[Options]
    ) -> AsyncGenerator[Token | Result, None]:
        request, params = self._request(options)
        items = self._stream(frame, request, params)
        try:
            while item := await self._off_loop(lambda: next(items, None), request):
                yield item
        finally:
            request.abandoned.set()

    def check(self, **options: Unpack[Options]) -> None:
        """Raises `InputError` for options that this model cannot take, before any frame is read."""
        self._request(options)

    def warm_up(self) -> None:
        """Runs a synthetic frame, so that the first real one allocates nothing."""
        model_input = self.pipeline.probe(golden.read_cases(self.bundle)[0][0])
        self.pipeline.infer([model_input], self._request({})[1])

    def verify(self) -> int:
        """Replays the bundle's golden cases and returns their number. A wrong answer raises `ModelError`."""
        pipeline = self.pipeline
        return int(pipeline.scheduler.alone(pipeline, lambda: golden.verify(self.bundle, pipeline)))

    def close(self) -> None:
        """Returns the model's memory. Calls that are under way raise `Cancelled`."""
        self._inherited = None
        if (pipeline := self._pipeline) is not None:
            self._pipeline = None
            pipeline.scheduler.alone(pipeline, lambda: None)
            self._pool.shutdown(wait=False)
            call = pipeline.backend.call
            del pipeline
            gc.collect()
            call(lambda: None)  # a device's thread first frees what has just been dropped
            return_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forked(self) -> None:
        """A child has none of its parent's threads, and would wait for them to run the sessions, or to free them."""
        if self._pipeline:
            keep_for_ever(self._pipeline)
            self._inherited, self._pipeline = self._pipeline.backend, None
        self._reopening = threading.Lock()

    def _request(self, options: Options) -> tuple[Request, DecodingParams]:
        """Checks a call's options."""
        request = Request(options)
        own_options(self.pipeline, request.family_options)
        params, built = request.decoding_params(self.bundle.manifest.decoding), self.backend.beams
        if built and (beams := params.beams) not in built:
            raise InputError(f"No engine was built for {beams} beams; run `lesioncap build --beams {beams}`.")
        return request, params

    async def _off_loop[T](self, call: Callable[[], T], request: Request) -> T:
        """A call that is still waiting for a thread keeps its deadline too."""
        import asyncio

        try:
            future = asyncio.wrap_future(self._pool.submit(call))
        except RuntimeError:  # the pool has been shut down
            raise Cancelled(_CLOSED) from None
        try:
            while not (await asyncio.wait([future], timeout=_POLL if request.may_stop else None))[0]:
                self._raise_if_stopped(request)
            return future.result()
        finally:
            future.cancel()

    def _caption(self, frame: Source | Frame, request: Request, params: DecodingParams) -> Result:
        task = self._submit(self._only_task(frame, request, params), request)
        try:
            return self._finish(task, request)
        finally:
            task.cancelled = True

    def _stream(
        self, frame: Source | Frame, request: Request, params: DecodingParams
    ) -> Generator[Token | Result, None, None]:
        task = self._submit(replace(self._only_task(frame, request, params), streamed=True), request)
        shown: dict[int, int] = {}  # tokens of each caption

        def has_news() -> bool:
            written = sum(len(sequence.tokens) for sequence in task.sequences if not sequence.decoder)
            return task.finished or written > sum(shown.values())

        try:
            finished = False
            while not finished:
                self._wait(request, has_news)
                finished = task.finished
                for index, pieces in enumerate(self.pipeline.so_far(task.sequences)):
                    yield from (piece for piece in pieces[shown.get(index, 0) :] if piece.text)
                    shown[index] = max(len(pieces), shown.get(index, 0))  # an interrupt elsewhere restarts a caption
            yield self._result(task)
        finally:
            task.cancelled = True

    def _many(
        self, sources: Iterable[Source | Frame | Unreadable], request: Request, params: DecodingParams
    ) -> Iterator[Result]:
        each_source = (self._tasks(source, request, params) for source in sources)
        tasks = (task for source_tasks in each_source for task in source_tasks)
        if isinstance(sources, list | tuple):  # a caller's own iterator may be tied to its thread
            if self.backend.asynchronous:  # the device leaves the cores free, and outruns one thread's preprocessing
                tasks = chain_in_parallel(each_source, min(_READERS, usable_cores()))
            tasks = prefetch(tasks, self.backend.rows)
        in_flight: deque[Task | Result] = deque()
        try:
            while True:
                for item in islice(tasks, self.concurrency - len(in_flight)):
                    in_flight.append(self._submit(item, request) if isinstance(item, Task) else item)
                if not in_flight:
                    return
                self._raise_if_stopped(request)
                first = in_flight[0]  # it stays there meanwhile, so that it is cancelled with the others
                result = self._finish_or_error(first, request) if isinstance(first, Task) else first
                in_flight.popleft()
                yield result
        finally:
            tasks.close()
            for item in in_flight:
                if isinstance(item, Task):
                    item.cancelled = True

    # No paused iterator and no raised exception may hold the pipeline in a variable, or `close` could not free it.

    def _only_task(self, source: Source | Frame, request: Request, params: DecodingParams) -> Task:
        self._raise_if_stopped(request)
        started = time.perf_counter()
        frame = the_only(frames_to_caption(source, request.options.get("bgr", False)))
        return self._task(frame, request, params, started)

    def _tasks(
        self, source: Source | Frame | Unreadable, request: Request, params: DecodingParams
    ) -> Iterator[Task | Result]:
        """A task for each frame of a source, or an `error` result for one that cannot be used."""
        if isinstance(source, Unreadable):
            yield self._error(source, params, 0)
            return
        name, index = (source.source, source.index) if isinstance(source, Frame) else (source_name(source), 0)
        started = time.perf_counter()
        try:
            for frame in frames_to_caption(source, request.options.get("bgr", False)):
                yield self._bulk_task(frame, request, params, started)
                index, started = index + 1, time.perf_counter()
        except InputError as error:
            yield self._error(Unreadable(name, index, str(error)), params, time.perf_counter() - started)

    def _bulk_task(
        self, frame: Frame | Unreadable, request: Request, params: DecodingParams, started: float
    ) -> Task | Result:
        if isinstance(frame, Frame):
            try:
                return replace(self._task(frame, request, params, started), bulk=True)
            except (Cancelled, DeviceError):
                raise
            except Exception as error:
                frame = Unreadable(frame.source, frame.index, _reason(error), frame.time_s)
        return self._error(frame, params, time.perf_counter() - started)

    def _task(self, frame: Frame, request: Request, params: DecodingParams, started: float) -> Task:
        """Preprocesses a frame, whose reading began at `started`. If its pixels are refused, the task is finished."""
        options = own_options(self.pipeline, frame.options) | own_options(self.pipeline, request.family_options)
        model_input = self.pipeline.prepare(request.with_scale(frame), **options)
        task = Task(model_input, params, source=frame.source, frame=frame.index, time_s=frame.time_s)
        task.about = {"sampling": frame.sampling, "pixel_aspect": round(frame.pixel_aspect, 6)}
        if refusal := self.pipeline.refuse(model_input):
            task.output = ModelOutput(refusal=refusal)
        task.prepare_seconds = time.perf_counter() - started
        return task

    def _submit(self, task: Task, request: Request) -> Task:
        self._raise_if_stopped(request)
        return task if task.finished else self.pipeline.scheduler.submit(task)

    def _finish(self, task: Task, request: Request) -> Result:
        self._wait(request, lambda: task.finished)
        return self._result(task)

    def _finish_or_error(self, task: Task, request: Request) -> Result:
        """A failure is the frame's own if the model still runs on its synthetic frame. If not, that raises."""
        try:
            return self._finish(task, request)
        except (Cancelled, DeviceError):
            raise
        except Exception as error:
            self.warm_up()
            return self._error(Unreadable(task.source, task.frame, _reason(error), task.time_s), task.params, 0)

    def _wait(self, request: Request, ready: Callable[[], bool]) -> None:
        """Runs the scheduler, or waits while another thread does, until `ready` is true or the call must stop."""
        self.pipeline.scheduler.until(self.pipeline, lambda: ready() or bool(self._stopped(request)), _POLL)
        self._raise_if_stopped(request)

    def _stopped(self, request: Request) -> Cancelled | None:
        return request.stopped() if self._pipeline else Cancelled(_CLOSED)

    def _raise_if_stopped(self, request: Request) -> None:
        if error := self._stopped(request):
            raise error

    def _result(self, task: Task) -> Result:
        if not next(self._results) % _TRIM:
            return_memory()
        started, output = time.perf_counter(), task.result()
        fields: dict[str, Any] = {"status": "unsuitable", "reason": output.refusal}
        if not output.refusal:
            fields = {"status": "ok", "field": list(task.input.box), **self.pipeline.as_written(output.sequences)}
            fields |= self.pipeline.describe(task.input, output)
        seconds = (task.prepare_seconds, task.network_seconds, time.perf_counter() - started)
        fields |= task.about | self._about(task.params, *seconds)
        return self._result_type(task.source, task.frame, time_s=task.time_s, **fields)

    def _error(self, frame: Unreadable, params: DecodingParams, seconds: float) -> Result:
        about = self._about(params, seconds, 0, 0)
        return self._result_type(frame.source, frame.index, "error", frame.reason, time_s=frame.time_s, **about)

    def _about(self, params: DecodingParams, prepare: float, network: float, describe: float) -> dict[str, Any]:
        """A result's `timing_ms`, from these seconds, and its `model`."""
        seconds = {"prepare": prepare, "network": network, "total": prepare + network + describe}
        model = {"name": self.bundle.manifest.name, **self._setup, "beams": int(params.beams), "notice": NOTICE}
        if self.bundle.manifest.caveat:
            model["caveat"] = self.bundle.manifest.caveat
        return {"timing_ms": {name: round(1000.0 * value, 2) for name, value in seconds.items()}, "model": model}


def _reason(error: Exception) -> str:
    """A library's message is left out, since it may quote the frame."""
    if isinstance(error, InputError | ModelError):
        return str(error)
    return f"The frame could not be captioned, because of a bug in lesioncap ({type(error).__name__})."


def _after_fork() -> None:
    for captioner in _CAPTIONERS:
        captioner._forked()


_CAPTIONERS: WeakSet[Captioner] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
