"""Our T5 decoder's weights in CTranslate2 and in Optimum."""

import subprocess
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ...engine import ModelError
from ...models.network import Network
from ...models.pretrained import fetch, t5_sources
from .decoders import Decode, Peer


def t5_peers(
    model: Network, keys: int, threads: int, scratch: Path, optimum: str | None, stack: ExitStack
) -> tuple[dict[str, Peer], dict[str, str]]:
    """Returns the peers that can run, and why the others cannot. They attend to `keys` positions of memory.

    `optimum` is a Python that has it. Its processes end with `stack`.
    """
    skipped = {} if optimum else {"optimum": "LESIONCAP_OPTIMUM_PYTHON names no Python that has optimum-onnx"}
    if not (model.config.decoder.pretrained and find_spec("ctranslate2") and find_spec("transformers")):
        return {}, skipped | {"ctranslate2": "it needs the `bench` extra and a pretrained T5"}
    write_t5(model, scratch / "t5")
    peers = {"ctranslate2_int8": Peer(_ctranslate2(scratch, keys, threads), 8)}
    for precision, bits in (("int8", 8), ("fp32", 32)) if optimum else ():
        command = [optimum, "-I", Path(__file__).with_name("optimum_peer.py"), scratch, precision, keys, threads]
        peers[f"optimum_{precision}"] = Peer(_worker(stack, command), bits)
    return peers, skipped


def write_t5(model: Network, folder: Path) -> None:
    """Our decoder's weights as Transformers' T5. It has no graph path, and one encoder layer stands for ours."""
    from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

    config, ours = model.config.decoder, model.decoder.state_dict()
    layers = {"num_layers": 1, "num_decoder_layers": config.layers}
    theirs = T5ForConditionalGeneration(T5Config.from_pretrained(fetch(config, "config.json").parent, **layers))
    state = theirs.state_dict()
    with torch.no_grad():
        for name, parts in (t5_sources(config, "decoder") | {"embedding": ["shared"]}).items():
            if not name.endswith("graph_kv"):
                for part, weight in zip(parts, ours[f"{name}.weight"].chunk(len(parts)), strict=True):
                    state[f"{part}.weight"].copy_(weight)
    theirs.save_pretrained(folder)
    AutoTokenizer.from_pretrained(fetch(config, "tokenizer.json").parent).save_pretrained(folder)


def _ctranslate2(scratch: Path, keys: int, threads: int) -> Decode:
    import ctranslate2

    ctranslate2.converters.TransformersConverter(str(scratch / "t5")).convert(str(scratch / "ct2"), quantization="int8")
    translator = ctranslate2.Translator(str(scratch / "ct2"), compute_type="int8", intra_threads=threads)

    def decode(beams: int, tokens: int) -> None:
        lengths = {"min_decoding_length": tokens, "max_decoding_length": tokens}
        (result,) = translator.translate_batch([["\u2581the"] * keys], beam_size=beams, **lengths)
        _expect(len(result.hypotheses[0]), tokens)

    return decode


def _worker(stack: ExitStack, command: list[Any]) -> Decode:
    pipe = subprocess.PIPE
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True))

    def decode(beams: int, tokens: int) -> None:
        assert process.stdin and process.stdout
        print(beams, tokens, file=process.stdin, flush=True)
        _expect(int(process.stdout.readline() or 0), tokens)

    decode(1, 1)  # so that its export is over before the next one's starts
    return decode


def _expect(found: int, tokens: int) -> None:
    if found != tokens:
        raise ModelError(f"A peer gave {found} tokens where {tokens} were forced, so it cannot be compared.")
