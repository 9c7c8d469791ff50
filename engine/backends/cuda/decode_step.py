"""A bundle's decoders as fused CUDA kernels: their shapes, their weights, and whether those may be int8."""

import msgspec
import numpy as np
from safetensors import safe_open

from ....kernels.decode import DecodeKernels
from ...bundle.manifest import CALIBRATION, FP16_RESIDUAL_SCALE, WEIGHTS, Bundle, Manifest
from ...decoding.positions import T5_BUCKETS, rope_angles, t5_buckets
from ...decoding.search import MAX_BEAMS
from .stream import DeviceArray, KernelSequence, Stream

FUSED_FP16, FUSED_INT8 = "fused-fp16", "fused-int8"
_T5_EPSILON = 1e-6


def fused_steps(bundle: Bundle) -> tuple[str, ...]:
    """The fused steps that can serve all of a bundle's decoders."""
    manifest = bundle.manifest
    if manifest.precision != "fp16" or not all(decode_kernels(manifest, name) for name in manifest.decoders):
        return ()
    return (FUSED_FP16, FUSED_INT8) if _passed_in_int8(bundle) else (FUSED_FP16,)


def _passed_in_int8(bundle: Bundle) -> bool:
    """Whether `calibrate` found that every decoder passes the accuracy gate with all its weights quantized."""
    if CALIBRATION not in bundle.manifest.files:
        return False
    found = msgspec.json.decode(bundle.path(CALIBRATION).read_bytes())
    return bool(found.get("agreement")) and not any("decoder" in part for part in found.get("float_parts", ()))


def _config(manifest: Manifest, decoder: str) -> dict:
    """A second decoder's configuration lies under its own name."""
    return dict(manifest.model.get(decoder.removesuffix("-") or "decoder", {}))


def decode_kernels(manifest: Manifest, decoder: str, int8: bool = False) -> DecodeKernels | None:
    """The kernels for one of an fp16 bundle's decoders, or None if they do not serve its architecture or size."""
    config, decoding, inputs = _config(manifest, decoder), manifest.decoding, manifest.stages[f"{decoder}step"].inputs
    llama, t5 = config.get("style") == "llama", "memory_k0" in inputs
    later_t5 = t5 and (config.get("gated") or config.get("head_size") or not config.get("tied", True))
    if not (llama or t5) or later_t5:
        return None

    def last_axis(name: str) -> int:
        return int(inputs[name].shape[-1]) if name in inputs else 0

    kernels = DecodeKernels(
        width=config["width"],
        heads=config["heads"],
        key_heads=config.get("key_heads", config["heads"]),
        layers=config["layers"],
        feed_forward=config["feed_forward"],
        vocabulary=config["vocabulary"],
        max_tokens=decoding.max_tokens,
        max_slots=decoding.slots(MAX_BEAMS),
        end_token=decoding.end,
        epsilon=config.get("norm_epsilon", _T5_EPSILON) * FP16_RESIDUAL_SCALE**2,
        residual_scale=FP16_RESIDUAL_SCALE,
        llama=llama,
        keys=last_axis("memory_k0"),
        graph_keys=0 if "key_bias" in inputs else last_axis("node_bias"),
        regions=last_axis("node_keys"),
        soft_tokens=decoding.soft_tokens,
        int8=int8,
    )
    return kernels if kernels.supported else None


def decode_weights(bundle: Bundle, decoder: str, kernels: DecodeKernels) -> dict[str, np.ndarray]:
    """A decoder's weights from the bundle, as the kernels read them."""
    config, prefix = _config(bundle.manifest, decoder), f"{decoder.replace('-', '.')}decoder."
    with safe_open(bundle.path(WEIGHTS), "np") as file:

        def tensor(name: str) -> np.ndarray:
            return file.get_tensor(prefix + name)

        if kernels.llama:
            angles = rope_angles(bundle.manifest.decoding.slots(1), kernels.head_size, config["rope_theta"])
            # Queries and keys share attention's 1/sqrt(size), as in the exported step.
            positions = np.stack([np.cos(angles), np.sin(angles)], 2) * kernels.head_size**-0.25
        else:
            positions = tensor("position_bias.weight")[t5_buckets(np.arange(kernels.max_tokens), T5_BUCKETS)].T
        output = tensor("embedding.weight" if config.get("tied", True) else "output.weight")
        return kernels.weights(tensor, output, positions)


class FusedStep:
    """One decoder's weights on the GPU."""

    def __init__(self, stream: Stream, bundle: Bundle, decoder: str, step: str) -> None:
        kernels = decode_kernels(bundle.manifest, decoder, int8=step == FUSED_INT8)
        assert kernels is not None
        self.stream, self.kernels = stream, kernels
        self._weights = stream.upload(decode_weights(bundle, decoder, kernels))

    def bind(self, tensors: dict[str, DeviceArray]) -> KernelSequence:
        """The `step` stage on its buffers, or a whole greedy step if they include a `draft`."""
        kernels, greedy = self.kernels, "draft" in tensors
        (rows, query_length), slots = tensors["draft" if greedy else "tokens"].shape, tensors["position"].shape[1]
        scratch = {name: self.stream.allocate(*spec) for name, spec in kernels.scratch(rows * query_length).items()}
        launches = kernels.launches(rows, query_length, slots, greedy)
        return KernelSequence(self.stream, kernels.program(), launches, tensors | self._weights | scratch)
