"""For tests of the pages: a watched browser page, the accessibility check, a server, and a real RTSP source."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import uvicorn
from lesioncap.app.server import Access, Limits, application

AXE = Path(sys.prefix) / "node_modules/axe-core/axe.min.js"
LIMITS, TOKEN = Limits(requests=4, bytes=4_000_000, frames=5, seconds=120), "s" * 20
H264 = {"codec": "libx264", "pixels": "yuv420p", "preset": "ultrafast", "crf": "12", "g": "10"}
RTSP_SERVER = """
import sys, gi
gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer
Gst.init(None)
server, factory = GstRtspServer.RTSPServer(address="127.0.0.1", service=sys.argv[2]), GstRtspServer.RTSPMediaFactory()
factory.set_launch(f"( filesrc location={sys.argv[1]} ! qtdemux ! rtph264pay name=pay0 config-interval=-1 )")
server.get_mount_points().add_factory("/scope", factory)
server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
"""


@contextmanager
def watched(browser, allowed="", **options):
    """A page that must raise no error, and ask for nothing but addresses that begin with `allowed`."""
    context, faults = browser.new_context(**options), []
    page = context.new_page()
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
    own = ("file:", "data:", "blob:", *filter(None, [allowed]))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    try:
        yield page
    finally:
        context.close()
    assert not faults, faults


def serious_violations(page):
    """What axe-core finds that is serious or critical."""
    if not AXE.exists():
        pytest.skip(f"needs axe-core: npm install --prefix {sys.prefix} axe-core")
    page.evaluate(AXE.read_text(encoding="utf-8") + "; 0")
    found = page.evaluate("axe.run().then((result) => result.violations)")
    return {v["id"]: v["nodes"][0]["html"][:200] for v in found if v["impact"] in ("serious", "critical")}


@contextmanager
def running(engine, token="", **limits):
    app = application(engine, replace(LIMITS, **limits), Access(token, ["scope.example"]))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        pool.submit(server.run, [listener])
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True


@contextmanager
def live(*arguments, token="", **options):
    """Yields the process, and the page's address if it has one."""
    command = [sys.executable, "-m", "lesioncap.app", "live", "--port", "0", "--threads", "1", *map(str, arguments)]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(command, env=os.environ | {"LESIONCAP_TOKEN": token}, **options) as process:
        try:
            said = process.stderr.readline().decode() if "--view" in arguments else ""
            yield process, said.strip().rpartition(" ")[2]
        finally:
            process.kill()


@contextmanager
def rtsp_server(video, port=0):
    """Serves an H.264 MP4 at rtsp://127.0.0.1:PORT/scope, and yields the port."""
    python = shutil.which("python3", path="/usr/bin")
    with subprocess.Popen([python or "false", "-c", RTSP_SERVER, video, str(port)], stdout=subprocess.PIPE) as server:
        try:
            if not (line := server.stdout.readline()):
                pytest.skip("needs GStreamer's RTSP server, for the system's Python")
            yield int(line)
        finally:
            server.kill()
