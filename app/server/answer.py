"""A response that is computed on a thread, and given up when its client hangs up."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .replies import refusal

NDJSON = "application/x-ndjson"
_RECORDINGS = 3  # at once. One alone keeps the engine's batch slots full


class Job(NamedTuple):
    """The work of a request whose headers have been read."""

    is_recording: bool
    run: Callable[[threading.Event], Response | Iterable[bytes]]  # it takes its cancel flag; lines of JSON are streamed


class Pools:
    """Recordings have threads of their own, so that a still never waits for one to end."""

    def __init__(self, threads: int) -> None:
        self.stills = ThreadPoolExecutor(threads, "lesioncap-serve")
        self.recordings = ThreadPoolExecutor(_RECORDINGS, "lesioncap-recording")


class Answer(Response):
    """The status waits for the first line, so a stream that cannot start is refused like any other request."""

    def __init__(self, pools: Pools, plan: Callable[[], Job]) -> None:
        super().__init__(media_type=NDJSON)
        del self.headers["content-length"]
        self._pools, self._cancel = pools, threading.Event()
        self._plan: Callable[[], Job] | None = plan
        self._job: Job | None = None
        self._items: asyncio.Queue[Response | bytes | None] = asyncio.Queue()  # so a slow reader holds no thread

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop = asyncio.get_running_loop()
        self._pools.stills.submit(self._start)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if isinstance(item := await self._next(), Response):
                return await item(scope, receive, send)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while isinstance(item, bytes):
                await send({"type": "http.response.body", "body": item + b"\n", "more_body": True})
                item = await self._next()
            await send({"type": "http.response.body", "body": b"" if item is None else bytes(item.body) + b"\n"})
        finally:
            self._cancel.set()
            self._plan = self._job = None  # a pool's queue would keep the upload of a request that was given up
            watcher.cancel()

    async def _next(self) -> Response | bytes | None:
        item = await self._items.get()
        if self._cancel.is_set():
            raise ClientDisconnect
        return item

    async def _watch(self, receive: Receive) -> None:
        await receive()  # the body has been read, so this is the hang-up
        self._cancel.set()
        self._items.put_nowait(None)

    def _put(self, item: Response | bytes | None) -> None:
        self._loop.call_soon_threadsafe(self._items.put_nowait, item)

    def _start(self) -> None:
        try:
            job = self._job = self._plan() if self._plan else None
        except Exception as error:
            self._put(refusal(error))
            return
        if job and job.is_recording:
            self._pools.recordings.submit(self._fill)
        else:
            self._fill()

    def _fill(self) -> None:
        if not (job := self._job) or self._cancel.is_set():
            return
        last = None
        try:
            if isinstance(response := job.run(self._cancel), Response):
                last = response
            else:
                for line in response:
                    self._put(line)
        except Exception as error:
            last = refusal(error)
        self._put(last)
