"""The fused graph kernels against the PyTorch stage, on maps chosen to break them."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from ...engine.errors import ModelError
from ...kernels.graph import GraphKernels
from ...models.colitis.graph import GraphStage, LesionGraph
from ...models.config import GraphConfig

Arrays = dict[str, np.ndarray]
# Runs the kernels with these weights on `visual` and `heat`, and fills the other arrays.
Runner = Callable[[GraphKernels, Mapping[str, np.ndarray], Arrays], None]


def heat_maps(grid: int, random: int = 4) -> Arrays:
    rng = np.random.default_rng(0)
    row, column = np.mgrid[:grid, :grid]
    lit = {
        "no lesion": row < 0,
        "one": (abs(row - grid // 2) < 2) & (column < grid // 2),
        "whole field": row >= 0,
        "more than the limit": (row % 2 == 0) & (column % 2 == 0),
        "touching corners": row == column,
        "spiral": _spiral(grid),
        "negative cosines": (row < 2) & (column < 2) | (row >= grid - 2) & (column >= grid - 3),
    }
    maps = {name: np.where(cells, rng.uniform(0.55, 1, cells.shape), 0.3) for name, cells in lit.items()}
    maps["equal masses"] = lit["more than the limit"] * 0.75
    maps |= {f"random {i}": rng.random((grid, grid)) ** rng.uniform(1, 4) for i in range(random)}
    return {name: heat.astype(np.float32).ravel() for name, heat in maps.items()}


def _spiral(grid: int) -> np.ndarray:
    cells = np.zeros((grid, grid), bool)
    cells[0, 0], place, heading = True, np.array([0, 0]), np.array([0, 1])
    for length in [grid - 1, *np.repeat(range(grid - 1, 0, -2), 2)]:
        for _ in range(length):
            place += heading
            cells[*place] = True
        heading = np.array([heading[1], -heading[0]])
    return cells


@torch.no_grad()
def check_kernels(run: Runner, config: GraphConfig, grid: int, width: int, half: bool, kinds: int = 1) -> float:
    """Returns the largest error of the nodes, or raises. The reference is fp32 on the same rounded weights."""
    generator, real = torch.Generator().manual_seed(0), torch.float16 if half else torch.float32
    stage, maps = GraphStage(config, grid, width, kinds).eval(), heat_maps(grid)
    for parameter in stage.parameters():
        parameter.copy_((torch.randn(parameter.shape, generator=generator) * 0.1).to(real))
    visual = torch.randn(len(maps), grid * grid, width, generator=generator)
    opposed = visual[list(maps).index("negative cosines")]
    opposed.copy_(opposed[0] * torch.linspace(1, -1, grid * grid)[:, None])
    visual, heat = visual.to(real), torch.from_numpy(np.stack(list(maps.values())))
    heat = torch.cat([heat.roll(kind, 0) for kind in range(kinds)], 1)  # each case meets another as its second map
    wanted = dict(zip(LesionGraph._fields, (t.numpy() for t in stage(visual.float(), heat)), strict=True))

    settings = (config.threshold, config.sigma, config.spatial_weight, config.cosine_weight)
    kernels = GraphKernels(grid, config.nodes, width, config.hidden, half, *settings, kinds)
    got = {name: np.full_like(values, -7) for name, values in wanted.items()}
    state = {f"graph.{name}": value.numpy() for name, value in stage.state_dict().items()}
    run(kernels, kernels.weights(state), {"visual": visual.numpy(), "heat": heat.numpy(), **got})
    for name, values in wanted.items():
        for case, ours, theirs in zip(maps, got[name], values, strict=True):
            if not np.allclose(ours, theirs, rtol=1e-4, atol=1e-4):
                raise ModelError(f"The fused kernels' `{name}` differs from PyTorch's on the map `{case}`.")
    return float(np.abs(got["nodes"] - wanted["nodes"]).max())
