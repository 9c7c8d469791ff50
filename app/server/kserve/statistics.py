"""The counts of Triton's statistics extension, for inference requests."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .inference import VERSION


class Statistics:
    def __init__(self, model: str) -> None:
        self._model, self._lock, self._last_ms = model, threading.Lock(), 0
        self._totals = {name: {"count": 0, "ns": 0} for name in ("success", "fail", "queue", "compute_infer")}

    @contextmanager
    def counted(self, arrived: float, final: bool = True) -> Iterator[None]:
        """Counts the block as the work of a request that arrived at that time, on the monotonic clock.

        Unless the block is its `final` work, only a failure counts.
        """
        began = time.monotonic()
        try:
            yield
        except Exception:
            self._add(fail=time.monotonic() - arrived)
            raise
        if final:
            now = time.monotonic()
            self._add(success=now - arrived, queue=began - arrived, compute_infer=now - began)

    def _add(self, **seconds: float) -> None:
        with self._lock:
            self._last_ms = round(1000 * time.time())
            for name, spent in seconds.items():
                self._totals[name]["count"] += 1
                self._totals[name]["ns"] += round(1e9 * spent)

    def report(self) -> dict[str, Any]:
        """Returns the body of a reply to `stats`."""
        with self._lock:
            totals = {name: dict(total) for name, total in self._totals.items()}
        done = totals["success"]["count"]
        model = {"name": self._model, "version": VERSION, "last_inference": self._last_ms}
        model |= {"inference_count": done, "execution_count": done, "inference_stats": totals, "batch_stats": []}
        return {"model_stats": [model]}
