"""One phase of training: AdamW with warm-up and cosine decay, resumable after any epoch."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.errors import ModelError
from ..models.lux import Lux
from .batches import Batch
from .recipe import Phase, Recipe

_EARLY = tuple(f"encoder.backbone.{part}" for part in ("stem", "stages.0", "stages.1", "attention.0"))


def autocast(device: torch.device) -> torch.autocast:
    """bf16 where the hardware has it. T5 overflows fp16, so any other device trains in fp32."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


def learning_rate(name: str, phase: Phase) -> float:
    if name.startswith("encoder.backbone.attention") or ".normalization." in name:
        return phase.attention_rate
    if name.startswith("encoder.backbone"):
        return phase.backbone_rate
    if name.startswith("encoder.head"):
        return phase.head_rate
    if name.startswith("decoder") and ".gate." not in name:
        return phase.decoder_rate
    return phase.graph_rate


class PhaseRun:
    def __init__(self, model: Lux, frozen: set[str], recipe: Recipe, phase: Phase, steps_an_epoch: int) -> None:
        self.model, self.recipe, self.phase = model, recipe, phase
        self.steps_an_epoch, self.steps = steps_an_epoch, steps_an_epoch * phase.epochs
        model.requires_grad_(False)
        self.parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if name not in frozen and learning_rate(name, phase) > 0
        }
        if not self.parameters:
            raise ModelError("A phase of the recipe has epochs and no learning rate.")
        groups: list[dict[str, Any]] = [
            {"params": [p], "peak": learning_rate(name, phase), "weight_decay": recipe.weight_decay * (p.ndim > 1)}
            for name, p in self.parameters.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self.mean = {name: p.detach().clone() for name, p in self.parameters.items()} if phase.average else {}

    def epoch(self, index: int, batches: Iterable[Batch], loss_of: Callable[[Batch], Tensor]) -> float:
        """Trains for one epoch and returns its mean loss."""
        self.model.train()
        if self.model.config.backbone.pretrained or not self.phase.backbone_rate:
            self.model.encoder.eval()  # small batches would spoil the batch norms' statistics
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(index >= self.phase.frozen_epochs or not name.startswith(_EARLY))
        total = 0.0
        for step, batch in enumerate(batches, index * self.steps_an_epoch):
            with autocast(batch.image.device):
                loss = loss_of(batch)
            if not loss.isfinite():
                raise ModelError("The loss is no longer finite; lower the recipe's learning rates.")
            total += loss.item()
            self._update(loss, step)
        if index == self.phase.epochs - 1:
            self.model.load_state_dict(self.mean, strict=False)
        return total / self.steps_an_epoch

    def _update(self, loss: Tensor, step: int) -> None:
        warm = min(1.0, (step + 1) / max(self.recipe.warmup * self.steps, 1))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * warm * (1 + math.cos(math.pi * step / self.steps)) / 2
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters.values(), self.recipe.clip)
        self.optimizer.step()
        averaged = step + 1 - min(int(self.steps * (1 - self.phase.average)), self.steps - 1)
        if averaged > 0:
            for name, mean in self.mean.items():
                mean.lerp_(self.parameters[name].detach(), 1 / averaged)

    def state(self) -> dict[str, Tensor]:
        state = {f"mean/{name}": mean for name, mean in self.mean.items()}
        for name, parameter in self.parameters.items():
            state |= {f"{key}/{name}": value for key, value in self.optimizer.state.get(parameter, {}).items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for label, value in state.items():
            key, name = label.split("/")
            parameter = self.parameters[name]
            # A fused step reads a moment in its parameter's memory layout.
            value = torch.empty_like(parameter).copy_(value) if key != "step" else value.to(parameter.device)
            if key == "mean":
                self.mean[name] = value
            else:
                self.optimizer.state[parameter][key] = value
