"""Small decoders with awkward sizes, and a back end that runs their fused step on the CPU."""

import numpy as np
import torch
from emulator import run_on_cpu
from lesioncap.engine.backends.cuda.decode_step import decode_kernels, decode_weights
from lesioncap.engine.bundle.preprocessing import Preprocessing
from lesioncap.export.bundle import export_bundle
from lesioncap.kernels.decode import INT8_BLOCK, quantize_blocks
from lesioncap.models import config as c
from lesioncap.models.backend import TorchBackend
from lesioncap.models.checkpoint import Header
from lesioncap.models.families import build_network
from lesioncap.training.synthetic import synthetic_frame
from lesioncap.training.text.tokenizer import make_tokenizer

_COLITIS = {
    "labels": ("0-1", "2", "3"),
    "preprocessing": Preprocessing(96, 6),
    "backbone": c.BackboneConfig(None, stem=8, widths=(16, 16, 16, 16), depths=(1, 1, 1, 1), last_stride=1),
}
_LESIONS = {"findings": ("bleeding", "ulceration"), "lesions": ("bleeding", "ulceration"), "null_region": True}
_ODD = c.DecoderConfig(None, vocabulary=301, width=40, heads=5, layers=2, feed_forward=51, max_tokens=35)
_WIDE = c.DecoderConfig(None, vocabulary=263, width=320, heads=5, layers=1, feed_forward=290, max_tokens=35)
_SMALL = c.DecoderConfig(None, vocabulary=301, width=32, heads=1, layers=1, feed_forward=64, max_tokens=35)
CONFIGS = {
    "lux-odd": c.LuxConfig(**_COLITIS, graph=c.GraphConfig(nodes=3, hidden=16), decoder=_ODD),
    "lux-wide": c.LuxConfig(**_COLITIS, **_LESIONS, graph=c.GraphConfig(hidden=16), decoder=_WIDE),
    "dual": c.DualConfig(**_COLITIS, **_LESIONS, decoder=_ODD, refiner=_SMALL, prompt_tokens=45),
    "llama": c.PlaqueConfig(
        64,
        c.SegmenterConfig((16,) * 4, (1,) * 4, (1,) * 4, 16),
        c.SamConfig(None, width=32, heads=2, layers=1, window=3, global_layers=(), channels=32),
        c.QFormerConfig(19, 32, 2, 1, 1, 8),
        c.LanguageConfig(None, None, "llama", 259, 48, 3, 1, 2, 37, False, stop_token=1, max_tokens=35),
    ),
}


def random_bundle(config, folder, onnx=False):
    """An fp16 network and its bundle. Gains and biases are random too, and no token merely repeats itself."""
    torch.manual_seed(0)
    model = build_network(config, make_tokenizer(c.DecoderConfig(None, vocabulary=258), [])).finalize()
    for name, parameter in model.named_parameters():
        if "decoder." in name and name.endswith(("norm.weight", "gate.bias")):
            parameter += 0.3 * torch.randn_like(parameter)
        elif "decoder." in name and name.endswith("_out.weight"):
            parameter *= 16
        elif name.endswith("level_codes.codes"):  # or they would drown what differs between frames
            parameter *= 0.1
    frames = [synthetic_frame(config.family, index, 3).pixels for index in range(2)]
    return model, export_bundle(model, Header("random", config), folder, frames, fp16=True, onnx=onnx)


def dequantized(weight):
    """A matrix as the int8 kernels see it."""
    codes, scales = quantize_blocks(weight.numpy())
    return torch.from_numpy((codes - 128.0) * scales.repeat(INT8_BLOCK, 1)[:, : codes.shape[1]]).to(weight.dtype)


class EmulatedStep(TorchBackend):
    """PyTorch on the CPU, with each decode step run by the kernels' own source."""

    def __init__(self, model, bundle, int8=False):
        super().__init__(model)
        self.asynchronous, self.step, self.fused = True, "fused", {}
        for name in bundle.manifest.decoders:
            kernels = decode_kernels(bundle.manifest, name, int8)
            self.fused[f"{name}step"] = self.fused[f"{name}greedy"] = kernels, decode_weights(bundle, name, kernels)

    def bind(self, stage, inputs, outputs):
        if stage not in self.fused:
            return super().bind(stage, inputs, outputs)
        (kernels, weights), greedy = self.fused[stage], "draft" in inputs
        rows, length = inputs["draft" if greedy else "tokens"].shape
        arrays = {name: tensor.numpy() for name, tensor in (inputs | outputs).items()} | weights
        arrays |= {name: np.zeros(*spec) for name, spec in kernels.scratch(rows * length).items()}
        launches = kernels.launches(rows, length, inputs["position"].shape[1], greedy)
        return lambda: run_on_cpu(kernels.program(), launches, arrays)
