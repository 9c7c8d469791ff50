"""The `serve` command."""

import signal
from argparse import Namespace

from ...engine.result import NOTICE
from ..reporting.text import setup_of, tell
from .extras import require
from .models import load


def serve(args: Namespace) -> int:
    require("serve", "serve")
    from ..server import Access, Limits, application
    from ..server.listening import listen, quiet_server, read_token, url_of

    token = read_token()
    with listen(args.host, args.port, bool(token)) as listener, load(args) as captioner:
        captioner.warm_up()
        limits = Limits(args.queue, args.max_megabytes * 1_000_000, args.max_frames, args.timeout)
        app = application(captioner, limits, Access(token, [args.host, *args.allow_host]))
        server = quiet_server(app, args.timeout)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn drains, and then raises the signal again
            signal.signal(number, server.handle_exit)
        tell(f"Serving at {url_of(listener)} ({setup_of(captioner)}). {NOTICE}")
        server.run([listener])
    return 0
