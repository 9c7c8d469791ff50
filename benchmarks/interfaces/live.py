"""The live page's frame rate, lag and memory, in Chromium: `python -m lesioncap.benchmarks.interfaces.live`."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from ...training.synthetic import synthetic_frame

RATE, SIZE, BITS_A_SECOND = 30, (1920, 1080), 8_000_000
_LOOP_S, _WARM_UP_S, _SAMPLES = 4, 3, 10
# It counts the frames that reach the screen, and notes each result's age when the page is next painted.
_PROBE = """(slowMs) => {
  window.probe = { frames: 0, lags: [] };
  let sentMs, waiting = false;
  const [parse, frame, result] = [JSON.parse, showFrame, showResult];
  JSON.parse = (text) => { const news = parse(text); sentMs = news.sent_ms; return news; };
  showFrame = async (...given) => {
    await frame(...given);
    if (slowMs) await new Promise((done) => setTimeout(done, slowMs));
    if (!waiting) requestAnimationFrame(() => { probe.frames++; waiting = false; });
    waiting = true;
  };
  showResult = (given) => {
    const dueMs = sentMs - given.age_ms;
    result(given);
    requestAnimationFrame(() => probe.lags.push(Date.now() - dueMs));
  };
}"""


def write_clip(path: Path, seconds: float) -> None:
    """Writes H.264 of moving phantoms with a sensor's noise. A few seconds are encoded, and their packets repeated."""
    rng, (width, height) = np.random.default_rng(0), SIZE
    scenes = [cv2.resize(synthetic_frame("lux", index, index).pixels, (height * 5 // 4, height)) for index in range(4)]
    noise = rng.integers(0, 6, (2 * height, *scenes[0].shape[1:]), np.uint8)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=RATE, options={"preset": "veryfast", "tune": "zerolatency", "g": "30"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt, codec.bit_rate = width, height, "yuv420p", BITS_A_SECOND
        packets = []
        for index in range(_LOOP_S * RATE):
            scene = cv2.add(np.roll(scenes[index // RATE], index % RATE, 1), noise[rng.integers(height) :][:height])
            screen = cv2.copyMakeBorder(scene, 0, 0, width - scene.shape[1], 0, cv2.BORDER_CONSTANT)
            packets += stream.encode(av.VideoFrame.from_ndarray(np.asarray(screen, np.uint8), "rgb24"))
        for index in range(round(seconds * RATE)):
            packet = av.Packet(bytes(original := packets[index % len(packets)]))
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, RATE), original.is_keyframe
            packet.pts = packet.dts = index
            file.mux(packet)


def measure(clip: Path, seconds: float, slow_ms: int, arguments: list[str]) -> dict[str, Any]:
    """Watches `live --view` for that long, in a browser that takes `slow_ms` more over each frame."""
    command = [sys.executable, "-m", "lesioncap.app", "live", str(clip), "--view", "--port", "0", "--json", *arguments]
    with sync_playwright() as playwright, tempfile.TemporaryFile() as records:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": SIZE[0], "height": SIZE[1]})
        with subprocess.Popen(command, stdout=records, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                page.goto(process.stderr.readline().split()[-1])
                page.wait_for_timeout(1000 * _WARM_UP_S)
                page.evaluate(_PROBE, slow_ms)
                began, resident = time.monotonic(), []
                for _ in range(_SAMPLES):
                    page.wait_for_timeout(1000 * seconds / _SAMPLES)
                    resident.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
                probe, elapsed = page.evaluate("probe"), time.monotonic() - began
                page_mb = page.evaluate("performance.memory.usedJSHeapSize") / 1e6
            finally:
                process.terminate()
        records.seek(0)
        results = [record for record in map(json.loads, records) if record["time_s"] > _WARM_UP_S]
    return {
        "shown_a_second": round(probe["frames"] / elapsed, 1),
        "results_a_second": round(len(results) / (results[-1]["time_s"] - _WARM_UP_S), 1),
        "lag_on_the_page_ms": _percentiles(probe["lags"]),
        "lag_in_the_engine_ms": _percentiles([record["latency_ms"] for record in results]),
        "resident_mb": resident,
        "page_heap_mb": round(page_mb),
    }


def _percentiles(values: list[float]) -> dict[str, int]:
    return {f"p{percent}": round(float(np.percentile(values, percent))) for percent in (50, 95, 99)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `lesioncap live`.")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--slow-ms", type=int, default=0, help="hold the browser up for this long at each frame")
    args, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
        write_clip(video := Path(scratch, "clip.mp4"), args.seconds + 20)
        print(json.dumps(measure(video, args.seconds, args.slow_ms, others), indent=1))
