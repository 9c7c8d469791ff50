"""Each imported part equals the output of the library that saved it, and what cannot is refused by name."""

import json
import pickle

import foreign
import pytest
import torch
import transformers
from foreign import saved, with_adapter
from hub import from_hub
from lesioncap.engine import ModelError
from lesioncap.models import pretrained
from lesioncap.models.colitis.dual import Refiner
from lesioncap.models.config import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    BackboneConfig,
    DecoderConfig,
    LanguageConfig,
    QFormerConfig,
    SegmenterConfig,
)
from lesioncap.models.layers.language import LanguageModel
from lesioncap.models.layers.resnet import Backbone
from lesioncap.models.plaquecap.qformer import QFormer
from lesioncap.models.plaquecap.segformer import Segmenter
from lesioncap.models.pretrained.parts import PARTS, place_of
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def configured(kind, name):
    source = pretrained.Source(str(name))
    family, part = place_of(source)
    return kind(pretrained=str(name), **PARTS[family][part](source))


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=1e-4)


def our_t5(name):
    config = configured(DecoderConfig, name)
    ours = Refiner(config).eval()
    pretrained.adapt_t5(ours, "decoder", config, True)
    pretrained.load_t5_encoder(ours.reader, config)
    return ours


def check_t5(name, theirs):
    text, tokens = torch.randint(2, 300, (2, 2, 20))
    text[0, 9:] = 0
    close(our_t5(name)(tokens, text), theirs(input_ids=text, attention_mask=text != 0, decoder_input_ids=tokens).logits)


def test_flan_t5_on_the_real_weights():
    name = from_hub(DecoderConfig("google/flan-t5-small")).pretrained
    check_t5(name, transformers.T5ForConditionalGeneration.from_pretrained(name).eval())


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q": 5}, "alpha_pattern": {"wo": 11}},
        {"target_modules": ["k", "wo"], "use_dora": True},
        {"target_modules": ["lm_head"], "modules_to_save": ["final_layer_norm"]},
    ],
    ids=["plain", "rslora", "dora", "output"],
)
@pytest.mark.parametrize(
    "later", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}], ids=["1.0", "1.1"]
)
def test_t5_and_an_adapter_beside_it(later, lora, tmp_path):
    theirs = saved(foreign.t5(**later), tmp_path)
    check_t5(tmp_path, theirs)
    check_t5(tmp_path, with_adapter(theirs, tmp_path, **lora))


def check_segformer(folder, theirs, order):
    ours = Segmenter(config := configured(SegmenterConfig, folder), 64).eval()
    pretrained.load_segformer(ours, config)
    grey = torch.randint(256, (2, 64, 64), dtype=torch.uint8)
    mean, std = (torch.tensor(x)[:, None, None] for x in (IMAGENET_MEAN, IMAGENET_STD))
    output = theirs(pixel_values=(grey[:, None] / 255 - mean) / std, output_hidden_states=True)
    logits, descriptor = ours(grey)
    close(descriptor, output.hidden_states[1].mean((2, 3)))
    if len(order) == 3:
        background, wall, lumen = output.logits[:, order].unbind(1)
        close(logits, torch.stack([wall.maximum(lumen) - background, lumen - wall.maximum(background)], 3))
    elif order:
        close(logits[..., 0], output.logits[:, -1] - (output.logits[:, 0] if len(order) == 2 else 0))


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"num_labels": 1}, [0]),
        ({"num_labels": 2, "mlp_ratios": [2] * 4, "sr_ratios": [4, 2, 1, 1]}, [0, 1]),
        ({"id2label": {0: "Lumen", 1: "media", 2: "background"}}, [2, 1, 0]),
        ({"num_labels": 150}, []),
        ({"kind": transformers.SegformerForImageClassification}, []),
    ],
    ids=["sigmoid", "binary", "named", "other classes", "mit"],
)
def test_segformer_and_mit(options, order, tmp_path):
    check_segformer(tmp_path, saved(foreign.segformer(**options), tmp_path), order)


def test_an_adapter_in_its_own_folder_finds_its_base(tmp_path):
    saved(foreign.segformer(num_labels=3), tmp_path / "base")
    theirs = transformers.SegformerForSemanticSegmentation.from_pretrained(tmp_path / "base")
    targets = ["q_proj", "fc2", "linear_fuse", "patch_embeddings.proj"]
    theirs = with_adapter(theirs, tmp_path / "lora", target_modules=targets, modules_to_save=["classifier"], bias="all")
    check_segformer(tmp_path / "lora", theirs, [0, 1, 2])


@pytest.mark.parametrize("channels", [20, 12])
def test_blip2s_q_former_with_an_adapter(channels, tmp_path):
    theirs = saved(foreign.blip2(), tmp_path)
    with_adapter(theirs, tmp_path, target_modules=["query", "key", "dense", "language_projection", "q_proj"])
    ours = QFormer(config := configured(QFormerConfig, tmp_path), channels, 32).eval()
    pretrained.load_qformer(ours, config)
    image, prompt = torch.randn(2, 3, 9, channels)
    read = ours.injection.bridge(image) if channels != 20 else image
    states = theirs.qformer(query_embeds=theirs.query_tokens.expand(3, -1, -1), encoder_hidden_states=read)[0]
    ours.injection = ours.injection.merged()
    close(ours(image, prompt), theirs.language_projection(states))


def test_opt_as_the_hub_stores_it_with_an_adapter(tmp_path):
    theirs = with_adapter(
        foreign.opt_as_on_the_hub(tmp_path), tmp_path, target_modules=["v_proj", "fc1", "embed_tokens"]
    )
    ours = LanguageModel(config := configured(LanguageConfig, tmp_path), 32).eval()
    pretrained.load_language(ours, config)
    text, tokenizer = "\nA bright plaque, ≥ 2 mm.\n", pretrained.load_tokenizer(pretrained.Source(str(tmp_path)))
    tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False).ids])
    assert tokenizer.decode(tokens[0].tolist()) == text and tokens[0, 0] == config.stop_token
    close(ours.teacher_forced(torch.zeros(1, 0, 32), tokens), theirs(input_ids=tokens).logits)


def our_resnet(name):
    ours = Backbone(config := configured(BackboneConfig, name), ()).eval()
    pretrained.load_resnet(ours, config)
    return ours


def test_a_resnet_with_an_adapter(tmp_path):
    theirs = with_adapter(saved(foreign.resnet(), tmp_path), tmp_path, target_modules=["convolution"], use_dora=True)
    image = torch.randn(1, 3, 64, 64)
    close(our_resnet(tmp_path)(image), list(theirs(image, output_hidden_states=True).hidden_states[2:]))


def test_a_pth_file_is_read_as_timms_own_and_a_leftover_tensor_is_named(tmp_path):
    config = from_hub(BackboneConfig("timm/resnet18.a1_in1k"))
    tensors = load_file(pretrained.fetch(config, "model.safetensors"))
    wrapped = {f"module.{name}": x for name, x in tensors.items() if "num_batches" not in name}
    torch.save(wrapped, tmp_path / "best.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ModelError, match=r"PyTorch before 1\.6"):
        our_resnet(tmp_path / "best.pth")
    torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / "best.pth")
    torch.testing.assert_close(
        our_resnet(tmp_path / "best.pth").state_dict(), our_resnet(config.pretrained).state_dict()
    )
    torch.save(tensors | {"layer1.0.se.fc1.weight": torch.zeros(1)}, tmp_path / "best.pth")
    with pytest.raises(ModelError, match=r"left over: layer1\.0\.se\.fc1\.weight"):
        our_resnet(tmp_path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file's code was run",)


def test_a_pickle_runs_no_code(tmp_path):
    (tmp_path / "model.pth").write_bytes(pickle.dumps(Trap(), 2))
    with pytest.raises(ModelError, match="without running its code"):
        our_resnet(tmp_path / "model.pth")
    torch.save(Trap(), tmp_path / "model.pth")
    with pytest.raises(ModelError, match="holds more than tensors"):
        our_resnet(tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"feed_forward_proj": "gated-silu"}, "feed_forward_proj = gated-silu"),
        ("config.json", {"relative_attention_max_distance": 64}, "relative_attention_max_distance = 64"),
        ("config.json", {"model_type": "bart"}, "type bart"),
        ("adapter_config.json", {"peft_type": "IA3"}, "peft_type = IA3"),
        ("adapter_config.json", {"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        (
            "adapter_model.safetensors",
            {"decoder.x.lora_A.weight": torch.zeros(1)},
            "does not fit its base model at decoder.x",
        ),
        ("model.safetensors", {"decoder.extra.weight": torch.zeros(1)}, "left over: decoder.extra.weight"),
    ],
)
def test_what_is_not_supported_is_named(file, change, named, tmp_path):
    with_adapter(saved(foreign.t5(), tmp_path), tmp_path)
    path = tmp_path / file
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        save_file({name: x.clone() for name, x in (load_file(path) | change).items()}, path)
    with pytest.raises(ModelError, match=named):
        our_t5(tmp_path)
