"""The server of the live page. A page asks for what it lacks and asks again once it has drawn it, so nothing queues."""

import asyncio
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ...reporting.html import asset, document
from ...server import Access, Limits
from ...server.admission import Admission
from ...server.listening import quiet_server
from ...server.metrics import Metrics
from ...server.replies import page_reply, refusal, reply
from ..screen import Screen, Seen

_HEARTBEAT_S = 0.25  # the longest that a page waits for an answer
_FAREWELL_S = 0.4  # for pages to hear that the run has ended
_WIDTHS = (160, 3840)
_LIMITS = Limits(requests=4, bytes=1000, frames=1, seconds=10)


def application(screen: Screen, about: dict[str, Any], access: Access) -> ASGIApp:
    """`about` heads the page. It is sent apart from it, since the page needs no token."""
    body, script, style = (asset(f"live.{kind}", __package__) for kind in ("html", "js", "css"))
    page = document("lesioncap live", body, script, style, connect="'self'")
    changed = asyncio.Event()

    async def home(_: Request) -> Response:
        return page_reply(page)

    async def heading(_: Request) -> Response:
        return reply(about)

    async def news(request: Request) -> Response:
        try:
            seen = msgspec.convert(dict(request.query_params), Seen, strict=False)
            width = min(max(int(request.query_params.get("width", 1280)), _WIDTHS[0]), _WIDTHS[1])
        except ValueError:
            raise HTTPException(422, "Each value must be a whole number.") from None
        loop = asyncio.get_running_loop()
        screen.on_change = lambda: loop.is_closed() or loop.call_soon_threadsafe(changed.set)
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                while screen.latest == seen:
                    changed.clear()
                    await changed.wait()
        return Response(screen.news(seen, width), media_type="application/octet-stream")

    async def keep(_: Request) -> Response:
        if not (kept := await asyncio.to_thread(screen.keep)):
            raise HTTPException(409, "There is no fresh result to keep.")
        return reply(kept)

    async def refuse(_: Request, error: Exception) -> Response:
        return refusal(error)

    routes = [Route("/", home), Route("/about", heading), Route("/news", news), Route("/keep", keep, methods=["POST"])]
    return Admission(Starlette(routes=routes, exception_handlers={HTTPException: refuse}), _LIMITS, access, Metrics())


@contextmanager
def serving(screen: Screen, about: dict[str, Any], listener: socket.socket, token: str) -> Iterator[None]:
    """Serves the page on another thread."""
    server = quiet_server(application(screen, about, Access(token)), drain_seconds=1)
    thread = threading.Thread(target=server.run, args=([listener],), name="lesioncap-view", daemon=True)
    thread.start()
    try:
        yield
    finally:
        screen.end()
        time.sleep(_FAREWELL_S)
        screen.on_change, server.should_exit = lambda: None, True
        thread.join(2)
