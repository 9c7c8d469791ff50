"""For tests of the SDK, the server and the cluster."""

import io
import threading
import time
from contextlib import contextmanager

import pytest
from PIL import Image


def encoded(frame, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, kind, **options)
    return file.getvalue()


def untimed(record):
    return {name: value for name, value in record.items() if name != "timing_ms"}


def eventually(condition):
    limit = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.01)


class Brake:
    """Holds a captioner at each decode step until it is released, and notes how many frames shared each."""

    def __init__(self):
        self.reached, self.released, self.shared = threading.Event(), threading.Event(), []


@contextmanager
def braked(captioner):
    brake, scheduler = Brake(), captioner.pipeline.scheduler
    decode = scheduler._decode

    def held(family):
        brake.reached.set()
        assert brake.released.wait(60)
        tasks = decode(family)
        brake.shared.append(len(tasks))
        return tasks

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_decode", held)
        try:
            yield brake
        finally:
            brake.released.set()
