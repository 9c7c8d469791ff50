"""What the graph kernels are compiled with, and what they are launched on."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np

from .launch import Launch, Program, ceil_div

THREADS, TILE = 256, 32
# Each tensor that the kernels read, and its name in the model's state.
WEIGHTS = {
    "first": "graph.first.weight",
    "second": "graph.second.weight",
    "importance": "graph.importance",
    "zone_code": "graph.zone_code",
    "rank_code": "graph.rank_code",
}


@dataclass(frozen=True)
class GraphKernels:
    grid: int
    nodes: int
    width: int
    hidden: int
    half: bool
    threshold: float
    sigma: float
    spatial_weight: float
    cosine_weight: float
    maps: int = 1  # in a frame's `heat`: one for each kind of lesion

    @property
    def supported(self) -> bool:
        """A block has a thread for each cell and each output, and stages the nodes in 48 KB of shared memory."""
        return self.grid**2 <= THREADS and self.nodes <= THREADS // TILE and max(self.width, self.hidden) <= 1024

    def program(self) -> Program:
        return Program.of("graph.cu", asdict(self))

    def weights(self, state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Matrices as (inputs, outputs), so that neighbouring threads read neighbouring weights."""
        real = np.float16 if self.half else np.float32
        return {
            name: np.ascontiguousarray(state[key].T, real) if key.endswith(".weight") else state[key].astype(np.float32)
            for name, key in WEIGHTS.items()
        }

    def scratch(self, frames: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the 4-byte buffers between the launches. They must start as zeros."""
        rows = {"x": self.width, "centroids": 2, "edges": self.nodes, "hidden": self.hidden, "z": self.width}
        return {name: (frames, size * self.nodes) for name, size in rows.items()} | {"arrived": (frames,)}

    def launches(self, frames: int) -> list[Launch]:
        wide, narrow = (ceil_div(self.width, TILE), frames), (ceil_div(self.hidden, TILE), frames)
        by_map = (ceil_div(self.width, TILE), frames * self.maps)
        finishing = ("mass", "zone", "importance", "zone_code", "rank_code", "nodes")
        return [
            Launch("pool_regions", by_map, THREADS, ("visual", "heat", "x", "centroids", "mass", "owner", "zone")),
            Launch("first_layer", narrow, THREADS, ("x", "centroids", "mass", "first", "edges", "hidden")),
            Launch("second_layer", wide, THREADS, ("hidden", "edges", "second", "z", "arrived", *finishing)),
        ]
