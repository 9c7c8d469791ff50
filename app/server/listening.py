"""The socket, the token and uvicorn, for `serve` and for `live --view`."""

import ipaddress
import logging
import os
import socket
import warnings

import uvicorn
from starlette.types import ASGIApp

from ...engine import InputError

TOKEN = "LESIONCAP_TOKEN"  # not an argument, which every user of the machine could read
_SHORTEST_TOKEN = 16


def read_token() -> str:
    """Returns the token that clients must send, which is empty if none is set."""
    token = os.environ.get(TOKEN, "").strip()
    if token and not (len(token) >= _SHORTEST_TOKEN and token.isascii()):
        raise InputError(f"{TOKEN} must be at least {_SHORTEST_TOKEN} ASCII characters.")
    return token


def listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(f"Other machines can reach {host}, so set {TOKEN} to a secret for clients to send.")
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def quiet_server(app: ASGIApp, drain_seconds: int) -> uvicorn.Server:
    """Returns a server that logs no request. It silences the libraries too, whose warnings may quote an upload."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=drain_seconds,  # or a client that never reads its reply would hold the exit
    )
    return uvicorn.Server(config)
