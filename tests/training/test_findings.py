"""Training on readings: the heads that they give, the captions written from them, and early stopping."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.app.cli.main import main
from lesioncap.calibration.dataset import read_samples
from lesioncap.calibration.quantization.quantize import open_pipeline, record_golden, write_int8
from lesioncap.calibration.quantization.ranges import measure_ranges
from lesioncap.engine import Captioner, InputError, Token
from lesioncap.engine.bundle.manifest import Bundle
from lesioncap.engine.families.colitis.text.descriptions import POSITIONS, describe
from lesioncap.engine.families.colitis.text.formatter import format_caption
from lesioncap.engine.families.colitis.text.observed import LESIONS, LEVELS, observed
from lesioncap.models.checkpoint import load_checkpoint, read_tensors
from lesioncap.training import trainer as loop
from lesioncap.training.augment import Augmentation
from lesioncap.training.colitis.batches import Epoch
from lesioncap.training.colitis.lux import LuxTask
from lesioncap.training.colitis.setup import configure
from lesioncap.training.colitis.text.alignment import alignment_prior
from lesioncap.training.phase import PhaseRun
from lesioncap.training.recipes.fields import Phase
from lesioncap.training.recipes.reader import read_recipe
from msgspec.structs import replace

EXAMPLE = (
    "MES 2: moderate colitis. The vascular pattern is obliterated, with marked erythema. "
    "Erosions lie in the upper left. There is no bleeding."
)


@pytest.fixture(scope="module")
def recipe(recipe_file):
    plain = read_recipe(str(recipe_file))
    return replace(
        plain,
        model=replace(plain.model, peak_pooling=True, decoder=replace(plain.model.decoder, vocabulary=512)),
        loss=replace(plain.loss, consistency=1),
        caveat="Learnt from drawings.",
        graph=Phase(epochs=1, graph_rate=1e-3),
        caption=replace(plain.caption, variants=2, recomposed=0.5, token_dropout=0.5),
    )


def test_the_commonest_wording():
    levels = {"vascular pattern": 2, "erythema": 2, "bleeding": 0, "ulceration": 1}
    assert describe("2", levels, {"bleeding": 4, "ulceration": 0}) == EXAMPLE
    assert describe("0-1", {"ulceration": 2}, {}) == "MES 0-1: at most mild colitis. Ulcers are seen."


@given(st.integers(0, 9999), st.sets(st.sampled_from(list(LEVELS)), min_size=1), st.sets(st.sampled_from(LESIONS)))
def test_every_wording_is_read_back_as_it_was_meant(seed, findings, placed):
    rng = np.random.default_rng(seed)
    for combination in product(range(3), repeat=len(findings)):
        levels = dict(zip(sorted(findings), combination, strict=True))
        text = describe("2", levels, {kind: int(rng.integers(9)) for kind in placed}, rng)
        formatted = "".join(word.text for word in format_caption([Token(text, None)], True))
        wanted = {name: LEVELS[name][levels[name]] if name in levels else None for name in LEVELS}
        assert observed(text) == observed(formatted) == wanted, text


def test_captions_vary_and_have_about_25_words():
    rng, levels = np.random.default_rng(0), dict.fromkeys(LEVELS, 1)
    texts = [describe("2", levels, dict.fromkeys(LESIONS, 0), rng) for _ in range(1000)]
    assert len(set(texts)) > 50 and 22 < np.mean([len(text.split()) for text in texts]) < 30


def words_by_key(text, mass, lesions):
    ends = np.cumsum([len(word) + 1 for word in text.split()])
    spans = [(end - len(word) - 1, end - 1) for word, end in zip(text.split(), ends, strict=True)]
    keys = alignment_prior(text, spans, np.array(mass, float), lesions).argmax(1)
    return {key: " ".join(np.array(text.split())[keys == key]) for key in set(keys) - {len(mass)}}


def test_only_a_lesions_words_are_aligned_and_with_a_node_of_its_kind():
    assert words_by_key(EXAMPLE, [0, 0, 3, 1], LESIONS) == {2: "Erosions upper left."}
    text = f"No ulcers. There is luminal bleeding in the {POSITIONS[4]}. Reported findings: ulceration."
    assert words_by_key(text, [2, 1, 3, 1], LESIONS) == {0: "luminal bleeding centre."}
    assert words_by_key("Marked erythema, and no ulcers.", [1, 2], ()) == {1: "erythema,"}
    assert words_by_key(EXAMPLE, [0, 0, 0, 0], LESIONS) == {}


def test_lesion_targets_turn_with_the_frame(recipe, read_data):
    samples = read_samples(read_data)
    config = configure(replace(recipe, model=read_recipe("lux-mini").model), samples, None)
    turning = Augmentation(jitter=0, turn=0, elastic=0, noise=0, quarter_turns=True)
    for seed in range(4):
        image, _, _, _, findings, view, lesions, _ = Epoch([samples[2]], config, turning, (seed,))[0]
        cells = image.astype(float).reshape(10, 32, 10, 32, 3).mean((1, 3)).reshape(100, 3)
        redness = cells[:, 0] / cells[:, 1]
        assert np.corrcoef(lesions[1], np.abs(redness - np.median(redness)))[0, 1] > 0.4
        assert (lesions[0] >= lesions[1] - 0.1).all()  # the box holds the mask
    assert (findings.tolist(), view) == ([[1, 1], [1, 1], [1, 0], [1, 1]], 0)
    _, _, grade, _, findings, view, lesions, _ = Epoch([samples[3]], config)[0]
    assert (grade.any(), findings.max(), view, lesions.max()) == (False, -1, 1, -1)  # a blurred frame teaches its view


@pytest.fixture(scope="module")
def checkpoint(recipe, read_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("findings") / "model"
    loop.train(recipe, read_data, path, "cpu")
    return path


def test_the_data_decides_the_heads_and_the_run_is_logged(checkpoint):
    model, header = load_checkpoint(checkpoint)
    assert (model.config.findings, model.config.lesions, model.config.views) == (tuple(LEVELS), LESIONS, ("ok", "blur"))
    assert (header.caveat, header.template_captions, header.progress) == ("Learnt from drawings.", True, None)
    log = [json.loads(line) for line in checkpoint.with_name("model.log.jsonl").read_text().splitlines()]
    assert [entry["phase"] for entry in log] == ["grade", "grade", "graph", "caption", "caption"]
    assert {"kappa", "bleeding_kappa", "view_accuracy"} <= log[1]["validation"].keys()
    assert log[-1]["validation"]["cider"] >= 0 and log[-1]["captions"][0].startswith("MES ")


def test_the_dual_branch_model_starts_from_lux_and_exports(checkpoint, read_data, frames, tmp_path):
    (tmp_path / "r.toml").write_text(tiny.DUAL.replace("max_tokens = 64", "max_tokens = 128"))
    dual = read_recipe(str(tmp_path / "r.toml"))
    dual = replace(
        dual,
        model=replace(dual.model, peak_pooling=True),
        grade=Phase(),
        caption=replace(dual.caption, epochs=1, variants=2, recomposed=0.5),
        refiner=replace(dual.refiner, simulated=8),
    )
    loop.train(dual, read_data, tmp_path / "dual", "cpu", start=checkpoint)
    ours, theirs = (read_tensors(path)[0]["encoder.lesion_head.weight"] for path in (tmp_path / "dual", checkpoint))
    assert torch.equal(ours, theirs)
    assert main(["export", str(tmp_path / "dual"), "--out", str(tmp_path / "bundle")]) == 0  # it compares every stage
    results = [r for r in Captioner.load(tmp_path / "bundle", "cpu").caption_many(frames) if r.status == "ok"]
    assert results and all(result.observed.keys() == LEVELS.keys() for result in results)
    assert {region.kind for result in results for region in result.regions} <= set(LESIONS)

    source = Bundle.open(tmp_path / "bundle")  # its second backbone's stage also reads the findings
    (tmp_path / "int8").mkdir()
    config = measure_ranges(source, [open_pipeline(source).probe(frame).tensors() for frame in frames[:4]])
    int8 = Captioner.load(record_golden(write_int8(source, config, tmp_path / "int8")).folder, "cpu")
    assert {result.status for result in int8.caption_many(frames)} >= {"ok"}


def test_findings_cannot_be_added_to_a_checkpoint_without_their_heads(recipe, read_data, tmp_path):
    folder = shutil.copytree(read_data, tmp_path / "data", ignore=shutil.ignore_patterns("readings.csv"))
    short = replace(recipe, grade=replace(recipe.grade, epochs=1), graph=Phase(), caption=Phase())
    loop.train(short, folder, tmp_path / "grades", "cpu")
    with pytest.raises(InputError, match="no head for vascular pattern"):
        loop.train(short, read_data, tmp_path / "m", "cpu", start=tmp_path / "grades")


def test_training_stops_early_with_the_best_epochs_weights(recipe, read_data, tmp_path, monkeypatch):
    scores, weights = iter([1.0, 3.0, 2.0, 2.5, 9.0]), []

    def validate(task, name=None):
        weights.append(task.model.decoder.embedding.weight.detach().clone())
        return {"cider": next(scores)} if name else {}

    monkeypatch.setattr(LuxTask, "validate", validate)
    caption = replace(recipe.caption, epochs=8, patience=2, frames=6)
    loop.train(replace(recipe, grade=Phase(), graph=Phase(), caption=caption), read_data, tmp_path / "m", "cpu")
    assert len(weights) == 5  # four epochs, and the finished model
    assert torch.equal(read_tensors(tmp_path / "m")[0]["decoder.embedding.weight"], weights[1].half())


def test_an_interrupted_run_can_be_exported(recipe, read_data, tmp_path, monkeypatch, capsys):
    epoch = PhaseRun.epoch

    def interrupted(run, index, *arguments):
        if index:
            raise KeyboardInterrupt
        return epoch(run, index, *arguments)

    monkeypatch.setattr(PhaseRun, "epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loop.train(replace(recipe, grade=Phase(), graph=Phase()), read_data, tmp_path / "m", "cpu")
    assert main(["export", str(tmp_path / "m.resume"), "--out", str(tmp_path / "bundle")]) == 0
    capsys.readouterr()
    assert main(["info", str(tmp_path / "bundle"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["provenance"]["unfinished_after"] == "caption 1/2"
