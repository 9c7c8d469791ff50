"""`--threads`, for the commands that make models."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import cv2

from ...engine.backends.onnxruntime import CHOSEN_THREADS


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Gives ONNX Runtime, OpenCV and PyTorch that many threads each. None leaves each its own default."""
    with ExitStack() as stack:
        if count:
            stack.callback(CHOSEN_THREADS.reset, CHOSEN_THREADS.set(count))
            stack.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(count)
        if count and find_spec("torch"):  # `calibrate` needs none
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield
