"""A back end against PyTorch, beyond what the golden check compares."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...engine.decoding.search import DecodingParams
from ...engine.errors import ModelError
from ...engine.runtime.pipeline import Pipeline
from ...export.bundle import check_stages
from ...kernels.graph import GraphKernels
from ...models.backend import torch_pipeline
from ...models.checkpoint import Header
from ...models.network import Network
from .graph_parity import Arrays, check_kernels


def check_backend(pipeline: Pipeline, model: Network, frames: Sequence[np.ndarray]) -> dict[str, Any]:
    """Says which comparisons passed, or raises `ModelError`."""
    check_a_b_a(pipeline, *frames[:2])
    check_stages(pipeline, torch_pipeline(model, Header(pipeline.manifest.name, model.config)), frames[0])
    return {"a_b_a": "passed", "stage_parity": "passed"}


def check_a_b_a(pipeline: Pipeline, first: np.ndarray, second: np.ndarray) -> None:
    """A captured graph that kept a stale address or value gives B for the third frame, or A for the second."""
    outputs, decoded = [], "trace" if pipeline.backend.asynchronous else "logits"
    for frame in (first, second, first):
        pipeline.infer([pipeline.probe(frame)], DecodingParams(20, 20), check_suitability=False)
        outputs.append((pipeline.evidence(range(1))[1], pipeline.decoder().space.read(decoded, range(1))))
    if not all(np.array_equal(a, again) and not np.array_equal(a, b) for a, b, again in zip(*outputs, strict=True)):
        raise ModelError("Frames A, B, A did not give A's result twice and B's once.")


def check_graph_kernels(config: Any) -> dict[str, float]:
    """The largest error of the fused graph stage on the GPU, for a LUX configuration, in each precision."""
    check = partial(check_kernels, _launch, config.graph, config.preprocessing.grid, config.decoder.width)
    return {"fp16": check(True, config.maps), "fp32": check(False, config.maps)}


def _launch(kernels: GraphKernels, weights: Mapping[str, np.ndarray], tensors: Arrays) -> None:
    from ...engine.backends.cuda.graph_stage import FusedGraph
    from ...engine.backends.cuda.stream import Stream

    stream = Stream()
    buffers = stream.upload(tensors)
    run = FusedGraph(stream, kernels, weights).bind(buffers)
    for _ in range(2):  # the second run shows that the first left its counters ready
        run()
    for name, values in zip(buffers, stream.read(list(buffers.values())), strict=True):
        tensors[name][...] = values
