import json
import shutil

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.app.cli.main import main
from lesioncap.calibration.dataset import Sample, read_samples
from lesioncap.engine import Captioner, InputError, ModelError
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.engine.families.colitis.preprocessing import prepare
from lesioncap.engine.frames import read_frame
from lesioncap.models.backend import torch_pipeline
from lesioncap.models.checkpoint import FORMAT, Header, load_checkpoint, read_tensors, save_checkpoint, write_tensors
from lesioncap.models.colitis.lux import Lux
from lesioncap.training import losses
from lesioncap.training import trainer as loop
from lesioncap.training.augment import Augmentation, augment
from lesioncap.training.colitis.batches import Epoch
from lesioncap.training.phase import PhaseRun
from lesioncap.training.recipes.fields import PseudoRound
from lesioncap.training.recipes.reader import BUILT_IN, read_recipe
from lesioncap.training.split import training_split
from lesioncap.training.text.tokenizer import make_tokenizer
from msgspec.structs import replace


@pytest.fixture(scope="module")
def recipe(recipe_file):
    return read_recipe(str(recipe_file))


@pytest.fixture(scope="module")
def checkpoint(recipe_file, data, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "modèle.safetensors"
    assert main(["train", str(recipe_file), "--data", str(data), "--out", str(path), "--device", "cpu"]) == 0
    return path


def test_train_export_caption(checkpoint, tmp_path, frames, capsys):
    assert main(["export", str(checkpoint), "--out", str(tmp_path / "bundle")]) == 0
    captioner, reference = Captioner.load(tmp_path / "bundle", "cpu"), torch_pipeline(*load_checkpoint(checkpoint))
    for frame, result in zip(frames, captioner.caption_many(frames), strict=True):
        (reading,) = reference.infer([prepare(frame, reference.manifest.preprocessing)], DecodingParams(48))
        assert result.token_ids == reading.tokens
        assert result.caption.startswith(f"MES {result.grade.label}:")
        assert {r.kind for r in result.regions} <= {"evidence" if result.grade.label == "0-1" else "lesion"}
    capsys.readouterr()
    assert main(["info", str(tmp_path / "bundle"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["provenance"]["captions"] == "template-written"


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_resumed_run_ends_where_an_unbroken_one_does(recipe, data, checkpoint, tmp_path, monkeypatch, stop):
    epoch, calls, out = PhaseRun.epoch, [], tmp_path / "model"

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == stop + 1:
            raise KeyboardInterrupt
        return epoch(*arguments)

    monkeypatch.setattr(PhaseRun, "epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loop.train(recipe, data, out, "cpu")
    with pytest.raises(InputError, match="another recipe or data"):
        loop.train(replace(recipe, weight_decay=0.5), data, out, "cpu")
    loop.train(recipe, data, out, "cpu")
    assert len(calls) == 5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.log.jsonl"]
    assert len((tmp_path / "model.log.jsonl").read_text().splitlines()) == 4
    torch.testing.assert_close(read_tensors(out)[0], read_tensors(checkpoint)[0], rtol=0, atol=0)


def test_a_checkpoint_can_be_trained_further(recipe, data, checkpoint, tmp_path):
    further = replace(recipe, grade=replace(recipe.grade, epochs=0), caption=replace(recipe.caption, epochs=1))
    assert loop.train(further, data, tmp_path / "m", start=checkpoint)["started_from"]["seed"] == 0
    before, after = (read_tensors(path)[0] for path in (checkpoint, tmp_path / "m"))
    assert torch.equal(before["encoder.head.score.weight"], after["encoder.head.score.weight"])
    assert not torch.equal(before["decoder.embedding.weight"], after["decoder.embedding.weight"])
    with pytest.raises(InputError, match="not the model"):
        loop.train(replace(recipe, model=replace(recipe.model, fusion_rank=2)), data, tmp_path / "n", start=checkpoint)


def test_given_captions_are_learnt_and_spread_by_the_pseudo_round(recipe, data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    texts = ["Normal mucosa.", "Marked erythema with erosions.", "Deep ulcers and bleeding."]
    rows = [f"{i}.png,{(0, 2, 3)[i % 3]},{texts[i % 3] if i < 27 else ''}" for i in range(36)]
    (folder / "labels.csv").write_text("\n".join(["file,mes,caption", *rows]))
    pseudo = PseudoRound(epochs=1, decoder_rate=1e-4, label_smoothing=0.1, min_confidence=0.3, min_cider=0.1)
    joint = replace(recipe.caption, epochs=12, head_rate=3e-3, backbone_rate=1e-3, attention_rate=1e-3)
    provenance = loop.train(
        replace(recipe, caption=joint, pseudo=pseudo, match_histogram=True, validation=0), folder, tmp_path / "m"
    )
    assert provenance["captions"] == "from the training data"
    assert 0 < provenance["pseudo_captions"] <= 9
    model, header = load_checkpoint(tmp_path / "m")
    pipeline, view = torch_pipeline(model, header), prepare(read_frame(folder / "2.png"), model.config.preprocessing)
    (reading,) = pipeline.infer([view], DecodingParams(48))
    assert pipeline.describe(view, reading)["caption"].endswith(texts[reading.outputs["grade_logits"].argmax()])
    assert (header.region_kind, len(model.config.preprocessing.histogram)) == ("evidence", 3)


def test_an_adapted_checkpoint_holds_only_the_trained_parts(recipe, resnet_18, t5_small, tmp_path):
    backbone = replace(resnet_18, rank=2, last_stride=1)
    config = replace(recipe.model, backbone=backbone, decoder=replace(t5_small, rank=2), fusion_rank=8)
    model = Lux(config, make_tokenizer(config.decoder, []))
    frozen = model.start_from_pretrained()
    for name, parameter in model.named_parameters():
        if ".up." in name:
            torch.nn.init.normal_(parameter, std=0.01)
    save_checkpoint(tmp_path / "m", model, frozen, Header("adapted", config))
    assert (tmp_path / "m").stat().st_size < 1.5e6
    torch.testing.assert_close(
        load_checkpoint(tmp_path / "m")[0].state_dict(), model.finalize().state_dict(), atol=2e-3, rtol=2e-3
    )


def test_template_captions_are_a_field_of_the_header_and_not_its_provenance(checkpoint, tmp_path):
    tensors, header = read_tensors(checkpoint)
    write_tensors(tmp_path / "reworded", tensors, header | {"provenance": {"captions": "by rule"}})
    write_tensors(tmp_path / "free", tensors, header | {"template_captions": False})
    assert load_checkpoint(tmp_path / "reworded")[1].template_captions
    assert not load_checkpoint(tmp_path / "free")[1].template_captions


def test_bad_checkpoints_are_one_sentence(checkpoint, tmp_path):
    tensors, header = read_tensors(checkpoint)
    (tmp_path / "cut").write_bytes(checkpoint.read_bytes()[:-9])
    write_tensors(tmp_path / "new", tensors, header | {"format": FORMAT + 1})
    write_tensors(tmp_path / "short", dict(list(tensors.items())[1:]), header)
    for name, message in {
        "cut": "damaged",
        "new": "upgrade lesioncap",
        "short": "do not fit",
        "none": "missing",
    }.items():
        with pytest.raises(ModelError, match=message):
            load_checkpoint(tmp_path / name)


def test_training_sees_what_inference_sees(recipe, data):
    sample = read_samples(data)[1]
    (batch,) = Epoch([sample], recipe.model).batches(1, torch.device("cpu"))
    assert np.array_equal(batch.image[0], prepare(read_frame(sample.file), recipe.model.preprocessing).image)


def test_a_captioned_frame_is_not_turned(recipe, data):
    turning = Augmentation(jitter=0, turn=1, noise=0, zoom=1, quarter_turns=True)
    for caption in ("Ulcer at the upper left.", None):
        samples = [Sample(data / "1.png", (2,), caption)]
        plain, augmented = (Epoch(samples, recipe.model, settings)[0][0] for settings in (None, turning))
        assert np.array_equal(plain, augmented) == bool(caption)


@given(st.integers(0, 9999))
def test_a_mask_moves_with_its_frame(seed):
    frame = np.zeros((60, 90, 3), np.uint8)
    frame[15:35, 20:50] = 255
    settings = Augmentation(jitter=0, turn=0.5, elastic=0.5, noise=0, zoom=0.5, quarter_turns=True)
    moved, mask = augment(frame, frame[..., 0], settings, np.random.default_rng(seed), True)
    unblended = np.isin(moved[..., 0], (0, 255))
    assert mask.any() and unblended.mean() > 0.9 and np.array_equal(moved[..., 0][unblended], mask[unblended])


def test_losses_by_hand():
    heat, mask = torch.tensor([[1.0, 1, 0], [1, 0, 0]]), torch.tensor([[1.0, 0, 0], [0, 0, 0]])
    assert losses.localisation_loss(heat, mask) == pytest.approx(1 / 3)
    scores, prior = (
        torch.tensor([[[0.0, -1e9, 0], [0, 0, 0], [9, 0, 0]]]),
        torch.tensor([[[1.0, 0, 0], [0, 0, 1], [0, 0, 0]]]),
    )
    assert losses.alignment_loss(scores, prior) == pytest.approx(np.log(6) / 2)
    assert losses.ordinal_loss(torch.tensor([0.0, 5]), torch.tensor([0.5, -1])) == pytest.approx(np.log(2))
    target = torch.tensor([[0.5, 0.5], [0, 0]])
    assert losses.grade_loss(torch.zeros(2, 2), target, torch.tensor([1.0, 3])) == pytest.approx(2 * np.log(2))


def test_groups_stay_within_a_split(data):
    samples = read_samples(data)
    train, validation = training_split(samples, 0.3, 0)
    assert len(train) + len(validation) == 36 and len(validation) == 10
    assert not {s.group for s in train} & {s.group for s in validation}
    with pytest.raises(InputError, match="also in `test`"):
        training_split([*samples, Sample(data / "x", group="0", split="test")], 0.3, 0)


def test_recipes_are_checked(recipe, data, tmp_path):
    names = {read_recipe(name).name for name in BUILT_IN}
    assert names == {
        "lux-mini",
        "lux-base",
        "lux-paper",
        "dual-base",
        "dual-paper",
        "plaquecap-base",
        "plaquecap-paper",
    }
    for text, message in {
        "[segment]\nepochs = 3": "no phase of this model",
        "[grade]\nepoch = 3": "unknown field `epoch`",
        "model.preprocessing.size = 300": "size 300",
        "model.family = 'other'": "`other` is none of lux, dual, plaquecap",
    }.items():
        (tmp_path / "r.toml").write_text(f'name = "x"\n{text}')
        with pytest.raises(InputError, match=message):
            read_recipe(str(tmp_path / "r.toml"))
    with pytest.raises(InputError, match="No training frame has the grade 1"):
        loop.train(
            replace(recipe, model=msgspec.structs.replace(recipe.model, labels=tuple("0123"))), data, tmp_path / "m"
        )
