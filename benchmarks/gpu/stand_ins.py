"""Models of a reference model's shape that need no download: seeded weights, and a decoder that knows a caption."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.bundle.manifest import Bundle
from ...engine.decoding.search import DecodingParams
from ...engine.decoding.speculative import table_from
from ...engine.frames import Frame
from ...engine.runtime.pipeline import Pipeline
from ...export.bundle import export_bundle
from ...models.backend import torch_pipeline
from ...models.checkpoint import Header
from ...models.config import Config, DecoderConfig
from ...models.families import build_network
from ...models.network import Network
from ...models.stages import pairs
from ...training.families import TRAINING_FAMILIES
from ...training.text.tokenizer import make_tokenizer

# With the grade before it, about as many tokens as a reference model's caption has.
_CAPTION = " moderate disease. The main evidence lies in the upper left of the field, with weaker regions besides."
_MOST_UPDATES, _ENOUGH_LOSS = 400, 0.01


def stand_in(
    name: str, config: Config, frames: Sequence[Frame], folder: Path, device: str, onnx: bool
) -> tuple[Network, Bundle]:
    """An fp16 network on `device`, and its bundle in `folder`. On `frames`, its captions end by themselves.

    Without `onnx` no stage is exported, and only the PyTorch back end can run the bundle.
    """
    torch.manual_seed(0)
    texts = [*TRAINING_FAMILIES[config.family].templates(config), _CAPTION] * 5
    tokenizer = make_tokenizer(DecoderConfig(None, vocabulary=config.decoder.vocabulary), texts)
    with torch.device(device):
        model = build_network(config, tokenizer).finalize()
    pipeline = torch_pipeline(model, Header(name, config))
    caption = [*tokenizer.encode(_CAPTION).ids, pipeline.manifest.decoding.end]
    for decoder in pipeline.manifest.decoders:
        _memorise(model, pipeline, decoder, frames, caption)
    phrases = [[*context, token] for context, token in table_from(caption).items()]
    header, pixels = Header(name, config, phrases=phrases), [frame.pixels for frame in frames]
    bundle = export_bundle(model.cpu() if onnx else model, header, folder, pixels, fp16=True, onnx=onnx)
    return model.to(device), bundle


def _memorise(model: Network, pipeline: Pipeline, name: str, frames: Sequence[Frame], caption: list[int]) -> None:
    """Trains one decoder to write the caption after any forced prefix, given what it reads of each frame."""
    decoder = model.get_submodule(f"{name.replace('-', '.')}decoder").requires_grad_(True)
    decoding, examples = pipeline.manifest.decoding, []
    for frame in frames:
        (output,) = pipeline.infer(
            [pipeline.probe(frame.pixels)], DecodingParams(decoding.max_tokens), check_suitability=False
        )
        prefix = next(sequence.prefix for sequence in output.sequences if sequence.decoder == name)
        tokens = torch.tensor([[decoding.start, *prefix, *caption][: decoding.max_tokens + 1]], device=model.device)
        space = pipeline.decoder(name).space
        memory = {tensor: space.view(tensor, range(1)).clone() for tensor in space.stages[f"{name}memory"].outputs}
        examples.append((tokens, len(prefix), memory))

    optimizer = torch.optim.Adam(decoder.parameters(), 0.15 / model.config.decoder.width)
    for _ in range(_MOST_UPDATES):
        losses = [
            F.cross_entropy(_logits(decoder, tokens[:, :-1], memory)[0, forced:], tokens[0, 1 + forced :])
            for tokens, forced, memory in examples
        ]
        if (loss := torch.stack(losses).mean()) < _ENOUGH_LOSS:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    decoder.requires_grad_(False)


def _logits(decoder: torch.nn.Module, tokens: Tensor, memory: dict[str, Tensor]) -> Tensor:
    if "soft" in memory:
        return decoder.teacher_forced(memory["soft"], tokens)  # type: ignore[operator]
    keys_values = pairs([tensor for name, tensor in memory.items() if name.startswith("memory_")])
    key_bias = memory["key_bias" if "key_bias" in memory else "node_bias"]
    return decoder.teacher_forced(tokens, keys_values, key_bias)[0]  # type: ignore[operator]
