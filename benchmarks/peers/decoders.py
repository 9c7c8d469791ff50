"""A decoder's time for one token, beside other runtimes on the same weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ...calibration.quantization.config import QuantizationConfig
from ...calibration.quantization.quantize import write_int8
from ...engine import Captioner, Frame
from ...engine.backends.onnxruntime import OrtBackend
from ...engine.bundle.manifest import Bundle
from ...engine.decoding.decoder import TokenSequence
from ...engine.decoding.search import DecodingParams
from ...engine.decoding.speculative import Drafter
from ...engine.runtime.pipeline import Pipeline
from ..latency import interleave
from ..profile import reader, step_bits, step_bytes

SHORT = 8
_READS = 20
Decode = Callable[[int, int], object]  # beams, tokens


@dataclass(frozen=True)
class Peer:
    decode: Decode
    weight_bits: int


def per_token(
    bundle: Bundle, peers: Mapping[str, Peer], beams: Sequence[int], tokens: int, runs: int
) -> dict[str, Any]:
    """Each runtime decodes SHORT and `tokens` tokens. The difference leaves out its encoder and its set-up."""
    size = step_bytes(bundle)
    read = reader(size)
    cases = sorted((name, width, count) for name in peers for width in beams for count in (SHORT, tokens))
    contenders: dict[Any, Callable[[], object]] = {case: partial(peers[case[0]].decode, *case[1:]) for case in cases}
    timings = interleave(contenders | {"floor": lambda: [read() for _ in range(_READS)]}, runs, warm_up=1)
    report: dict[str, Any] = {}
    for width in beams:
        spans = {n: timings[n, width, tokens].median_ms - timings[n, width, SHORT].median_ms for n in peers}
        report[f"beams_{width}_ms"] = {name: round(span / (tokens - SHORT), 2) for name, span in spans.items()}
    floor = timings["floor"].median_ms / _READS
    return report | {
        "weight_bits": {name: peer.weight_bits for name, peer in peers.items()},
        "step_megabytes": round(size / 1e6, 1),
        "floor_ms": round(floor, 2),
        "bandwidth_gb_s": round(size / floor / 1e6, 1),
    }


def engine_peer(engine: Captioner, frame: Frame) -> Peer:
    """The engine's own decoder on that frame."""
    pipeline = engine.pipeline
    inputs = pipeline.infer([pipeline.prepare(frame)], DecodingParams(1))[0].sequences[0].inputs
    return Peer(
        lambda beams, tokens: decode_alone(pipeline, inputs, DecodingParams(tokens, tokens, beams)),
        step_bits(engine.bundle),
    )


def decode_alone(
    pipeline: Pipeline, inputs: dict[str, Any], params: DecodingParams, drafts: Drafter | None = None
) -> None:
    """Runs the decoder from these stage inputs to a caption's end. With `drafts`, it drafts as that one first did."""
    decoder = pipeline.decoder("", params.beams)
    decoder.admit(TokenSequence(inputs, params, drafter=drafts and Drafter(drafts.table, drafts.expected)))
    while decoder.active:
        decoder.advance()


def with_8_bit_step(source: Bundle, config: QuantizationConfig, folder: Path, threads: int) -> Captioner:
    """The int8 form of a float bundle, with 8-bit weights in its decode step whatever `config` chose."""
    folder.mkdir()
    bundle = write_int8(source, msgspec.structs.replace(config, int4_step=False), folder)
    return Captioner(bundle, OrtBackend(bundle, threads), verify=False)
