"""The outermost layer: it bounds how many requests are held, how large they are and how long they last."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import Access
from .metrics import Metrics
from .replies import log_failure, refusal

_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_HUNG_UP = 499  # nginx's code for it
_FULL_UPLOADS = 4  # all the uploads held come to at most this many of the largest


@dataclass(frozen=True)
class Limits:
    requests: int
    bytes: int
    frames: int
    seconds: float
    stall_seconds: float = 30  # of silence within an upload, or without reading the reply
    grace_seconds: float = 10  # before an upload must keep up `least_rate`
    least_rate: int = 16_000  # bytes a second
    pixels: int = 4096 * 4096  # below the engine's own limit, since many frames are decoded at once


class Admission:
    """Its counts need no lock, since only the event loop touches them."""

    def __init__(self, app: ASGIApp, limits: Limits, access: Access, metrics: Metrics) -> None:
        self._app, self._limits, self._access, self._metrics = app, limits, access, metrics
        self._requests = self._bytes = 0
        metrics.held.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, headers, status = time.perf_counter(), dict(scope["headers"]), 0

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message = message["status"], {**message, "headers": [*message["headers"], *_HEADERS]}
            async with asyncio.timeout(self._limits.stall_seconds):
                await send(message)

        try:
            self._access.check(scope, headers)
            if scope["method"] == "POST":
                with self._slot(headers, receive) as receiving:
                    async with asyncio.timeout(self._limits.seconds):
                        await self._app(scope, receiving, sending)
                if status == 200:
                    self._metrics.seconds.observe(time.perf_counter() - began)
            else:
                await self._app(scope, receive, sending)
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as error:
            late = HTTPException(504, f"The request was not done within {self._limits.seconds:g} s; send fewer frames.")
            if not status:
                await refusal(late if isinstance(error, TimeoutError) else error)(scope, receive, sending)
            elif not isinstance(error, TimeoutError):  # the reply has begun, so only the log can say it
                log_failure(error)
        self._metrics.requests.labels(getattr(scope.get("route"), "path", "none"), status).inc()

    @contextmanager
    def _slot(self, headers: dict[bytes, bytes], receive: Receive) -> Iterator[Receive]:
        limits, size, arriving = self._limits, 0, True
        allowance = min(limits.grace_seconds, limits.stall_seconds)  # waiting spends it, and bytes earn more

        async def receiving() -> Message:
            nonlocal size, arriving, allowance
            if not arriving:
                return await receive()
            asked = time.monotonic()
            try:
                async with asyncio.timeout(allowance):
                    message = await receive()
            except TimeoutError:
                sentence = f"The upload stopped before its end, or fell below {limits.least_rate:,} bytes a second."
                raise HTTPException(408, sentence, {"Connection": "close"}) from None
            more, arriving = len(message.get("body", b"")), message.get("more_body", False)
            allowance = min(allowance - (time.monotonic() - asked) + more / limits.least_rate, limits.stall_seconds)
            self._check_room(size + more, more)
            size, self._bytes = size + more, self._bytes + more
            return message

        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise HTTPException(415, "Send the upload as it is, with no Content-Encoding.")
        stated = int(headers.get(b"content-length", 0))
        self._check_room(stated, stated, requests=1)
        self._requests += 1
        try:
            yield receiving
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    def _check_room(self, size: int, more: int, requests: int = 0) -> None:
        limits = self._limits
        if size > limits.bytes:
            raise HTTPException(413, f"An upload holds up to {limits.bytes:,} bytes, and this one is larger.")
        if self._requests + requests > limits.requests or self._bytes + more > _FULL_UPLOADS * limits.bytes:
            raise HTTPException(503, "The server's queue is full; try again shortly.", {"Retry-After": "1"})
