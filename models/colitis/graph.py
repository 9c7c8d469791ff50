"""The scene-lesion graph: heat map to regions to nodes, then the GCN. Fixed shapes, no loop on data."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine.decoding.search import MASK_VALUE
from ..config import GraphConfig

ZONES = 9  # the field in thirds, row by row


class LesionGraph(NamedTuple):
    nodes: Tensor  # (batch, nodes + 1, width); the last is eq. 8's descriptor
    mass: Tensor  # (batch, nodes): each region's summed heat, heaviest first in each map's run; 0 pads
    owner: Tensor  # int32 (batch, maps x cells): each cell's node, or -1
    zone: Tensor  # int32 (batch, nodes): the zone of each region's centroid


class Regions(nn.Module):
    blocks: Tensor
    coordinates: Tensor

    def __init__(self, config: GraphConfig, grid: int, maps: int = 1) -> None:
        super().__init__()
        self.config, self.grid, self.maps = config, grid, maps
        cell = torch.arange(grid * grid)
        row, column = cell // grid, cell % grid
        block = row // 2 * (grid // 2) + column // 2
        self.register_buffer("blocks", F.one_hot(block).T.float().contiguous(), persistent=False)
        self.register_buffer("coordinates", (torch.stack([column, row]) + 0.5) / grid, persistent=False)

    def forward(self, heat: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Takes (batch, maps x cells). Returns each map's equal share of the nodes, as (batch, nodes, cells)."""
        return torch.cat([self.heaviest(one, dtype) for one in heat.chunk(self.maps, 1)], 1)

    def weights(self, members: Tensor, heat: Tensor) -> Tensor:
        """Takes `forward`'s result and its input, and returns each node's heat in its own cells."""
        return (members.unflatten(1, (self.maps, -1)) * heat.unflatten(1, (self.maps, 1, -1))).flatten(1, 2)

    def heaviest(self, heat: Tensor, dtype: torch.dtype) -> Tensor:
        """One map's heaviest 8-connected regions above the threshold, as 0/1 rows over the cells.

        The cells of a 2x2 block all touch, so it is enough to connect blocks. Squaring their
        adjacency doubles its reach, which closes any shape in a fixed number of matmuls.
        """
        count = len(self.blocks)
        cells = self.blocks * (heat > self.config.threshold)[:, None]  # (batch, blocks, cells)
        active = cells.to(dtype)
        grown = F.max_pool2d(active.unflatten(2, (self.grid, self.grid)), 3, 1, 1).flatten(2)
        reach = (grown @ active.transpose(1, 2)).clamp(max=1)
        for _ in range((count - 1).bit_length()):
            reach = (reach @ reach).clamp(max=1)

        index = torch.arange(count, device=heat.device)
        earlier = index[None, :] < index[:, None]
        linked = reach.float()
        is_first = (linked * earlier).sum(2) == 0  # a region is represented by its first block
        mass = (linked * (cells * heat[:, None]).sum(2)[:, None]).sum(2) * is_first
        outranks = (mass[:, None] > mass[:, :, None]) | ((mass[:, None] == mass[:, :, None]) & earlier)
        ranks = torch.arange(self.config.nodes // self.maps, device=heat.device)[:, None]
        chosen = (outranks.float().sum(2)[:, None] == ranks) & (mass > 0)[:, None]
        return (chosen.to(dtype) @ reach @ active).float()

    def centroids(self, members: Tensor) -> Tensor:
        """Takes `forward`'s result, and returns each region's (x, y) from 0 to 1."""
        return (members[:, :, None] * self.coordinates).sum(3) / members.sum(2, keepdim=True).clamp(min=1)

    def zones(self, centroids: Tensor) -> Tensor:
        """Returns the cell of a 3 x 3 grid that each centroid lies in, row by row."""
        # The margin is less than any centroid's distance from a third, and more than any rounding.
        third = (3 * centroids + 0.01 / self.grid**3).floor().int()
        return 3 * third[:, :, 1] + third[:, :, 0]

    def owners(self, members: Tensor) -> Tensor:
        """Takes `forward`'s result, and returns the node of each cell of each map, or -1."""
        numbers = torch.arange(1, self.config.nodes + 1, device=members.device)[:, None]
        return (members * numbers).unflatten(1, (self.maps, -1)).sum(2).flatten(1).int() - 1


class GraphStage(nn.Module):
    def __init__(self, config: GraphConfig, grid: int, width: int, maps: int = 1) -> None:
        super().__init__()
        self.config, self.grid = config, grid
        self.first = nn.Linear(width, config.hidden, bias=False)
        self.second = nn.Linear(config.hidden, width, bias=False)
        self.importance = nn.Parameter(torch.zeros(width))
        # Eq. 5 pools away where a region lies, its kind and its rank, and a caption needs them.
        self.zone_code = nn.Parameter(torch.randn(ZONES, width))
        self.rank_code = nn.Parameter(torch.randn(config.nodes + 1, width))
        self.regions = Regions(config, grid, maps)

    def forward(self, visual: Tensor, heat: Tensor) -> LesionGraph:
        """Takes the visual tokens (batch, cells, width) and the maps (batch, maps x cells). Returns the graph."""
        dtype = self.first.weight.dtype
        members = self.regions(heat.detach(), dtype)  # (batch, nodes, cells)
        area = members.sum(2, keepdim=True).clamp(min=1)
        weights = self.regions.weights(members, heat)
        mass = weights.sum(2)
        present = (mass > 0).float()
        centroids = self.regions.centroids(members)
        x = ((weights / area).to(dtype) @ visual).float()  # eq. 5

        adjacency = self.adjacency(x, centroids, present).to(dtype)
        hidden = F.dropout(self.first(adjacency @ x.to(dtype)).relu(), self.config.dropout, self.training)
        z = self.second(adjacency @ hidden).relu().float()  # eq. 7, twice

        zone = self.regions.zones(centroids)
        z = (F.rms_norm(z, z.shape[-1:], eps=1e-6) + F.embedding(zone, self.zone_code)) * present[:, :, None]
        nodes = torch.cat([z, self.pool(z, present)], 1) + self.rank_code
        return LesionGraph(nodes, mass, self.regions.owners(members), zone)

    def adjacency(self, x: Tensor, centroids: Tensor, present: Tensor) -> Tensor:
        """Eq. 6, normalised symmetrically. Weights stop at 0, or a negative cosine could make a degree negative."""
        config = self.config
        distance = (centroids[:, :, None] - centroids[:, None]).square().sum(3)
        unit = x * x.square().sum(2, keepdim=True).clamp(min=1e-12).rsqrt()
        cosine = (unit[:, :, None] * unit[:, None]).sum(3)
        weights = config.spatial_weight * (-distance / config.sigma**2).exp() + config.cosine_weight * cosine
        weights = weights.relu() * present[:, :, None] * present[:, None]
        scale = weights.sum(2).clamp(min=1e-12).rsqrt()
        return weights * scale[:, :, None] * scale[:, None]

    def pool(self, z: Tensor, present: Tensor) -> Tensor:
        """Eq. 8. With no region it gives zeros."""
        alpha = ((z * self.importance).sum(2) + (1 - present) * MASK_VALUE).softmax(1)
        return (alpha[:, :, None] * z).sum(1, keepdim=True)
