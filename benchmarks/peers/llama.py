"""Our Llama-style decoder's weights in llama.cpp, at Q8_0, reading the same soft prefix."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import gguf
import llama_cpp
import numpy as np
import torch

from ...calibration.quantization.agreement import Reference, next_token_agreement
from ...engine import Captioner, Frame, ModelError
from ...engine.bundle.manifest import Decoding
from ...engine.decoding.decoder import TokenSequence
from ...engine.decoding.search import DecodingParams
from ...models.layers.language import LanguageModel
from ...models.plaquecap.network import PlaqueCap
from ..latency import interleave
from .decoders import decode_alone

_CONTEXT = 256  # positions


def write_gguf(decoder: LanguageModel, path: Path) -> None:
    """Writes the weights, with no tokenizer."""
    config, writer = decoder.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.layers)
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.feed_forward)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.vocabulary)
    writer.add_tokenizer_model("none")
    for name, weight in _tensors(decoder):
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(decoder: LanguageModel) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each weight under llama.cpp's name for it."""
    config = decoder.config
    state = {name.removesuffix(".weight"): tensor.numpy() for name, tensor in decoder.state_dict().items()}
    size = config.width // config.heads

    def paired(rows: np.ndarray) -> np.ndarray:
        """llama.cpp's RoPE turns neighbouring channels, where ours turns a head's two halves."""
        return rows.reshape(-1, 2, size // 2, config.width).swapaxes(1, 2).reshape(rows.shape)

    yield from (("token_embd", state["embedding"]), ("output_norm", state["final_norm"]))
    if not config.tied:
        yield "output", state["output"]
    for index in range(config.layers):
        layer = f"layers.{index}"
        q, k, v = np.split(state[f"{layer}.qkv"], [config.width, config.width + config.key_heads * size])
        gate, up = np.split(state[f"{layer}.feed_in"], 2)
        weights = {"attn_q": paired(q), "attn_k": paired(k), "attn_v": v, "attn_output": state[f"{layer}.self_out"]}
        weights |= {"ffn_gate": gate, "ffn_up": up, "ffn_down": state[f"{layer}.feed_out"]}
        weights |= {"attn_norm": state[f"{layer}.self_norm"], "ffn_norm": state[f"{layer}.feed_norm"]}
        yield from ((f"blk.{index}.{name}", weight) for name, weight in weights.items())


class LlamaCpp:
    """One sequence in llama.cpp's C API."""

    def __init__(self, decoder: LanguageModel, decoding: Decoding, threads: int, scratch: Path) -> None:
        write_gguf(decoder, scratch / "decoder.gguf")
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        file = bytes(scratch / "decoder.gguf")
        self._model = llama_cpp.llama_model_load_from_file(file, llama_cpp.llama_model_default_params())
        if not self._model:
            raise ModelError("llama.cpp cannot load this decoder.")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = _CONTEXT, threads, threads
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._decoding, self._config = decoding, decoder.config

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def prefill(self, soft: np.ndarray) -> None:
        """Starts a sequence with these embeddings (positions, width)."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch = llama_cpp.llama_batch_init(len(soft), self._config.width, 1)
        batch.n_tokens = len(soft)
        np.ctypeslib.as_array(batch.embd, soft.shape)[:] = soft
        for index in range(len(soft)):
            batch.pos[index], batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = index, 1, 0, False
        self._run(batch)
        llama_cpp.llama_batch_free(batch)

    def next_logits(self, token: int) -> np.ndarray:
        tokens = (llama_cpp.llama_token * 1)(token)
        self._run(llama_cpp.llama_batch_get_one(tokens, 1))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._config.vocabulary,))

    def decode(self, soft: np.ndarray, tokens: int) -> None:
        """Greedy search for that many tokens."""
        self.prefill(soft)
        token = self._decoding.start
        for _ in range(tokens):
            token = int(self.next_logits(token).argmax())

    def picks(self, soft: np.ndarray, tokens: Sequence[int]) -> list[int]:
        """Its choice at each of the tokens' positions, with teacher forcing."""
        self.prefill(soft)
        return [int(self.next_logits(token).argmax()) for token in (self._decoding.start, *tokens[:-1])]

    def _run(self, batch: Any) -> None:
        if llama_cpp.llama_decode(self._context, batch):
            raise ModelError("llama.cpp failed to decode.")


def own_captions(
    peer: LlamaCpp, engine: Captioner, eager: Captioner, network: PlaqueCap, frames: Sequence[Frame]
) -> dict[str, Any]:
    """Compares the two decoders on fp32's captions of the frames: their agreement with it, and their time.

    The engine uses speculative decoding, and its time includes the Q-Former, which llama.cpp is spared.
    """
    reference = Reference.record(eager.pipeline, [eager.pipeline.prepare(frame) for frame in frames])
    captions = [(_soft_prefix(network, s), s) for output in reference.outputs for s in output.sequences]
    same = np.concatenate([np.equal(peer.picks(soft, s.tokens), s.tokens) for soft, s in captions])
    params = DecodingParams(network.decoding.max_tokens, drafts=True)
    ours = [partial(decode_alone, engine.pipeline, s.inputs, params, s.drafter) for _, s in captions]
    theirs = [partial(peer.decode, soft, len(s.tokens)) for soft, s in captions]
    turns = {"engine": iter([ours[0], *ours]), "llama_cpp": iter([theirs[0], *theirs])}
    timings = interleave({name: partial(_run_next, runs) for name, runs in turns.items()}, len(captions), warm_up=1)
    agreement = {"engine": next_token_agreement(reference, engine.pipeline).share, "llama_cpp": float(same.mean())}
    return {
        "tokens": len(same),
        "next_token_agreement": {name: round(share, 4) for name, share in agreement.items()},
        "median_ms": {name: timing.median_ms for name, timing in timings.items()},
    }


def _run_next(runs: Iterator[partial[None]]) -> None:
    next(runs)()


@torch.no_grad()
def _soft_prefix(network: PlaqueCap, sequence: TokenSequence) -> np.ndarray:
    stage = network.stages()["memory"]
    inputs = [
        torch.from_numpy(np.reshape(sequence.inputs[name], (1, *map(int, spec.shape[1:]))))
        for name, spec in stage.spec.inputs.items()
    ]
    return stage.run(*inputs)[0][0].numpy()
