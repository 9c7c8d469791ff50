"""Training the dual-branch model, which adds the metadata prompt and the refiner."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ...models.checkpoint import Header
from ...models.config import DualConfig
from ...models.network import Network
from ..recipes.fields import Phase, Recipe
from ..task import Seed
from .objective import DualObjective
from .task import ColitisTask
from .text.grammar_errors import inject_grammar_errors
from .text.templates import random_template, with_prefix


class DualTask(ColitisTask):
    recipe_type = Recipe[DualConfig]
    phases = ("teacher", "grade", "caption", "pseudo", "refiner")
    objective_type = DualObjective
    objective: DualObjective

    def build(self, earlier: tuple[Network, set[str], Header] | None) -> None:
        for sample in self.samples:
            sample.supplied()  # raises for a wrong finding, before the slow part
        super().build(earlier)

    def epoch(self, name: str, phase: Phase, seed: Seed) -> tuple[int, Iterator[Any]]:
        if name != "refiner":
            return super().epoch(name, phase, seed)
        steps, rng = math.ceil((phase.simulated or len(self.samples)) / phase.batch), np.random.default_rng(seed)
        given = [with_prefix(self._label(sample), sample.caption) for sample in self.samples if sample.caption]
        return steps, ([self._refiner_pair(given, rng) for _ in range(phase.batch)] for _ in range(steps))

    def loss(self, name: str, phase: Phase) -> Callable[[Any], Tensor]:
        return self.objective.refining if name == "refiner" else super().loss(name, phase)

    def _refiner_pair(self, given: list[str], rng: np.random.Generator) -> tuple[str, str]:
        """Returns a caption with up to three grammar errors, and its clean form."""
        caption = given[rng.integers(len(given))] if given else random_template(self.model.config, rng)
        return inject_grammar_errors(caption, int(rng.choice(4, p=[0.15, 0.35, 0.3, 0.2])), rng), caption
