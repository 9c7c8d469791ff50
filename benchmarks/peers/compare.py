"""The encoder and the decoder, each beside those of its peers that are installed."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ...calibration.quantization.config import QuantizationConfig
from ...engine import Captioner, Frame
from ...engine.bundle.manifest import CALIBRATION, Bundle
from ...models.network import Network
from ...models.plaquecap.network import PlaqueCap
from ...training.synthetic import synthetic_frame
from ..profile import step_bits
from .decoders import Peer, engine_peer, per_token, with_8_bit_step
from .openvino import encoder_times
from .t5 import t5_peers

_NO_EXTRA = "it needs the `peers` extra"


@dataclass(frozen=True)
class Comparison:
    """One model on a CPU: as the engine runs it, and in float as eager PyTorch, a network and a bundle."""

    engine: Captioner
    eager: Captioner
    network: Network
    source: Bundle
    frame: Frame
    tokens: int
    threads: int
    runs: int
    scratch: Path

    def encoder(self) -> dict[str, Any]:
        if not find_spec("openvino"):
            return {"skipped": {"openvino": _NO_EXTRA}}
        return encoder_times(self.engine, self.source, self.frame, self.threads, self.runs, self.scratch)

    def decoder(self) -> dict[str, Any]:
        """The peers have 8-bit weights, so an engine that has others is timed at 8 bits too."""
        bundle, ours = self.engine.bundle, {"engine": engine_peer(self.engine, self.frame)}
        if step_bits(bundle) != 8 and CALIBRATION in bundle.manifest.files:
            config = QuantizationConfig.read(bundle.path(CALIBRATION))
            equal = with_8_bit_step(self.source, config, self.scratch / "int8", self.threads)
            ours["engine_int8"] = engine_peer(equal, self.frame)
        if isinstance(self.network, PlaqueCap):
            return self._beside_llama_cpp(self.network, ours)
        keys = int(self.source.manifest.stages["step"].inputs["memory_v0"].shape[2])
        optimum = os.environ.get("LESIONCAP_OPTIMUM_PYTHON")
        with ExitStack() as stack:
            peers, skipped = t5_peers(self.network, keys, self.threads, self.scratch, optimum, stack)
            return per_token(bundle, ours | peers, (1, 4), self.tokens, self.runs) | {"skipped": skipped}

    def _beside_llama_cpp(self, network: PlaqueCap, ours: dict[str, Peer]) -> dict[str, Any]:
        bundle, config = self.engine.bundle, network.config
        if config.decoder.style != "llama" or not (find_spec("llama_cpp") and find_spec("gguf")):
            skipped = {"llama_cpp": f"{_NO_EXTRA} and a Llama-style decoder"}
            return per_token(bundle, ours, (1,), self.tokens, self.runs) | {"skipped": skipped}
        from .llama import LlamaCpp, own_captions

        with LlamaCpp(network.decoder, network.decoding, self.threads, self.scratch) as llama:
            soft = np.zeros((config.qformer.queries, config.decoder.width), np.float32)
            peers = ours | {"llama_cpp": Peer(lambda _, tokens: llama.decode(soft, tokens), 8)}
            report = per_token(bundle, peers, (1,), self.tokens, self.runs)
            frames = [synthetic_frame(bundle.manifest.family, index) for index in range(self.runs)]
            return report | {"own_captions": own_captions(llama, self.engine, self.eager, network, frames)}
