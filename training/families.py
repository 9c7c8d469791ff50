"""Each model family's training task and synthetic data.

The demo and calibration read this registry too, so a task, which needs PyTorch, is imported only on demand.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.families.ivus.captions import plaque_templates
from ..engine.frames import Frame
from ..engine.registry import Registry
from .augment import other_console, other_scope
from .colitis.phantom import phantom_benchmark_frame, phantom_frame
from .colitis.text.templates import templates
from .ivus.simulator import simulated_benchmark_frame, simulated_frame

if TYPE_CHECKING:
    from .task import TrainingTask


@dataclass(frozen=True)
class TrainingFamily:
    task: Callable[[], type["TrainingTask"]]  # imports the task's class and returns it
    synthetic_frame: Callable[[int, int | None], Frame]  # takes an index, and a severity from 0 to 3 or None
    other_site: Callable[[np.ndarray, np.random.Generator], np.ndarray]  # a frame as other equipment might show it
    templates: Callable[[Any], list[str]]  # takes the model's configuration, and returns its template captions
    benchmark_frame: Callable[[], Frame] | None = None  # what `bench` times, if not the first synthetic frame


def _lux_task() -> type["TrainingTask"]:
    from .colitis.lux import LuxTask

    return LuxTask


def _dual_task() -> type["TrainingTask"]:
    from .colitis.dual import DualTask

    return DualTask


def _plaque_task() -> type["TrainingTask"]:
    from .ivus.task import PlaqueTask

    return PlaqueTask


TRAINING_FAMILIES = Registry(
    "training",
    {
        "lux": TrainingFamily(_lux_task, phantom_frame, other_scope, templates, phantom_benchmark_frame),
        "dual": TrainingFamily(_dual_task, phantom_frame, other_scope, templates, phantom_benchmark_frame),
        "plaquecap": TrainingFamily(
            _plaque_task, simulated_frame, other_console, lambda config: plaque_templates(), simulated_benchmark_frame
        ),
    },
)
