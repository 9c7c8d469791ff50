"""LUX's graph stage as fused CUDA kernels."""

from collections.abc import Mapping

import numpy as np
from safetensors import safe_open

from ....kernels.graph import WEIGHTS, GraphKernels
from ...bundle.manifest import WEIGHTS as WEIGHTS_FILE
from ...bundle.manifest import Bundle, Manifest
from ..base import GRAPH_STAGE
from .stream import DeviceArray, KernelSequence, Stream


def graph_kernels(manifest: Manifest) -> GraphKernels:
    graph, visual = manifest.model["graph"], manifest.stages[GRAPH_STAGE].inputs["visual"]
    return GraphKernels(
        manifest.preprocessing.grid,
        graph["nodes"],
        int(visual.shape[2]),
        graph["hidden"],
        visual.dtype == "float16",
        **{name: float(graph[name]) for name in ("threshold", "sigma", "spatial_weight", "cosine_weight")},
        maps=len(manifest.model.get("lesions", ())) or 1,
    )


class FusedGraph:
    def __init__(self, stream: Stream, kernels: GraphKernels, weights: Mapping[str, np.ndarray]) -> None:
        self.stream, self.kernels, self._weights = stream, kernels, stream.upload(weights)

    @classmethod
    def of(cls, stream: Stream, bundle: Bundle) -> "FusedGraph | None":
        """None where there is no graph stage, or one larger than the kernels take, which then runs as exported."""
        if GRAPH_STAGE not in bundle.manifest.stages or not (kernels := graph_kernels(bundle.manifest)).supported:
            return None
        with safe_open(bundle.path(WEIGHTS_FILE), "np") as file:
            return cls(stream, kernels, kernels.weights({name: file.get_tensor(name) for name in WEIGHTS.values()}))

    def bind(self, tensors: dict[str, DeviceArray]) -> KernelSequence:
        """The stage, on its input and output buffers."""
        kernels, frames = self.kernels, tensors["visual"].shape[0]
        if "lesion_maps" in tensors:
            tensors = tensors | {"heat": tensors["lesion_maps"]}
        scratch = {name: self.stream.allocate(shape, "float32") for name, shape in kernels.scratch(frames).items()}
        buffers = tensors | self._weights | scratch
        return KernelSequence(self.stream, kernels.program(), kernels.launches(frames), buffers)
