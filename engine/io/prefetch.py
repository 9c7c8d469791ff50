"""Iterators' items, made on other threads while their consumer works."""

import queue
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

_STALLED_SECONDS = 2


def prefetch[T](items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Yields the items, up to `depth` of which are made ahead. An exception is raised in its item's place.

    Close the generator to stop the thread.
    """
    ready: queue.Queue[T | BaseException] = queue.Queue(depth)
    closed = threading.Event()

    def fill() -> None:
        try:
            while not closed.is_set():
                ready.put(next(items))
        except BaseException as end:  # StopIteration too
            if not closed.is_set():
                ready.put(end)

    thread = threading.Thread(target=fill, name="lesioncap-prefetch", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), BaseException):
            yield item
        if not isinstance(item, StopIteration):
            raise item
    finally:
        closed.set()
        with suppress(queue.Empty):
            while True:
                ready.get_nowait()
        if thread is not threading.current_thread():  # the garbage collector may close a generator on any thread
            thread.join(_STALLED_SECONDS)  # so that no codec is still running when Python exits


def chain_in_parallel[T](iterators: Iterable[Iterator[T]], threads: int) -> Generator[T, None, None]:
    """Yields each iterator's items in turn, while the next `threads` iterators make their first items side by side."""
    with ThreadPoolExecutor(threads, "lesioncap-prefetch") as pool:
        starting = ((pool.submit(list, islice(items, 1)), items) for items in iterators)
        started = deque(islice(starting, threads))
        while started:
            first, rest = started.popleft()
            started.extend(islice(starting, 1))
            yield from first.result()
            yield from rest
