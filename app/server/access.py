"""Who may ask: no other web origin, and only those with the token, if there is one."""

import hmac
import re
from collections.abc import Iterable

from starlette.exceptions import HTTPException
from starlette.types import Scope

_OPEN = {"/", "/v2/health/live", "/v2/health/ready"}  # the page asks for the token itself, and probes have none
_HOST = re.compile(rb"(?:\d+\.\d+\.\d+\.\d+|\[[0-9a-f:.]+\]|(?P<name>[\w.-]+))(?::\d+)?")


class Access:
    def __init__(self, token: str = "", names: Iterable[str] = ()) -> None:
        self.token = token.encode()
        # None stands for an address. A page can point its own name at this machine, but not an address.
        self._names = {None, b"localhost", *(name.lower().encode() for name in names)}

    def check(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        """Raises `HTTPException` for an unknown host name, another origin or a wrong token."""
        host = headers.get(b"host", b"").lower()
        if not (match := _HOST.fullmatch(host)) or match["name"] not in self._names:
            raise HTTPException(403, "The server is not known by this host name; start it with --allow-host NAME.")
        origin = headers.get(b"origin")
        foreign = origin is not None and origin.lower() not in (b"http://" + host, b"https://" + host)
        linked = scope["method"] == "GET" and scope["path"] == "/" and headers.get(b"sec-fetch-dest") == b"document"
        if foreign or not (linked or headers.get(b"sec-fetch-site", b"none") in (b"none", b"same-origin")):
            raise HTTPException(403, "Requests from other web origins are refused.")
        if self.token and scope["path"] not in _OPEN:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self.token):
                sentence = "Send the server's token, as `Authorization: Bearer TOKEN`."
                if scheme.lower() == b"bearer" and token.strip():
                    sentence = "That token is not the server's."
                raise HTTPException(401, sentence, {"WWW-Authenticate": "Bearer"})
