import copy
from itertools import product

import numpy as np
import pytest
import torch
from lesioncap.engine.bundle.preprocessing import Preprocessing
from lesioncap.engine.decoding.decoder import TokenSequence
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.engine.families.colitis.preprocessing import prepare
from lesioncap.engine.families.colitis.text.descriptions import POSITIONS
from lesioncap.engine.families.colitis.text.observed import LEVELS, observed
from lesioncap.models import pretrained
from lesioncap.models.backend import torch_pipeline
from lesioncap.models.checkpoint import Header
from lesioncap.models.colitis.dual import Refiner
from lesioncap.models.colitis.lux import Lux
from lesioncap.models.config import BackboneConfig, DecoderConfig, GraphConfig, LuxConfig
from lesioncap.models.layers.t5 import Decoder
from lesioncap.models.network import FP16_RESIDUAL_SCALE
from lesioncap.training.text.tokenizer import make_tokenizer

PROMPTS = [
    "translate English to German: The lining of the colon is red and swollen, and it bleeds when the scope touches it.",
    "summarize: The patient came in with a flare of colitis. The doctor saw ulcers and started a course of steroids.",
    "translate English to French: There is no sign of disease in this part of the bowel, so we will look again.",
]


def decode(pipeline, rows, search):
    """From the visual tokens and the heat map that the frames' workspace holds."""
    pipeline.frames.run(("graph",), rows)
    decoder, names = pipeline.decoder("", search.beams), pipeline.manifest.stages["memory"].inputs
    sequences = [
        TokenSequence({n: pipeline.frames.view(n, range(row, row + 1)) for n in names}, search) for row in rows
    ]
    for sequence in sequences:
        decoder.admit(sequence)
    while decoder.active:
        decoder.advance()
    return sequences


@pytest.fixture(scope="module")
def twins(t5_small):
    """Transformers' T5, and our decoder with its graph path gated off, on 16 encoded tokens."""
    from transformers import T5ForConditionalGeneration

    backbone = BackboneConfig(None, stem=4, widths=(4, 4, 4, 4), depths=(1, 1, 1, 1), last_stride=1)
    config = LuxConfig(
        preprocessing=Preprocessing(64, 4), backbone=backbone, decoder=t5_small, graph=GraphConfig(hidden=4)
    )
    ours = Lux(config, make_tokenizer(t5_small, []))
    ours.start_from_pretrained()
    ours.finalize().prefixes.fill_(-1)
    ours.visual_norm = torch.nn.Identity()
    for layer in ours.decoder.layers:
        layer.gate.weight.zero_()
        layer.gate.bias.fill_(50)
    theirs = T5ForConditionalGeneration.from_pretrained(t5_small.pretrained).eval()
    ids = torch.tensor([[*ours.tokenizer.encode(prompt).ids[:15], 1] for prompt in PROMPTS])
    with torch.no_grad():
        return torch_pipeline(ours, Header("t5", config)), theirs, ids, theirs.encoder(ids).last_hidden_state


@pytest.mark.parametrize(
    "search",
    [
        DecodingParams(32),
        DecodingParams(32, 25),
        DecodingParams(32, beams=4),
        DecodingParams(32, 0, 4, 2.0),
        DecodingParams(32, 20, 4, 0.5),
        DecodingParams(6, beams=3),
    ],
    ids=repr,
)
def test_our_t5_equals_transformers_generate(twins, search):
    pipeline, theirs, ids, encoded = twins
    rows = range(len(ids))
    pipeline.frames.write("visual", rows, encoded.numpy())
    options = {"num_beams": search.beams, "length_penalty": search.length_penalty} if search.beams > 1 else {}
    for decoded, prompt in zip(decode(pipeline, rows, search), ids, strict=True):
        wanted = theirs.generate(
            prompt[None], max_new_tokens=search.max_tokens, min_new_tokens=search.min_tokens, **options
        )
        assert decoded.tokens == wanted[0, 1:].tolist()


def test_the_positions_follow_the_graph(mini_model, frames):
    """The same visual tokens with the regions moved: only the graph can tell the decoder where they are."""
    pipeline = torch_pipeline(*mini_model)
    workspace, row, grid = pipeline.frames, range(1), pipeline.manifest.preprocessing.grid
    pipeline.encode([prepare(frames[0], pipeline.manifest.preprocessing)], row)
    for zones in zip(range(9), np.roll(range(9), 4), strict=True):
        maps = np.zeros((2, grid, grid))
        for cells, zone in zip(maps, zones, strict=True):
            cells[zone // 3 * (grid - 2) // 2 :, zone % 3 * (grid - 2) // 2 :][:2, :2] = 1
        workspace.write("lesion_maps", row, maps.ravel())
        text = pipeline.tokenizer.decode(decode(pipeline, row, DecodingParams(96))[0].tokens)
        assert f"bleeding in the {POSITIONS[zones[0]]}." in text and f"lie in the {POSITIONS[zones[1]]}." in text


def test_the_findings_follow_the_image(mini_model, frames):
    """The same grade and graph, with another image's heads: the decoder must state whatever they found."""
    pipeline = torch_pipeline(*mini_model)
    workspace, row = pipeline.frames, range(1)
    pipeline.encode([prepare(frames[0], pipeline.manifest.preprocessing)], row)
    maps = workspace.read("lesion_maps", row).reshape(2, -1)
    for levels in product(range(3), repeat=4):
        workspace.write("finding_logits", row, np.array(levels)[:, None] - [0.5, 1.5])
        workspace.write("lesion_maps", row, (maps * (np.array(levels[2:])[:, None] > 0)).ravel())
        text = pipeline.tokenizer.decode(decode(pipeline, row, DecodingParams(96))[0].tokens)
        assert list(observed(text).values()) == [names[x] for names, x in zip(LEVELS.values(), levels, strict=True)]


@torch.no_grad()
def test_our_whole_t5_equals_transformers_on_padded_text(twins, t5_small):
    _, theirs, ids, _ = twins
    ours = Refiner(t5_small).eval()
    pretrained.adapt_t5(ours, "decoder", t5_small, True)
    pretrained.load_t5_encoder(ours.reader, t5_small)
    text, tokens = torch.cat([ids, ids], 1), ids.roll(1, 1)
    text[0, 9:] = text[1, 25:] = 0
    wanted = theirs(text, attention_mask=text != 0, decoder_input_ids=tokens).logits
    torch.testing.assert_close(ours(tokens, text), wanted, atol=2e-3, rtol=0)


@torch.no_grad()
def test_a_residual_past_fp16s_range_stays_finite_and_right():
    exact = Decoder(DecoderConfig(None, vocabulary=50, width=32, heads=2, layers=2, feed_forward=64))
    exact.layers[0].feed_in.weight *= 300
    exact.layers[0].feed_out.weight *= 600

    def logits(decoder, dtype):
        seen = torch.linspace(-1, 1, 4 * 32).reshape(1, 4, 32).to(dtype)
        memory = [layer.cross_attention_kv(seen[:, :3], seen[:, 3:]) for layer in decoder.layers]
        bias = decoder.bias((torch.arange(9)[:, None] - torch.arange(9))[None])
        return decoder(torch.arange(9)[None], bias, memory, torch.zeros(1, 1, 1, 1))[0]

    def halved(scale):
        decoder = copy.deepcopy(exact)
        decoder.shrink_residual(scale)
        for module in (decoder.embedding, *(m for m in decoder.modules() if isinstance(m, torch.nn.Linear))):
            module.half()
        return logits(decoder, torch.float16)

    assert not halved(1.0).isfinite().all()
    torch.testing.assert_close(halved(FP16_RESIDUAL_SCALE), logits(exact, torch.float32), atol=0.02, rtol=0)
