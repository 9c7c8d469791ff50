"""What the training loop asks of a family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..calibration.dataset import Sample
from ..engine.bundle.manifest import RegionKind
from ..models.checkpoint import Header
from ..models.network import Network
from .recipes.fields import Phase, Recipe

Seed = tuple[int, ...]  # the recipe's seed, the phase's number and the epoch's


class TrainingTask(ABC):
    """One family's model, data and losses, for each phase of a recipe."""

    recipe_type: ClassVar[type[Recipe]]  # what its recipes are decoded as, such as `Recipe[LuxConfig]`
    phases: ClassVar[tuple[str, ...]]  # the recipe's sections, in order
    needs_data: ClassVar[str | None] = "frames"  # what `--data` must hold; None where the task makes its own
    model: Network
    frozen: set[str]
    templates: bool  # the captions are written by rule, since the data has none

    def __init__(self, recipe: Recipe, samples: list[Sample], validation: list[Sample], device: torch.device) -> None:
        self.recipe, self.samples, self.validation, self.device = recipe, samples, validation, device
        self.pseudo_captions: dict[int, str] | None = None
        self.sample_captions: list[str] = []  # some that `validate` last wrote, for the log

    @abstractmethod
    def build(self, earlier: tuple[Network, set[str], Header] | None) -> None:
        """Sets `model` and `frozen`, from pretrained weights or from an earlier checkpoint."""

    @abstractmethod
    def begin(self, name: str, fresh: bool) -> None:
        """Runs before a phase's first epoch, to fit statistics to the data. `fresh` is false after `--start`."""

    def finish(self) -> None:  # noqa: B027
        """Runs after the last phase, before the model is validated and saved."""

    @abstractmethod
    def epoch(self, name: str, phase: Phase, seed: Seed) -> tuple[int, Iterator[Any]]:
        """Returns the number of batches, and the batches. They depend only on `seed`, so a resumed run repeats them."""

    @abstractmethod
    def loss(self, name: str, phase: Phase) -> Callable[[Any], Tensor]:
        """Returns the function from one of that phase's batches to its loss."""

    @abstractmethod
    def rate(self, parameter: str, phase: Phase, epoch: int) -> float:
        """Returns the named parameter's peak learning rate in that epoch. 0 freezes it."""

    @abstractmethod
    def set_mode(self, phase: Phase) -> None:
        """Puts each module in training or evaluation mode for the phase."""

    @abstractmethod
    def validate(self, name: str | None = None) -> dict[str, float | None]:
        """Returns validation scores after an epoch of the named phase, or with no name at the end.

        Early stopping follows the one named `cider`.
        """

    @abstractmethod
    def region_kind(self) -> RegionKind:
        """Returns what the trained model's regions may be called."""

    @abstractmethod
    def caption_tokens(self) -> list[tuple[str | None, list[int]]]:
        """Returns the patient and the tokens of each caption in the training data."""


def load_batches(examples: Any, order: Sequence[int], size: int, device: torch.device) -> Iterator[list[Any]]:
    """Yields lists of `size` examples, taken in `order`."""
    workers = 0 if device.type == "cpu" else min(8, torch.get_num_threads())  # a CPU is busy training
    return iter(DataLoader(examples, size, sampler=order, num_workers=workers, collate_fn=list))
