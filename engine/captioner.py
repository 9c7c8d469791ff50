"""The public entry point."""

import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from .backend import Backend
from .bundle import GATE, Bundle
from .devices import open_backend, precision_for
from .errors import InputError
from .frames import Frame, Source, Unreadable, open_frames, read_frame, source_name
from .gate import Gate, refuse_descriptor, refuse_view
from .golden import verify, verify_once
from .lux import MAX_BATCH, LuxPipeline
from .preprocess import View, prepare
from .result import NOTICE, Result
from .search import Search
from .store import DEFAULT_MODEL, locate


@dataclass(frozen=True)
class _Job:
    source: str | None
    frame: int
    seconds: float  # to read and prepare it
    view: View | None
    refusal: str | None
    time_s: float | None = None


class Captioner:
    """Captions frames with one model. Threads may share it: their frames take turns in the network."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle, self.backend = bundle, backend
        self._pipeline = LuxPipeline(bundle.manifest, bundle.tokenizer(), backend)
        self._gate = Gate.read(bundle.path(GATE)) if GATE in bundle.manifest.files else None
        self._lock = threading.Lock()
        verify_once(bundle, self._pipeline)

    @classmethod
    def load(
        cls, model: str | Path = DEFAULT_MODEL, device: str = "auto", threads: int | None = None, backend: str = "auto"
    ) -> Self:
        """`model` is a reference model's name or a bundle's folder. `threads` defaults to the usable cores.

        `device` is auto, cpu or cuda, and `backend` is auto, onnxruntime or tensorrt. Each result's
        `model` says what was chosen.
        """
        return cls(
            *open_backend(Bundle.open(locate(model, precision_for(model, device, backend))), device, backend, threads)
        )

    def caption(
        self,
        frame: Source | Frame,
        *,
        beams: int | None = None,
        min_tokens: int = 0,
        max_tokens: int | None = None,
        drafts: bool = True,
        bgr: bool = False,
    ) -> Result:
        """Captions a path, a file's bytes, a PIL image or an RGB array (BGR with `bgr`).

        An unreadable frame raises `InputError`. `drafts` permits drafted decoding, which never changes
        an fp32 caption; no bundle holds a draft table, so decoding is token by token.
        """
        search, started = self._search(beams, min_tokens, max_tokens), time.perf_counter()
        whole = frame if isinstance(frame, Frame) else Frame(read_frame(frame, bgr), source_name(frame))
        return self._run([self._job(whole, started)], search)[0]

    def caption_many(
        self,
        frames: Iterable[Source | Frame | Unreadable],
        *,
        beams: int | None = None,
        min_tokens: int = 0,
        max_tokens: int | None = None,
        drafts: bool = True,
        bgr: bool = False,
    ) -> Iterator[Result]:
        """A result for each frame of each source: lazy, in order, and with status `error` where one is unreadable."""
        if isinstance(frames, str | bytes | Path) or (isinstance(frames, np.ndarray) and frames.ndim < 4):
            raise InputError("caption_many takes several frames, such as a list; use caption for one.")
        search, jobs = self._search(beams, min_tokens, max_tokens), self._jobs(frames, bgr)
        batches = iter(lambda: list(islice(jobs, MAX_BATCH)), [])
        return (result for batch in batches for result in self._run(batch, search))

    def verify(self) -> int:
        """Replays the bundle's golden cases and returns their number. A wrong answer raises `ModelError`."""
        with self._lock:
            return verify(self.bundle, self._pipeline)

    def _search(self, beams: int | None, min_tokens: int, max_tokens: int | None) -> Search:
        defaults = self.bundle.manifest.decoding
        longest = defaults.max_tokens if max_tokens is None else max_tokens
        search = Search(longest, min_tokens, defaults.beams if beams is None else beams, defaults.length_penalty)
        search.check(defaults.max_tokens)
        return search

    def _jobs(self, sources: Iterable[Source | Frame | Unreadable], bgr: bool) -> Iterator[_Job]:
        for source in sources:
            index, started = 0, time.perf_counter()
            if isinstance(source, Unreadable):
                yield _Job(source.source, source.index, 0, None, source.reason)
                continue
            if isinstance(source, Frame):
                yield self._job(source, started)
                continue
            try:
                for frame in open_frames(source, bgr):
                    yield self._job(frame, started)
                    index, started = index + 1, time.perf_counter()
            except InputError as error:
                yield _Job(source_name(source), index, time.perf_counter() - started, None, str(error))

    def _job(self, frame: Frame, started: float) -> _Job:
        view = prepare(frame.pixels, self.bundle.manifest.preprocessing)
        refusal = refuse_view(view, self._gate)
        return _Job(frame.source, frame.index, time.perf_counter() - started, view, refusal, frame.time_s)

    def _run(self, jobs: list[_Job], search: Search) -> list[Result]:
        views = [job.view for job in jobs if job.view and not job.refusal]
        with self._lock:
            started = time.perf_counter()
            readings = iter(self._pipeline.read(views, search) if views else [])
            share = (time.perf_counter() - started) / max(len(views), 1)
        manifest, results = self.bundle.manifest, []
        for job in jobs:
            started, reason, network = time.perf_counter(), job.refusal, 0.0
            fields: dict[str, Any] = {}
            if job.view and not reason:
                reading, network = next(readings), share
                reason = refuse_descriptor(reading.descriptor, self._gate)
                fields = {} if reason else self._pipeline.describe(job.view, reading) | {"field": list(job.view.box)}
            total = job.seconds + network + time.perf_counter() - started
            seconds = {"prepare": job.seconds, "network": network, "total": total}
            fields["timing_ms"] = {name: round(1000 * value, 2) for name, value in seconds.items()}
            fields["model"] = {
                "name": manifest.name,
                "precision": self.backend.precision,
                "backend": self.backend.name,
                "device": self.backend.device,
                "beams": int(search.beams),
                "notice": NOTICE,
            }
            fields["status"] = "error" if job.view is None else "unsuitable" if reason else "ok"
            results.append(Result(job.source, job.frame, reason=reason, time_s=job.time_s, **fields))
        return results
