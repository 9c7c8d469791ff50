"""The `serve` command: the socket, the token, and uvicorn."""

import ipaddress
import logging
import os
import signal
import socket
import warnings
from argparse import Namespace

from ...engine import InputError
from ...engine.result import NOTICE
from ..reporting.text import setup_of, tell
from .extras import require
from .models import load

TOKEN = "LESIONCAP_TOKEN"  # not an argument, which every user of the machine could read
_SHORTEST_TOKEN = 16


def serve(args: Namespace) -> int:
    require("serve", "serve")
    import uvicorn

    from ..server import Access, Limits, application

    token = os.environ.get(TOKEN, "").strip()
    if token and not (len(token) >= _SHORTEST_TOKEN and token.isascii()):
        raise InputError(f"{TOKEN} must be at least {_SHORTEST_TOKEN} ASCII characters.")
    # A library's warning or log may quote an upload.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with _listen(args.host, args.port, bool(token)) as listener, load(args) as captioner:
        captioner.warm_up()
        limits = Limits(args.queue, args.max_megabytes * 1_000_000, args.max_frames, args.timeout)
        config = uvicorn.Config(
            application(captioner, limits, Access(token, [args.host, *args.allow_host])),
            ws="none",
            lifespan="off",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=args.timeout,  # or a client that never reads its reply would hold the exit
        )
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn drains, and then raises the signal again
            signal.signal(number, server.handle_exit)
        host, port = listener.getsockname()[:2]
        tell(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port} ({setup_of(captioner)}). {NOTICE}")
        server.run([listener])
    return 0


def _listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(f"Other machines can reach {host}, so set {TOKEN} to a secret for clients to send.")
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.") from None
