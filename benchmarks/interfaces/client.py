"""A server in a process of its own, and a client of it that costs next to nothing."""

import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from ...engine import LesioncapError


@dataclass(frozen=True)
class Served:
    process: subprocess.Popen[str]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def served(*arguments: object) -> Iterator[Served]:
    """`lesioncap serve` in a process of its own, on a free port."""
    command = [sys.executable, "-m", "lesioncap.app", "serve", "--port", "0", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "LESIONCAP_TOKEN"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, text=True, stdout=pipe, stderr=subprocess.STDOUT) as process:
        try:
            said = ""
            for said in process.stdout or ():
                if found := re.match(r"Serving at http://127\.0\.0\.1:(\d+)", said):
                    yield Served(process, int(found[1]))
                    return
            raise LesioncapError(f"The server did not start: {said.strip()}")
        finally:
            process.kill()


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes
    ms: float


@dataclass(frozen=True)
class Connection:
    """The least of clients, since it shares the server's cores and a full one would be most of what is measured."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def post(self, file: bytes, query: str = "") -> Reply:
        began = time.perf_counter()
        request = f"POST /v1/caption{query} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(file)}\r\n\r\n"
        self.writer.write(request.encode() + file)
        head = await self.reader.readuntil(b"\r\n\r\n")
        body = await self.reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        return Reply(int(head.split()[1]), body, 1000 * (time.perf_counter() - began))


@asynccontextmanager
async def connected(server: Served) -> AsyncIterator[Connection]:
    connection = Connection(*await asyncio.open_connection("127.0.0.1", server.port))
    try:
        yield connection
    finally:
        connection.writer.close()
