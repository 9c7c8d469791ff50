"""Gradient accumulation, distillation, averaged checkpoints and matched prevalence."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
import transformers
from lesioncap.calibration.dataset import read_samples, select
from lesioncap.models.checkpoint import average_checkpoints, load_checkpoint, open_checkpoint, read_tensors
from lesioncap.models.config import DualConfig, LuxConfig, PlaqueConfig
from lesioncap.training import trainer
from lesioncap.training.colitis.batches import Epoch
from lesioncap.training.phase import PhaseRun
from lesioncap.training.recipes.fields import Phase, Recipe, TeacherPhase
from lesioncap.training.recipes.reader import read_recipe
from msgspec.structs import replace


def test_accumulated_batches_give_the_weights_of_one_large_batch(recipe_file):
    rows, weights = torch.randn(10, 4), []
    for batch, accumulate in ((4, 1), (2, 2)):
        torch.manual_seed(0)
        model, recipe = torch.nn.Linear(4, 1), read_recipe(str(recipe_file))
        task = SimpleNamespace(model=model, recipe=recipe, frozen=set(), device=torch.device("cpu"))
        task.rate, task.set_mode = lambda *_: 0.1, lambda _: None
        run, batches = PhaseRun(task, Phase(epochs=2, accumulate=accumulate, average=0.5)), rows.split(batch)
        for epoch in range(2):
            run.epoch(epoch, len(batches), batches, lambda x, m=model: ((x * m.weight).sum(1) + m.bias).square().mean())
        weights.append(model.weight)
    torch.testing.assert_close(*weights)


@pytest.fixture(scope="module")
def runs(recipe_file, read_data, tmp_path_factory):
    """A plain run, and a distilled one that began from it."""
    folder, recipe = tmp_path_factory.mktemp("runs"), replace(read_recipe(str(recipe_file)), caption=Phase())
    recipe = replace(recipe, model=replace(recipe.model, decoder=replace(recipe.model.decoder, max_tokens=96)))
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder / "vit")
    trainer.train(recipe, read_data, folder / "plain", "cpu")
    teacher = TeacherPhase(epochs=2, backbone_rate=1e-3, head_rate=1e-2, pretrained=str(folder / "vit"), size=28)
    states = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            trainer, "write_tensors", lambda path, tensors, _: states.append({k: x.clone() for k, x in tensors.items()})
        )
        distilled = replace(recipe, teacher=teacher, match_prevalence=True, validation=0)
        trainer.train(distilled, read_data, folder / "distilled", "cpu", start=folder / "plain")
    return folder, states


def test_the_teacher_learns_first_then_teaches_and_is_not_saved(runs):
    folder, states = runs
    phases = [json.loads(line)["phase"] for line in (folder / "distilled.log.jsonl").read_text().splitlines()]

    def changed(before, after):
        return {
            ".".join(name.split(".")[:2]) for name, x in before.items() if "/" not in name and not x.equal(after[name])
        }

    assert phases == ["teacher", "teacher", "grade", "grade"]
    assert "teacher.backbone" in changed(*states[:2]) and "encoder.backbone" not in changed(*states[:2])
    assert {name for name in changed(*states[2:]) if name.startswith("teacher")} == {"teacher.projection"}
    assert read_tensors(folder / "distilled")[0].keys() == read_tensors(folder / "plain")[0].keys()


@torch.no_grad()
def test_matched_levels_are_as_common_as_the_readers_found_them(runs, read_data):
    model = load_checkpoint(runs[0] / "distilled")[0]
    samples = [sample for sample in select(read_samples(read_data), "train") if sample.usable]
    (batch,) = Epoch(samples, model.config).batches(99, model.device)
    stated = (model.encoder(batch.image, batch.field).finding_logits > 0).float()
    torch.testing.assert_close(stated[:, :2].mean(0), batch.findings[:, :2].mean(0), atol=0.12, rtol=0)


def test_several_starts_are_averaged(runs):
    paths = [runs[0] / "plain", runs[0] / "distilled"]
    first, second = (open_checkpoint(path)[0].encoder.head.score.weight for path in paths)
    torch.testing.assert_close(average_checkpoints(paths)[0].encoder.head.score.weight, (first + second) / 2)
    assert not first.equal(second)


def test_the_manual_has_every_field_of_a_recipe():
    page, waiting = (
        (Path(__file__).parents[2] / "docs/recipes.md").read_text("utf-8"),
        [Recipe, LuxConfig, DualConfig, PlaqueConfig],
    )
    missing = set()
    while waiting:
        for field in msgspec.structs.fields(waiting.pop()):
            waiting += [field.type] if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct) else []
            missing |= set() if re.search(rf"[`\[.]{field.name}[`\].]", page) else {field.name}
    assert not missing
