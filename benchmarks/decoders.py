"""A T5 decoder's time for one token, beside CTranslate2 and Optimum on the same weights."""

import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch

from ..calibration.quantization.config import QuantizationConfig
from ..calibration.quantization.quantize import write_int8
from ..engine import Captioner, ModelError
from ..engine.backends.onnxruntime import OrtBackend
from ..engine.bundle.manifest import Bundle
from ..engine.decoding.decoder import TokenSequence
from ..engine.decoding.search import DecodingParams
from ..models.network import Network
from ..models.pretrained import fetch, t5_sources
from .latency import interleave
from .profile import reader, step_bits, step_bytes

SHORT, BEAMS = 8, (1, 4)
_READS = 20
Decode = Callable[[int, int], object]  # beams, tokens


def per_token(
    engine: Captioner,
    model: Network,
    frame: Any,
    tokens: int,
    threads: int,
    runs: int,
    scratch: Path,
    optimum: str | None,
    eight_bit: Captioner | None,
) -> dict[str, Any]:
    """Each runtime decodes SHORT and `tokens` tokens. The difference leaves out its encoder and its set-up.

    `eight_bit` is the same model with the peers' 8-bit weights, for an engine that has other ones.
    """
    keys = int(engine.bundle.manifest.stages["step"].inputs["memory_v0"].shape[2])
    decoders, skipped, size = {"engine": _ours(engine, frame)}, {}, step_bytes(engine.bundle)
    bits = {"engine": step_bits(engine.bundle)}
    if eight_bit:
        decoders["engine_int8"] = _ours(eight_bit, frame)
    with ExitStack() as stack:
        if model.config.decoder.pretrained and find_spec("ctranslate2") and find_spec("transformers"):
            write_t5(model, scratch / "t5")
            decoders["ctranslate2_int8"] = _ctranslate2(scratch, keys, threads)
            for precision in ("int8", "fp32") if optimum else ():
                command = [
                    str(optimum),
                    "-I",
                    Path(__file__).with_name("optimum_peer.py"),
                    scratch,
                    precision,
                    keys,
                    threads,
                ]
                decoders[f"optimum_{precision}"] = _worker(stack, command)
        else:
            skipped["ctranslate2"] = "it needs the `bench` extra and a pretrained T5"
        if not optimum:
            skipped["optimum"] = "LESIONCAP_OPTIMUM_PYTHON names no Python that has optimum-onnx"
        cases = {(name, beams, count) for name in decoders for beams in BEAMS for count in (SHORT, tokens)}
        read = reader(size)
        contenders: dict[Any, Callable[[], object]] = {c: partial(decoders[c[0]], *c[1:]) for c in sorted(cases)}
        timings = interleave(contenders | {"floor": lambda: [read() for _ in range(_READS)]}, runs, warm_up=1)
    report: dict[str, Any] = {}
    for beams in BEAMS:
        spans = {n: timings[n, beams, tokens].median_ms - timings[n, beams, SHORT].median_ms for n in decoders}
        report[f"beams_{beams}_ms"] = {name: round(span / (tokens - SHORT), 2) for name, span in spans.items()}
    floor = timings["floor"].median_ms / _READS
    return report | {
        "weight_bits": {name: 32 if name.endswith("fp32") else 8 for name in decoders} | bits,
        "step_megabytes": round(size / 1e6, 1),
        "floor_ms": round(floor, 2),
        "bandwidth_gb_s": round(size / floor / 1e6, 1),
        "skipped": skipped,
    }


def with_8_bit_step(source: Bundle, config: QuantizationConfig, folder: Path, threads: int) -> Captioner:
    """The int8 form of a float bundle, with 8-bit weights in its decode step whatever `config` chose."""
    folder.mkdir()
    bundle = write_int8(source, msgspec.structs.replace(config, int4_step=False), folder)
    return Captioner(bundle, OrtBackend(bundle, threads), verify=False)


def _ours(engine: Captioner, frame: Any) -> Decode:
    pipeline = engine.pipeline
    inputs = pipeline.infer([pipeline.prepare(frame)], DecodingParams(1))[0].sequences[0].inputs

    def decode(beams: int, tokens: int) -> None:
        decoder = pipeline.decoder("", beams)
        decoder.admit(TokenSequence(inputs, DecodingParams(tokens, tokens, beams)))
        while decoder.active:
            decoder.advance()

    return decode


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
