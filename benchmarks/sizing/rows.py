"""What is timed, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Setup:
    """One model on so many threads, and the frames that it is given."""

    label: str  # the model as the user named it
    bundle: Path
    device: str
    backend: str
    threads: int
    tokens: int | None  # forced; None for the model's own captions
    files: Sequence[bytes]


@dataclass(frozen=True)
class Row:
    """One measurement. It has either a `batch` or an arrival `rate`."""

    model: str
    precision: str
    backend: str
    device: str
    threads: int
    batch: int | None
    rate: float | None  # requests a second
    frames: int
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    frames_per_s: float
    captioned: float  # the share with status `ok`. An unsuitable frame is quick, since it gets no caption
    rejected: float | None  # the share that the server turned away
    peak_memory_mb: int | None


def percentiles(ms: Sequence[float]) -> dict[str, Any]:
    """Returns a row's three latencies."""
    return {f"p{rank}_ms": round(float(np.percentile(ms, rank)), 1) if ms else None for rank in (50, 95, 99)}
