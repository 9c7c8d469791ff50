"""LUX: the encoder, the lesion graph and the decoder, and the stages that they run as."""

from typing import Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..engine.bundle import Precision
from ..engine.lux import grade_prefix
from ..engine.search import HIDDEN
from . import lowrank, pretrained
from .config import LuxConfig
from .encoder import Encoder, Encoding
from .graph import GraphStage, LesionGraph
from .resnet import ConvNorm
from .stages import Stage, Table, pick_stage
from .t5 import Decoder, KeyValue

MEMORY_GAIN = 0.25  # about the RMS of a T5 encoder's output, which the decoder's weights expect
FP16_RESIDUAL_SCALE = 2.0**-3


class Lux(nn.Module):
    prefixes: Tensor

    def __init__(self, config: LuxConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        width = config.decoder.width
        self.encoder = Encoder(config)
        self.graph = GraphStage(config.graph, config.preprocessing.grid, width)
        self.decoder = Decoder(config.decoder)
        self.visual_norm, self.node_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        for norm in (self.visual_norm, self.node_norm):
            nn.init.constant_(norm.weight, MEMORY_GAIN)
        prefixes = torch.full((len(config.labels), config.decoder.max_tokens), -1, dtype=torch.int32)
        for row, label in zip(prefixes, config.labels, strict=True):
            ids = tokenizer.encode(grade_prefix(label), add_special_tokens=False).ids
            row[: len(ids)] = torch.tensor(ids)
        self.register_buffer("prefixes", prefixes, persistent=False)

    def start_from_pretrained(self, whole: bool = True) -> set[str]:
        """Loads the hub's weights and adds the adapters. Returns the names of the tensors that stay the hub's.

        Without `whole`, only adapted parts are fetched: a checkpoint holds the others entire.
        """
        backbone, decoder = self.config.backbone, self.config.decoder
        if backbone.pretrained and (whole or backbone.rank):
            pretrained.load_resnet(self.encoder.backbone, backbone)
        if decoder.pretrained and (whole or decoder.rank):
            pretrained.load_t5(self.decoder, decoder)
        frozen: set[str] = set()
        if backbone.rank:
            lowrank.adapt(self.encoder.backbone.stages, backbone.rank, lambda name: not name.startswith("0."))
            frozen |= {name for name in self.state_dict() if name.endswith(".convolution.weight")}
        if decoder.rank:
            lowrank.adapt(self.decoder, decoder.rank, lambda name: not name.endswith("gate"))
            frozen |= {"decoder.embedding.weight", "decoder.position_bias.weight"}
        return frozen | {name for name in self.state_dict() if name.endswith(".base.weight")}

    def finalize(self) -> Self:
        """The form that runs and exports: adapters merged, batch norms folded, nothing to train."""
        self.eval()
        lowrank.merge(self)
        for module in list(self.modules()):
            if isinstance(module, ConvNorm):
                module.fold()
        return self.requires_grad_(False)

    def to_fp16(self) -> Self:
        """Products in fp16; norms, sums and the residual in fp32. Call it once, after `finalize`."""
        self.decoder.shrink_residual(FP16_RESIDUAL_SCALE)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d) or module is self.decoder.embedding:
                module.half()
        return self

    def remember(self, visual: Tensor, nodes: Tensor, mass: Tensor) -> tuple[list[KeyValue], Tensor, Tensor]:
        """Once a frame: each layer's cross-attention K/V, the bias that hides absent nodes, and eq. 10's keys."""
        dtype = self.decoder.embedding.weight.dtype
        visual, nodes = self.visual_norm(visual.float()).to(dtype), self.node_norm(nodes).to(dtype)
        absent = torch.cat([mass <= 0, mass[:, :1] < 0], 1)  # the descriptor is always there
        memory = [layer.remember(visual, nodes) for layer in self.decoder.layers]  # type: ignore[operator]
        return memory, (absent * HIDDEN)[:, None, None], nodes[:, :-1].transpose(1, 2)

    def alignment(self, query: Tensor, node_keys: Tensor, node_bias: Tensor) -> Tensor:
        """Eq. 10 before its softmax: (batch, tokens, nodes)."""
        return (query @ node_keys).float() * query.shape[2] ** -0.5 + node_bias[:, 0, :, :-1]

    def forward(self, tokens: Tensor, visual: Tensor, graph: LesionGraph) -> tuple[Tensor, Tensor]:
        """All positions at once, with no cache: logits and alignment scores."""
        memory, node_bias, node_keys = self.remember(visual, graph.nodes, graph.mass)
        position = torch.arange(tokens.shape[1], device=tokens.device)
        bias = self.decoder.bias((position[:, None] - position)[None])
        logits, query, _ = self.decoder(tokens, bias, memory, node_bias)
        return logits, self.alignment(query, node_keys, node_bias)

    @property
    def precision(self) -> Precision:
        return "fp16" if self.decoder.embedding.weight.dtype == torch.float16 else "fp32"

    def stages(self) -> dict[str, Stage]:
        config, decoder = self.config, self.config.decoder
        side, cells, nodes = config.preprocessing.size, config.preprocessing.grid**2, config.graph.nodes
        heads, size, keys = decoder.heads, decoder.width // decoder.heads, cells + nodes + 1
        real = "float16" if self.precision == "fp16" else "float32"
        memory = [f"memory_{kind}{index}" for index in range(decoder.layers) for kind in "kv"]
        caches = [f"cache_{kind}{index}" for index in range(decoder.layers) for kind in "kv"]
        table: Table = {
            "image": ("uint8", (side, side, 3)),
            "field": ("float32", (cells,)),
            "visual": (real, (cells, decoder.width)),
            "grade_logits": ("float32", (len(config.labels),)),
            "heat": ("float32", (cells,)),
            "descriptor": ("float32", (self.encoder.descriptor_size,)),
            "nodes": ("float32", (nodes + 1, decoder.width)),
            "mass": ("float32", (nodes,)),
            "owner": ("int32", (cells,)),
            "zone": ("int32", (nodes,)),
            "prefix": ("int32", (decoder.max_tokens,)),
            "node_bias": ("float32", (1, 1, nodes + 1)),
            "node_keys": (real, (decoder.width, nodes)),
            "tokens": ("int32", ("beams",)),
            "slot": ("int32", ()),
            "position": ("int32", ("slots",)),
            "hidden": ("float32", ("beams", "slots")),
            "logits": ("float32", ("beams", decoder.vocabulary)),
            "attribution": ("int32", ("beams",)),
            **dict.fromkeys(memory[::2], (real, (heads, size, keys))),
            **dict.fromkeys(memory[1::2], (real, (heads, keys, size))),
            **dict.fromkeys(caches, (real, (heads, "slots", size))),
        }
        remembered = ("node_bias", "node_keys", *memory)
        step_inputs = ("tokens", "slot", "position", "hidden", *remembered, *caches)
        step_outputs = ("logits", "attribution", *(f"next_{name}" for name in caches))
        return {
            "encoder": Stage.of("encoder", self.encoder, table, ("image", "field"), Encoding._fields),
            "graph": Stage.of("graph", self.graph, table, ("visual", "heat"), LesionGraph._fields),
            "memory": Stage.of(
                "memory", self._memory, table, ("visual", "nodes", "mass", "grade_logits"), ("prefix", *remembered)
            ),
            "step": Stage.of("step", self._step, table, step_inputs, step_outputs, caches),
            "pick": pick_stage(decoder.vocabulary, decoder.max_tokens),
        }

    def _memory(self, visual: Tensor, nodes: Tensor, mass: Tensor, grade_logits: Tensor) -> list[Tensor]:
        memory, node_bias, node_keys = self.remember(visual, nodes, mass)
        prefix = self.prefixes.index_select(0, grade_logits.argmax(1))
        return [prefix, node_bias, node_keys, *(tensor for pair in memory for tensor in pair)]

    def _step(
        self,
        tokens: Tensor,
        slot: Tensor,
        position: Tensor,
        hidden: Tensor,
        node_bias: Tensor,
        node_keys: Tensor,
        *keys_values: Tensor,
    ) -> list[Tensor]:
        """Writes `tokens` to the cache from `slot` on. `position` says where each slot lies in its caption."""
        pairs = list(zip(keys_values[::2], keys_values[1::2], strict=True))
        memory, caches = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
        own = position.gather(1, slot[:, None] + torch.arange(tokens.shape[1], device=slot.device))
        bias = self.decoder.bias(own[:, :, None] - position[:, None]) + hidden[:, None]
        logits, query, caches = self.decoder(tokens, bias, memory, node_bias, caches, slot)
        attribution = self.alignment(query, node_keys, node_bias).argmax(2).int()
        return [logits, attribution, *(tensor for pair in caches for tensor in pair)]
