"""What the scheduler asks of a back end: buffers, and stages run on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..errors import DeviceError

Buffer = Any  # the back end's own array type; slicing its first axis gives a view
Run = Callable[[], None]

GRAPH_STAGE = "graph"  # a stage of this name is the lesion graph of kernels/graph.py
GPU_ROWS = 8
STAGE_STEP = "stage"  # the decode step as the bundle's own `step` stage, which every back end has


class Backend(ABC):
    """Work is queued in order. Only a read need wait for it."""

    name: str
    device: str  # "cpu" or "cuda", for the record; behaviour goes by the capabilities below
    precision: str  # what really runs
    identity: str  # the runtime, its version and the hardware: what a passed golden check holds for

    rows = 16  # batch slots: frames or captions at once
    encode_rows = 1  # frames worth encoding together. On a CPU one fills the cores, and more only spill the caches
    overlaps = False  # whether `concurrently` gains anything
    asynchronous = False  # whether waiting for a result is costly, so that greedy search should stay on the device
    buckets: tuple[int, ...] = ()  # if any, stages are bound only to this many rows from row 0, and captured
    beams: tuple[int, ...] | None = None  # if any, the only beam counts that it can run
    steps: tuple[str, ...] = (STAGE_STEP,)  # its implementations of the decode step, the more exact first
    step = STAGE_STEP  # the one in use

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        """Zeroed memory that never moves."""

    @abstractmethod
    def write(self, buffer: Buffer, values: np.ndarray) -> None:
        """Copies in an array of the buffer's shape and type."""

    @abstractmethod
    def read(self, buffer: Buffer) -> np.ndarray:
        """A copy that the caller owns."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None: ...

    @abstractmethod
    def bind(self, stage: str, inputs: dict[str, Buffer], outputs: dict[str, Buffer]) -> Run:
        """A function that runs the stage on these buffers."""

    def read_many(self, buffers: Sequence[Buffer]) -> list[np.ndarray]:
        """A copy of each buffer, for one wait."""
        return [self.read(buffer) for buffer in buffers]

    def bind_side(self, stage: str, inputs: dict[str, Buffer], outputs: dict[str, Buffer]) -> Run:
        """As `bind`, for a stage that may also be given to `concurrently`."""
        return self.bind(stage, inputs, outputs)

    def concurrently(self, side: Run, main: Run) -> Run:
        """Runs a stage from `bind_side` and other work at the same time. What is queued next waits for both."""

        def both() -> None:
            with ThreadPoolExecutor(1) as pool:
                other = pool.submit(side)
                main()
                other.result()

        return both

    def capture(self, run: Run) -> Run:
        """The same work as a CUDA graph, where the back end has `buckets`. It may call `run` to warm up."""
        return run

    def reopened(self) -> "Backend":
        """The same back end, opened afresh in a process that has forked since."""
        raise DeviceError(
            f"{self.name} on {self.device} cannot be used after a fork; load the model in a process that was spawned."
        )

    def use_step(self, step: str) -> None:
        """Chooses one of `steps` for the decoders that are opened from now on."""
        self.step = step

    @staticmethod
    def call[T](work: Callable[[], T]) -> T:
        """Returns `work()`, run on the thread that owns the device. Many calls within one cost less than apart."""
        return work()

    @property
    def step_precision(self) -> str:
        """Of the decode step's weights."""
        return self.precision

    def describe(self) -> dict[str, str]:
        """What a record says of the back end."""
        return {"precision": self.precision, "backend": self.name, "device": self.device}
