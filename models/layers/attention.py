"""What every transformer here shares: heads, attention and the K/V cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KeyValue = tuple[Tensor, Tensor]


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, tokens, heads x size) to (batch, heads, tokens, size)."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns softmax(q k^T + bias) v. The caller applies any scale. The softmax is in fp32 at any precision."""
    if not (torch.is_grad_enabled() or torch.onnx.is_in_onnx_export()):  # exports keep the operators that are rewritten
        mask = None if bias is None else bias.clamp(min=torch.finfo(q.dtype).min).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=1.0)
    scores = (q @ k.transpose(2, 3)).float()
    return (scores if bias is None else scores + bias).softmax(3).to(v.dtype) @ v


def write_cache(cache: Tensor, update: Tensor, slot: Tensor) -> Tensor:
    """Writes (batch, heads, tokens, size) into (batch, heads, slots, size) in place, from each row's slot."""
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            "TensorScatter", (cache, update, slot.long()), dtype=cache.dtype, shape=cache.shape, version=24
        )
    index = slot[:, None] + torch.arange(update.shape[2], device=slot.device)
    return cache.scatter_(2, index[:, None, :, None].expand_as(update), update)


class Norm(nn.LayerNorm):
    """A layer norm in fp32, whose result takes the precision of the layer that reads it."""

    def into(self, x: Tensor, reader: nn.Linear | nn.Conv2d) -> Tensor:
        """Normalises in fp32, and casts to the dtype of `reader`, the layer that takes the result."""
        return self(x.float()).to(reader.weight.dtype)


def shrink_residual(root: nn.Module, factor: float) -> None:
    """Scales all that writes to a residual stream: the layers named `*_out`.

    Norms cancel the factor, and a power of two is exact.
    """
    for name, module in root.named_modules():
        if isinstance(module, nn.RMSNorm | nn.LayerNorm) and module.eps:
            module.eps *= factor**2
        elif isinstance(module, nn.Linear) and name.endswith("_out"):
            for parameter in module.parameters():
                parameter.data = parameter.data * factor
