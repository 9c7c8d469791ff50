"""One phase of training: AdamW, or Muon for matrices, with warm-up and cosine decay, resumable after any epoch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.errors import ModelError
from .muon import Muon
from .recipes.fields import Phase
from .task import TrainingTask

_MUON_WIDTH = 16  # a narrower matrix is a classifier, whose rows should not be made orthogonal


def _has_bf16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device) -> torch.autocast:
    """Returns an autocast to bf16 where the hardware has it. T5 overflows fp16, so other devices train in fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=_has_bf16(device))


def _optimizers(
    parameters: Mapping[str, Tensor], rates: Mapping[str, float], decay: float, muon: bool
) -> dict[str, torch.optim.Optimizer]:
    """Returns each parameter's optimizer, by name."""

    def groups(names: list[str]) -> list[dict[str, Any]]:
        grouped: defaultdict[tuple[float, bool], list[Tensor]] = defaultdict(list)
        for name in names:
            grouped[rates[name], parameters[name].ndim > 1].append(parameters[name])
        return [
            {"params": members, "peak": rate, "weight_decay": decay if is_matrix else 0.0}
            for (rate, is_matrix), members in grouped.items()
        ]

    matrices = [name for name, p in parameters.items() if muon and p.ndim == 2 and min(p.shape) >= _MUON_WIDTH]
    others = [name for name in parameters if name not in matrices]
    found: dict[str, torch.optim.Optimizer] = {}
    if matrices:
        dtype = torch.bfloat16 if _has_bf16(parameters[matrices[0]].device) else torch.float32
        found |= dict.fromkeys(matrices, Muon(groups(matrices), dtype))
    if others:
        found |= dict.fromkeys(others, torch.optim.AdamW(groups(others), fused=True))
    return found


class PhaseRun:
    def __init__(self, task: TrainingTask, phase: Phase) -> None:
        self.task, self.recipe, self.phase, self.steps = task, task.recipe, phase, 0
        task.model.requires_grad_(False)
        rates = {name: task.rate(name, phase, phase.frozen_epochs) for name, _ in task.model.named_parameters()}
        self.parameters = {n: p for n, p in task.model.named_parameters() if n not in task.frozen and rates[n] > 0}
        if not self.parameters:
            raise ModelError("A phase of the recipe has epochs and no learning rate.")
        self.optimizers = _optimizers(self.parameters, rates, self.recipe.weight_decay, phase.muon)
        self.mean = {name: p.detach().clone() for name, p in self.parameters.items()} if phase.average else {}

    def epoch(self, index: int, steps: int, batches: Iterable[Any], loss_of: Callable[[Any], Tensor]) -> float:
        """Trains for one epoch of `steps` batches, and returns its mean loss."""
        group, updates = self.phase.accumulate, math.ceil(steps / self.phase.accumulate)
        self.steps = updates * self.phase.epochs
        self.task.set_mode(self.phase)
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(self.task.rate(name, self.phase, index) > 0)
        total = 0.0
        for step, batch in enumerate(batches):
            with autocast(self.task.device):
                loss = loss_of(batch)
            if not loss.isfinite():
                raise ModelError("The loss is no longer finite; lower the recipe's learning rates.")
            total += loss.item()
            update, place = divmod(step, group)
            size = min(group, steps - update * group)  # an epoch's last group may be smaller
            (loss / size).backward()
            if place == size - 1:
                self._update(index * updates + update)
        if index == self.phase.epochs - 1:
            self.task.model.load_state_dict(self.mean, strict=False)
        return total / steps

    def _update(self, step: int) -> None:
        warm = min(1.0, (step + 1) / max(self.recipe.warmup * self.steps, 1))
        nn.utils.clip_grad_norm_(self.parameters.values(), self.recipe.clip)
        for optimizer in dict.fromkeys(self.optimizers.values()):
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * warm * (1 + math.cos(math.pi * step / self.steps)) / 2
            optimizer.step()
            optimizer.zero_grad()
        averaged = step + 1 - min(int(self.steps * (1 - self.phase.average)), self.steps - 1)
        if averaged > 0:
            for name, mean in self.mean.items():
                mean.lerp_(self.parameters[name].detach(), 1 / averaged)

    def state(self) -> dict[str, Tensor]:
        """Returns the optimizer's moments and the weight average, for resuming."""
        state = {f"mean/{name}": mean for name, mean in self.mean.items()}
        for name, parameter in self.parameters.items():
            moments = self.optimizers[name].state.get(parameter, {})
            state |= {f"{key}/{name}": value for key, value in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Loads what `state` returned."""
        for label, value in state.items():
            key, name = label.split("/")
            parameter = self.parameters[name]
            # A fused step reads a moment in its parameter's memory layout.
            value = torch.empty_like(parameter).copy_(value) if key != "step" else value.to(parameter.device)
            if key == "mean":
                self.mean[name] = value
            else:
                self.optimizers[name].state[parameter][key] = value
