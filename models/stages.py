"""What a stage is, and the greedy pick, which every decoder shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engine.bundle import StageSpec, TensorSpec
from ..engine.search import END, HIDDEN

Table = Mapping[str, tuple[Any, tuple[Any, ...]]]  # each tensor's type, and its shape after the batch axis


@dataclass(frozen=True)
class Stage:
    run: Callable[..., Sequence[Tensor]]
    spec: StageSpec

    @classmethod
    def of(
        cls,
        name: str,
        run: Callable[..., Sequence[Tensor]],
        table: Table,
        inputs: Iterable[str],
        outputs: Iterable[str],
        in_place: Iterable[str] = (),
    ) -> "Stage":
        def specs(names: Iterable[str]) -> dict[str, TensorSpec]:
            entries = {name: table[name.removeprefix("next_")] for name in names}
            return {name: TensorSpec(dtype, ("batch", *shape)) for name, (dtype, shape) in entries.items()}

        return cls(run, StageSpec(f"{name}.onnx", specs(inputs), specs(outputs), tuple(in_place)))


def pick_stage(vocabulary: int, length: int) -> Stage:
    table: Table = {
        "logits": ("float32", (1, vocabulary)),
        "attribution": ("int32", (1,)),
        "prefix": ("int32", (length,)),
        "min_tokens": ("int32", ()),
        "slot": ("int32", ()),
        "trace": ("float32", (length, 3)),
    }
    return Stage.of("pick", pick, {**table, "tokens": ("int32", (1,))}, table, ("tokens", "next_slot", "next_trace"))


def pick(
    logits: Tensor, attribution: Tensor, prefix: Tensor, min_tokens: Tensor, slot: Tensor, trace: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The next token, chosen on the device so that the host need not wait for each one.

    `trace` gathers each step's token, its region and the sum of its logits, which shows a non-finite one.
    """
    logits = logits[:, 0]
    is_end = torch.arange(logits.shape[1], device=logits.device) == END
    best = (logits + (is_end * HIDDEN) * (slot < min_tokens)[:, None]).argmax(1, keepdim=True).int()
    forced = prefix.gather(1, slot[:, None].long())
    token = torch.where(forced >= 0, forced, best)
    entry = torch.cat([token.float(), attribution.float(), logits.sum(1, keepdim=True)], 1)
    here = torch.arange(trace.shape[1], device=slot.device) == slot[:, None]
    return token, slot + 1, torch.where(here[:, :, None], entry[:, None], trace)
