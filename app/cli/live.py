"""The `live` command: always the newest frame of a camera, a stream, or a file played in real time."""

import json
import signal
import threading
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from uuid import uuid4

from ...engine import Captioner, Frame, Result
from ...engine.backends.onnxruntime import default_threads
from ..batch.worker import Options
from ..families.registry import REPORTERS
from ..live.latency import Latencies
from ..live.newest import NewestFrame
from ..live.recorder import Recorder
from ..live.screen import Captioned, Screen
from ..live.sources import LiveSource
from ..reporting.html import about
from ..reporting.smoothing import LiveSmoother
from ..reporting.terminal import as_text
from ..reporting.text import printable, setup_of, sign_off, tell
from .caption import load_checked, read_options
from .extras import require


def live(args: Namespace) -> int:
    options, stop = read_options(args), threading.Event()
    source = LiveSource(args.source, options.colour_matrix)
    if args.view:
        require("serve", "live --view")
        args.threads = args.threads or max(default_threads() - 1, 1)  # the video and the browser need a core
    captioner = load_checked(args, options)
    captioner.warm_up()
    with ExitStack() as stack:
        stack.enter_context(_stopping_on_signals(stop))
        recorder = None
        if args.out:
            recorder = Recorder(args.out, source, captioner.bundle.manifest, options.overlays, stack)
        try:
            with ExitStack() as viewing:
                screen = _open_screen(args.port, source, captioner, recorder, viewing) if args.view else None
                with closing(NewestFrame(source, stop, args.seconds, screen.watch if screen else None)) as newest:
                    statuses = _caption(newest, captioner, options, args.json, screen, recorder)
        finally:
            if recorder:  # whatever ended the run, what was seen gets its report
                recorder.finish()
    sign_off(setup_of(captioner), statuses)
    return 1 if statuses["error"] or (recorder and recorder.lacks_an_output) else 0


def _caption(
    newest: NewestFrame,
    captioner: Captioner,
    options: Options,
    as_json: bool,
    screen: Screen | None,
    recorder: Recorder | None,
) -> Counter[str]:
    """Captions the frames, hands each result on, and returns how many had each status."""
    reporter, smoother, latencies = REPORTERS[captioner.bundle.manifest.family], LiveSmoother(), Latencies()
    statuses: Counter[str] = Counter()
    done, problem = 0, None
    for frame, due in newest:
        # With `caption_many`, a failure is a result.
        (result,) = captioner.caption_many(
            iter([options.apply(frame) if isinstance(frame, Frame) else frame]), **options.decoding
        )
        statuses[result.status] += 1
        if not isinstance(frame, Frame):
            problem = frame.reason
            if recorder:
                recorder.add(None, result, {})
            continue
        done, latency = done + 1, 1000 * (time.monotonic() - due)
        latencies.add(latency)
        steady = _steady_grade(result, smoother)
        figures = {"steady_grade": steady, "dropped": newest.dropped, "latency_ms": round(latency, 1)}
        if screen:
            screen.show(Captioned(frame, result, due, steady))
        if recorder:
            recorder.add(frame, result, figures)
        if as_json:
            print(json.dumps(result.to_dict() | figures), flush=True)
        else:
            grade = f"steady grade: {reporter.grade_name(steady)} | " if steady else ""
            print(f"{as_text(result, reporter)}\n  {grade}{newest.dropped} dropped | {latencies}", flush=True)
    if problem:
        tell(f"lesioncap: {problem}")
    if done:
        tell(f"{done} of {newest.arrived} frames captioned, {newest.arrived - done} dropped; {latencies}.")
    return statuses


def _steady_grade(result: Result, smoother: LiveSmoother) -> str | None:
    if not result.grade:
        return None
    labels = list(result.grade.probabilities)
    return labels[smoother.update(result.time_s or 0, labels.index(result.grade.label))]


def _open_screen(
    port: int, source: LiveSource, captioner: Captioner, recorder: Recorder | None, stack: ExitStack
) -> Screen:
    from ..live.view import serving
    from ..server.listening import listen, read_token, url_of

    manifest, token = captioner.bundle.manifest, read_token()
    screen = Screen(REPORTERS[manifest.family], recorder.keep_newest if recorder else None)
    model = {"name": manifest.name, "precision": captioner.backend.precision, "caveat": manifest.caveat}
    heading = about(model, REPORTERS[manifest.family]) | {"source": printable(source.name), "run": uuid4().hex}
    listener = stack.enter_context(listen("127.0.0.1", port, bool(token)))
    tell(f"The live page is at {url_of(listener)}")
    stack.enter_context(serving(screen, heading, listener, token))
    return screen


@contextmanager
def _stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    """Ctrl-C is how a camera is stopped, so it ends the run in good order and cuts no file short."""
    earlier = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
