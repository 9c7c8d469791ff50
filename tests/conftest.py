import csv
import os
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
from hub import from_hub
from hypothesis import settings
from lesioncap.app.cli.main import main
from lesioncap.engine import Captioner
from lesioncap.engine.bundle.manifest import Bundle
from lesioncap.engine.bundle.store import locate
from lesioncap.engine.families.colitis.text.observed import LEVELS
from lesioncap.models.checkpoint import load_bundle
from lesioncap.models.config import BackboneConfig, DecoderConfig, LanguageConfig, SamConfig
from lesioncap.training.colitis.phantom import draw_phantom
from PIL import Image, ImageFilter

# `python -m pytest` puts the checkout on the path, where our `kernels` folder would hide the one Transformers uses.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent.parent]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("backend_contract")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

TINY_RECIPE = """
name = "tiny"
validation = 0.2
phantoms = 0.1
[model]
labels = ["0-1", "2", "3"]
preprocessing = { size = 64, grid = 4 }
graph = { hidden = 16 }
backbone = { pretrained = "", stem = 8, widths = [16, 32, 32, 32], depths = [1, 1, 1, 1], last_stride = 1 }
decoder = { pretrained = "", vocabulary = 384, width = 32, heads = 2, layers = 1, feed_forward = 64, max_tokens = 48 }
[augmentation]
noise = 0
[grade]
epochs = 2
batch = 6
backbone_rate = 3e-3
attention_rate = 3e-3
head_rate = 1e-2
average = 0.6
[caption]
epochs = 2
batch = 6
graph_rate = 3e-3
decoder_rate = 1e-2
"""


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["LESIONCAP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def frames():
    return [draw_phantom(100 + seed, mes).frame for seed, mes in enumerate([3, 0, 2] * 4)]


@pytest.fixture(scope="session")
def mini():
    return Captioner.load(device="cpu")


@pytest.fixture(scope="session")
def mini_bundle():
    return Bundle.open(locate("lux-mini", "fp32"))


@pytest.fixture(scope="session")
def mini_float(mini_bundle):
    return Captioner.load(mini_bundle.folder, "cpu")


@pytest.fixture
def mini_model(mini_bundle):
    return load_bundle(mini_bundle)


@pytest.fixture
def bundle_copy(mini_bundle, tmp_path):
    return shutil.copytree(mini_bundle.folder, tmp_path / "modèle 模型")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Phantoms with grades and masks: 36 to train on and 12 to test on."""
    folder = tmp_path_factory.mktemp("données d'essai")
    with (folder / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "mes", "mask", "group", "split"])
        for index in range(48):
            phantom = draw_phantom(200 + index, (0, 2, 3)[index % 3])
            Image.fromarray(phantom.frame).save(folder / f"{index}.png")
            Image.fromarray(phantom.mask).save(folder / f"{index}-mask.png")
            table.writerow(
                [f"{index}.png", phantom.mes, f"{index}-mask.png", index // 2, "train" if index < 36 else "test"]
            )
    return folder


@pytest.fixture(scope="session")
def read_data(tmp_path_factory):
    """Phantoms with views, and two readings of their findings: 36 to train on, 12 to test on, a quarter blurred."""
    folder = tmp_path_factory.mktemp("read")
    labels = [["file", "mes", "view", "group", "split"]]
    readings = [["file", "reader", *LEVELS, "bleeding_boxes", "ulceration_mask"]]
    for index in range(48):
        phantom, file, blurred = draw_phantom(300 + index, (0, 2, 3)[index % 3]), f"{index}.png", index % 4 == 3
        Image.fromarray(phantom.frame).filter(ImageFilter.GaussianBlur(9 * blurred)).save(folder / file)
        Image.fromarray(phantom.mask).save(folder / f"{index}-mask.png")
        split = "train" if index < 36 else "test"
        labels.append([file, "" if blurred else phantom.mes, "blur" if blurred else "ok", index // 2, split])
        box = " ".join(f"{edge / 2.56:.1f}" for edge in Image.fromarray(phantom.mask).getbbox() or ())
        levels = [LEVELS[name][level] for name, level in phantom.levels.items()]
        readings += [[file, reader, *levels, box, f"{index}-mask.png"] for reader in ("" if blurred else "ab")]
    for name, rows in (("labels.csv", labels), ("readings.csv", readings)):
        with (folder / name).open("w", newline="") as table:
            csv.writer(table).writerows(rows)
    return folder


@pytest.fixture(scope="session")
def recipe_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="session")
def mini_int8(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8") / "modèle int8"
    assert main(["calibrate", "lux-mini", "--data", str(data), "--out", str(folder)]) == 0
    return Bundle.open(folder)


@pytest.fixture(scope="session")
def mini_fp16(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp16") / "modèle fp16"
    assert main(["export", "lux-mini", "--precision", "fp16", "--out", str(folder)]) == 0
    return Bundle.open(folder)


@pytest.fixture(scope="session")
def t5_small():
    return from_hub(DecoderConfig("google-t5/t5-small", width=512, heads=8, layers=6, feed_forward=2048, max_tokens=32))


@pytest.fixture(scope="session")
def resnet_18():
    return from_hub(
        BackboneConfig("microsoft/resnet-18", block="basic", widths=(64, 128, 256, 512), depths=(2, 2, 2, 2))
    )


@pytest.fixture(scope="session")
def sam_base():
    return from_hub(SamConfig())


@pytest.fixture(scope="session")
def smollm():
    return from_hub(LanguageConfig(max_tokens=16))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trained(folder, recipe, *arguments):
    (folder / "recipe.toml").write_text(recipe)
    assert main(["train", str(folder / "recipe.toml"), "--out", str(folder / "checkpoint"), *arguments]) == 0
    assert main(["export", str(folder / "checkpoint"), "--out", str(folder / "fp32")]) == 0
    return Bundle.open(folder / "fp32")


@pytest.fixture(scope="session")
def tiny_dual(data, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("dual"), tiny.DUAL, "--data", str(data))


@pytest.fixture(scope="session")
def tiny_plaque(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plaque"), tiny.PLAQUE)


@pytest.fixture(scope="session")
def ivus_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ivus") / "frames"
    assert main(["simulate", "--out", str(folder), "--frames", "24", "--plaques", "2"]) == 0
    return folder
