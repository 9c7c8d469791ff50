"""PlaqueCap's parts against Transformers' own."""

import copy

import msgspec
import numpy as np
import pytest
import torch
from lesioncap.engine import ModelError
from lesioncap.engine.decoding.decoder import TokenSequence
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.models import pretrained
from lesioncap.models.backend import torch_pipeline
from lesioncap.models.checkpoint import Header
from lesioncap.models.config import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    LanguageConfig,
    PlaqueConfig,
    QFormerConfig,
    SamConfig,
    SegmenterConfig,
)
from lesioncap.models.plaquecap.network import PlaqueCap
from lesioncap.models.plaquecap.qformer import QFormer
from lesioncap.models.plaquecap.sam import ImageEncoder, PromptEncoder
from lesioncap.training.ivus.simulator import simulate
from lesioncap.training.text.tokenizer import make_tokenizer

SMALL = PlaqueConfig(
    32,
    SegmenterConfig((8, 8, 8, 8), (1, 1, 1, 1), (1, 1, 1, 1), 8),
    SamConfig(None, width=16, heads=2, layers=1, channels=16),
    QFormerConfig(5, 16, 2, 1, 1, 4),
)


def sam_twins(config, size):
    from transformers import SamModel

    encoder, prompt = ImageEncoder(config, size), PromptEncoder(config, size)
    pretrained.load_sam(encoder, prompt, config)
    theirs = SamModel.from_pretrained(config.pretrained).eval()
    # Transformers resamples the relative tables itself. The absolute one, and the size that it expects, are set here.
    table = theirs.vision_encoder.pos_embed.permute(0, 3, 1, 2)
    table = torch.nn.functional.interpolate(table, (size // 16,) * 2, mode="bicubic", antialias=True)
    theirs.vision_encoder.pos_embed = torch.nn.Parameter(table.permute(0, 2, 3, 1))
    theirs.vision_encoder.patch_embed.image_size = (size, size)
    theirs.prompt_encoder.input_image_size = theirs.config.prompt_encoder_config.image_size = size
    theirs.config.prompt_encoder_config.image_embedding_size = size // 16
    return encoder, prompt, theirs


@torch.no_grad()
def check_sam(config, size):
    encoder, prompt, theirs = sam_twins(config, size)
    drawn = simulate(1, side=size)
    grey = torch.from_numpy(drawn.frame[..., 0].copy())[None]
    mean, std = (torch.tensor(x)[:, None, None] for x in (IMAGENET_MEAN, IMAGENET_STD))
    wanted = theirs.get_image_embeddings((grey[:, None] / 255 - mean) / std)
    torch.testing.assert_close(encoder(grey), wanted.flatten(2).transpose(1, 2), atol=2e-4, rtol=1e-3)

    box, logits = torch.tensor([[20.0, 31, 90, 70]]), 8 * torch.randn(1, size // 4, size // 4)
    sparse, dense = theirs.get_prompt_embeddings(input_boxes=box[:, None], input_masks=logits[:, None])
    torch.testing.assert_close(prompt(box, logits), (sparse[:, 0], dense.flatten(2).transpose(1, 2)), atol=1e-4, rtol=0)
    places = theirs.get_image_wide_positional_embeddings()[0].flatten(1).T
    torch.testing.assert_close(prompt.grid(), places, atol=1e-4, rtol=0)


def test_sams_encoders_match_transformers_on_the_real_weights(sam_base):
    check_sam(sam_base, 224)


def test_sams_windows_match_transformers_where_they_need_padding(tmp_path):
    import transformers

    vision = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "global_attn_indexes": [1]}
    vision |= {"window_size": 3, "image_size": 128, "mlp_dim": 128}
    model = transformers.SamModel(transformers.SamConfig(vision_config=vision))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.1)
        model.shared_image_embedding.positional_embedding.normal_()
    model.save_pretrained(tmp_path)
    check_sam(SamConfig(str(tmp_path), width=32, heads=2, layers=2, window=3, global_layers=(1,)), 128)


@pytest.fixture(scope="module", params=["llama", "untied llama in shards", "opt", "smollm"])
def language_twins(request, tmp_path_factory):
    import transformers

    torch.manual_seed(1)
    folder, opt = tmp_path_factory.mktemp("language"), request.param == "opt"
    if request.param == "smollm":
        config = request.getfixturevalue("smollm")
        theirs = transformers.AutoModelForCausalLM.from_pretrained(config.pretrained, dtype=torch.float32)
    else:
        tied = "untied" not in request.param
        sizes = {"vocab_size": 24, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
        if opt:
            theirs = transformers.OPTForCausalLM(transformers.OPTConfig(**sizes, ffn_dim=48, word_embed_proj_dim=32))
        else:
            sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": tied}
            theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, rms_norm_eps=1e-5))
        with torch.no_grad():
            for parameter in theirs.parameters():
                parameter += 0.25 * torch.randn_like(parameter)
        theirs.save_pretrained(folder, max_shard_size="1GB" if tied else "20KB")
        shape = (24, 32, 4, 4 if opt else 2, 2, 48)
        config = LanguageConfig(str(folder), None, "opt" if opt else "llama", *shape, tied, 10_000.0, 1e-5, 3, 16)
    ours = PlaqueCap(msgspec.structs.replace(SMALL, decoder=config), make_tokenizer(LanguageConfig(None), []))
    ours.start_from_pretrained()
    ours.soft_prefix = lambda *inputs: inputs[1][:, :1, None] * ours.chosen  # the box's first number picks a sign
    ours.chosen = 0.3 * torch.randn(5, config.width)
    return ours.finalize(), theirs.eval()


@pytest.mark.parametrize(
    "search",
    [DecodingParams(12), DecodingParams(12, 9), DecodingParams(12, beams=4), DecodingParams(12, 5, 3, 2.0)],
    ids=repr,
)
def test_our_decoders_equal_transformers_generate(language_twins, search):
    ours, theirs = language_twins
    decoder, stop = torch_pipeline(ours, Header("x", ours.config)).decoder("", search.beams), ours.decoding.end
    sequences = [TokenSequence({"box": np.full(4, sign)}, search) for sign in (1, -1)]
    for sequence in sequences:  # the second joins a step late
        decoder.admit(sequence)
        decoder.advance()
    while decoder.active:
        decoder.advance()
    options = {"num_beams": search.beams, "length_penalty": search.length_penalty} if search.beams > 1 else {}
    options |= {"max_new_tokens": search.max_tokens, "min_new_tokens": search.min_tokens, "eos_token_id": stop}
    for sequence, sign in zip(sequences, (1, -1), strict=True):
        start = torch.cat([sign * ours.chosen, theirs.get_input_embeddings().weight[stop, None]])[None]
        wanted = theirs.generate(inputs_embeds=start, attention_mask=torch.ones(1, 6), do_sample=False, **options)
        assert sequence.tokens == wanted[0].tolist()


def test_a_setting_that_shapes_cannot_show_is_checked(language_twins):
    ours, _ = language_twins
    wrong = msgspec.structs.replace(ours.config.decoder, norm_epsilon=1e-6)
    with pytest.raises(ModelError, match="norm_epsilon"):
        pretrained.load_language(ours.decoder, wrong)


@torch.no_grad()
def test_the_merged_q_former_equals_the_unmerged_one():
    unmerged = QFormer(QFormerConfig(6, 24, 2, 4, 2, 3), 16, 8).eval()
    merged = copy.deepcopy(unmerged)
    merged.injection = merged.injection.merged()
    image, prompt = torch.randn(2, 3, 9, 16)
    torch.testing.assert_close(merged(image, prompt), unmerged(image, prompt))
    assert (merged(image, prompt) - merged(image, image)).abs().max() > 1e-3  # which is all that W + AB could give

    injection = unmerged.injection  # eq. 5 for the first layer, by hand
    by_hand = injection.plain(image)[..., 24:48] + prompt @ injection.down.weight[3:6].T @ injection.up[1]
    torch.testing.assert_close(merged.injection(torch.cat([image, prompt], 2))[..., 24:48], by_hand)
