"""From other libraries' folders to a bundle and its engines, and the papers' recipes from such folders."""

import csv
import shutil
import tomllib

import foreign
import pytest
import tomli_w
import torch
from foreign import saved, with_adapter
from lesioncap.app.cli.main import main
from lesioncap.engine import Captioner
from lesioncap.engine.backends.cuda.decode_step import decode_kernels
from lesioncap.engine.backends.cuda.engines import Engines, installed_runtimes
from lesioncap.engine.backends.selection import has_gpu
from lesioncap.engine.bundle.manifest import Bundle
from lesioncap.models.backend import torch_captioner
from lesioncap.models.checkpoint import load_checkpoint, read_tensors, write_tensors
from lesioncap.models.config import DecoderConfig
from lesioncap.training.ivus.task import PlaqueTask
from lesioncap.training.recipes.reader import BUILT_IN
from lesioncap.training.text.tokenizer import make_tokenizer
from transformers import SegformerForImageClassification

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("parts")
    saved(foreign.segformer(num_labels=3), folder / "segformer")
    saved(foreign.segformer(SegformerForImageClassification), folder / "mit")
    saved(foreign.sam(), folder / "sam")
    with_adapter(saved(foreign.blip2(), folder / "blip2"), folder / "blip2", target_modules=["query", "value"])
    foreign.opt_as_on_the_hub(folder / "opt")
    saved(foreign.resnet(), folder / "resnet")
    saved(foreign.t5(feed_forward_proj="gated-gelu", tie_word_embeddings=False), folder / "t5")
    texts = ["MES 0: Mild. MES 1: MES 2: MES 3: Severe. MES-0 bleeding"] * 5
    make_tokenizer(DecoderConfig("", vocabulary=384), texts).save(str(folder / "t5/tokenizer.json"))
    return folder


def build_engines(checkpoint, folder):
    assert main(["export", str(checkpoint), "--precision", "fp16", "--out", str(folder / "fp16")]) == 0
    if not has_gpu() and "tensorrt_rtx" in installed_runtimes():
        for gpu in ("sm75", "sm80"):
            assert main(["build", str(folder / "fp16"), "--gpu", gpu, "--out", str(folder / gpu)]) == 0
            assert Engines.read(Bundle.open(folder / gpu)).target.gpu == gpu
    return Bundle.open(folder / "fp16")


def test_four_folders_become_one_bundle_and_its_engines(parts, ivus_data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(parts)
    out = tmp_path / "own.safetensors"
    assert main(["import", "segformer", "sam", "blip2", "opt", "--size", "64", "--out", str(out)]) == 0
    told = capsys.readouterr().err
    assert "its LoRA adapter is merged" in told and "not used: its mask decoder (mask_decoder." in told
    monkeypatch.chdir(tmp_path)
    with torch_captioner(build_engines(out, tmp_path).folder, "cpu") as captioner:
        result = captioner.caption(ivus_data / "00000.png", mask=ivus_data / "00000-mask.png", max_tokens=4)
    assert len(result.regions) == 2 and "has not been trained" in result.model["caveat"]
    assert tomllib.loads(out.with_suffix(".toml").read_text())["model"]["qformer"]["encoder_width"] == 20


def test_a_later_t5_exports_builds_and_runs(parts, frames, tmp_path):
    out = tmp_path / "own.safetensors"
    assert main(["import", str(parts / "resnet"), str(parts / "t5"), "--size", "64", "--out", str(out)]) == 0
    assert decode_kernels(build_engines(out, tmp_path).manifest, "") is None  # so a GPU runs its `step` stage
    assert main(["export", str(out), "--out", str(tmp_path / "fp32")]) == 0
    with Captioner.load(tmp_path / "fp32", "cpu", 1) as captioner:
        assert captioner.caption(frames[0], max_tokens=8).raw_caption.startswith("MES ")


@pytest.mark.parametrize(
    ("names", "sentence"),
    [(["resnet", "sam"], "cannot be a part of lux"), (["mit", "segformer"], "would both be the segmenter")],
)
def test_parts_that_do_not_go_together_are_named(names, sentence, parts, tmp_path, capsys):
    assert main(["import", *(str(parts / name) for name in names), "--out", str(tmp_path / "m")]) == 1
    assert sentence in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_released_checkpoint_still_ignores_an_adapter_beside_its_t5(parts, tmp_path):
    shutil.copytree(parts / "t5", tmp_path / "t5")
    out = tmp_path / "m.safetensors"
    assert main(["import", str(parts / "resnet"), str(tmp_path / "t5"), "--size", "64", "--out", str(out)]) == 0
    tensors, header = read_tensors(out)
    with_adapter(foreign.t5(feed_forward_proj="gated-gelu"), tmp_path / "t5")
    write_tensors(out, tensors, header | {"format": 2})
    assert not load_checkpoint(out)[1].model.decoder.adapter


def train_shrunk(name, sources, model, data, folder):
    """Runs a built-in recipe from these folders, with one short epoch of each phase that it has."""
    recipe = tomllib.loads(BUILT_IN[name].read_text()) | {"validation": 0.2}
    for part, source in sources.items():
        recipe["model"].setdefault(part, {}).update(pretrained=str(source))
    recipe["model"] |= model
    phases = [phase for phase, table in recipe.items() if isinstance(table, dict) and table.get("epochs")]
    for phase in phases:
        recipe[phase] |= {"epochs": 1, "batch": 3}
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    assert main(["train", str(folder / "recipe.toml"), "--data", str(data), "--out", str(folder / "out")]) == 0
    return phases, load_checkpoint(folder / "out")[1]


@pytest.mark.parametrize("family", ["lux", "dual"])
def test_the_colitis_papers_recipes_run(family, parts, data, tmp_path):
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        rows = [[f"{at}.png", at % 4, "Mild." if at < 10 else ""] for at in range(14)]
        csv.writer(file).writerows([["file", "mes", "caption"], *rows])
    for name, *_ in rows:
        shutil.copy(data / name, tmp_path)
    sources = {"backbone": parts / "resnet", "decoder": parts / "t5"} | (
        {"refiner": parts / "t5"} if family == "dual" else {}
    )
    model = {"preprocessing": {"size": 64, "grid": 2}, "graph": {"hidden": 8}}
    phases, header = train_shrunk(f"{family}-paper", sources, model, tmp_path, tmp_path)
    assert ("pseudo" if family == "lux" else "refiner") in phases and header.model.decoder.gated


def test_plaquecaps_recipe_runs_on_equation_8_alone(parts, ivus_data, tmp_path, monkeypatch):
    monkeypatch.setattr(PlaqueTask, "_embedding_loss", lambda *_: pytest.fail("another term"))
    sources = {"segmenter": parts / "mit", "sam": parts / "sam", "qformer": parts / "blip2", "decoder": parts / "opt"}
    phases, header = train_shrunk("plaquecap-paper", sources, {"size": 64}, ivus_data, tmp_path)
    assert phases == ["caption"] and '"cider"' in (tmp_path / "out.log.jsonl").read_text()
    assert header.model.qformer.layers == 3 and not header.model.segmenter.lumen
