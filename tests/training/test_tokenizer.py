import csv
import shutil
from pathlib import Path

import pytest
import tiny
from lesioncap.app.cli.main import main
from lesioncap.engine import InputError
from lesioncap.engine.bundle.preprocessing import Preprocessing
from lesioncap.models.checkpoint import Header, open_checkpoint, read_tensors, save_checkpoint
from lesioncap.models.colitis.lux import Lux
from lesioncap.models.config import BackboneConfig, LuxConfig
from lesioncap.training.text.tokenizer import check_captions, make_tokenizer
from msgspec.structs import replace

SIGNS = "Ulcers ≥ 5 mm; erosions < 3 mm; ±2 µm, 10³ in 4 cm², ~½ {über}"
PLAIN = "MES 2: moderate colitis. There is no bleeding."


def written(tokenizer, text):
    return tokenizer.decode(tokenizer.encode(text).ids)


def test_t5_learns_the_characters_that_it_lacks_and_keeps_its_other_tokens(t5_small):
    own, fitted = make_tokenizer(t5_small, [PLAIN]), make_tokenizer(t5_small, [PLAIN, SIGNS])
    assert written(own, SIGNS) != SIGNS == written(fitted, SIGNS)
    assert fitted.encode(PLAIN).ids == own.encode(PLAIN).ids
    assert max(fitted.encode(SIGNS).ids) < own.get_vocab_size() == fitted.get_vocab_size()


@pytest.mark.parametrize("text", [PLAIN, SIGNS])
def test_a_checkpoint_stores_a_pretrained_tokenizer_only_if_it_was_changed(t5_small, tmp_path, text):
    backbone = BackboneConfig(None, stem=4, widths=(4, 4, 4, 4), depths=(1, 1, 1, 1), last_stride=1)
    config = LuxConfig(preprocessing=Preprocessing(64, 4), backbone=backbone, decoder=replace(t5_small, rank=1))
    model = Lux(config, make_tokenizer(t5_small, [text]))
    save_checkpoint(tmp_path / "checkpoint", model, model.start_from_pretrained(), Header("t5", config))
    assert (read_tensors(tmp_path / "checkpoint")[1]["tokenizer"] is None) == (text == PLAIN)
    assert written(open_checkpoint(tmp_path / "checkpoint")[0].tokenizer, text) == text


def test_more_new_characters_than_t5_has_room_for_are_refused(t5_small):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 101)))
    with pytest.raises(InputError, match=rf"cannot write `{text[-1]}` of the caption of a\.png"):
        check_captions(make_tokenizer(t5_small, [text]), [(Path("a.png"), text, 1)], 96)


@pytest.mark.parametrize("family", ["colitis", "ivus"])
def test_a_caption_over_the_token_limit_stops_training(family, request, recipe_file, tmp_path, capsys):
    folder = shutil.copytree(request.getfixturevalue("data" if family == "colitis" else "ivus_data"), tmp_path / "data")
    with (folder / "labels.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for index, row in enumerate(rows):
        row["caption"] = " ".join(f"{index}x{n}" for n in range(60)) if index % 2 else "Short."
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    (tmp_path / "recipe.toml").write_text(recipe_file.read_text() if family == "colitis" else tiny.PLAQUE)
    assert main(["train", str(tmp_path / "recipe.toml"), "--data", str(folder), "--out", str(tmp_path / "out")]) == 1
    assert "set model.decoder.max_tokens" in capsys.readouterr().err and not list(tmp_path.glob("out*"))
