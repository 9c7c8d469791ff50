"""Training LUX, which adds the graph's pre-training."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...models.config import LuxConfig
from ..recipes.fields import Phase, Recipe
from .objective import LuxObjective
from .task import ColitisTask


class LuxTask(ColitisTask):
    recipe_type = Recipe[LuxConfig]
    phases = ("teacher", "grade", "graph", "caption", "pseudo")
    objective_type = LuxObjective
    objective: LuxObjective

    def loss(self, name: str, phase: Phase) -> Callable[[Any], Tensor]:
        return self.objective.graph_pretraining if name == "graph" else super().loss(name, phase)
