import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from lesioncap.engine import Captioner, InputError
from lesioncap.engine.families.regions import fill
from lesioncap.training.augment import add_furniture
from lesioncap.training.colitis.phantom import draw_phantom
from PIL import Image
from sklearn.datasets import load_sample_images


def content(result):
    return result.caption, result.grade, result.regions, result.tokens


def test_the_record_is_whole_and_agrees_with_itself(mini, frames):
    record = json.loads(json.dumps(mini.caption(frames[0]).to_dict()))
    assert (record["status"], record["reason"], record["frame"], record["model"]["name"]) == ("ok", None, 0, "lux-mini")
    assert record["caption"].startswith("MES 3: severe") and record["grade"]["label"] == "3"
    assert sum(record["grade"]["probabilities"].values()) == pytest.approx(1, abs=1e-4)
    assert "".join(token["text"] for token in record["tokens"]) == record["caption"]
    assert {token["region"] for token in record["tokens"]} <= {None, *range(len(record["regions"]))}
    assert {region["kind"] for region in record["regions"]} == {"bleeding", "ulceration"}


def test_regions_lie_on_the_lesions_in_the_frames_own_pixels(mini):
    inside = []
    for seed in range(10):
        phantom = draw_phantom(seed, 3)
        frame, mask = (np.zeros((700, 1100, *a.shape[2:]), np.uint8) for a in (phantom.frame, phantom.mask))
        frame[100:612, 300:1068] = cv2.resize(phantom.frame, (768, 512))
        mask[100:612, 300:1068] = cv2.resize(phantom.mask.view(np.uint8), (768, 512))
        inside.append(mask[fill(mini.caption(frame).regions[:1], mask.shape)].mean())
    assert np.mean(inside) > 0.8


def test_every_kind_of_source_gives_one_result(mini, frames, tmp_path):
    path = tmp_path / "côlon 结肠 1.png"
    Image.fromarray(frames[0]).save(path)
    wanted = content(mini.caption(frames[0]))
    for source in (path, str(path), path.read_bytes(), Image.open(path), np.asfortranarray(frames[0])):
        assert content(mini.caption(source)) == wanted
    assert content(mini.caption(frames[0][..., ::-1], bgr=True)) == wanted
    assert mini.caption(frames[0][..., ::-1]).status == "unsuitable"


def test_regions_fit_the_upright_frame(mini, frames, tmp_path):
    upright, exif = cv2.resize(frames[0], (400, 300)), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    assert content(mini.caption(tmp_path / "a.png")) == content(mini.caption(upright))


def test_what_is_no_colonoscopy_frame_is_unsuitable(mini, frames):
    rng = np.random.default_rng(0)
    speckle = cv2.GaussianBlur(rng.rayleigh(50, (300, 300)).clip(0, 255).astype(np.uint8), (0, 0), 1)
    photos = load_sample_images().images
    cases = [
        *(np.full((300, 300, 3), colour, np.uint8) for colour in (0, 255, (210, 110, 100))),
        speckle,
        np.dstack([speckle, speckle * 0.6, speckle * 0.3]).astype(np.uint8) * 2,  # ultrasound, tinted sepia
        rng.integers(0, 256, (300, 300, 3), np.uint8),
        *photos,
        photos[1][100:330, 200:430],  # nothing but an orange flower
        cv2.GaussianBlur(frames[0], (0, 0), 8),
        cv2.resize(frames[0], (40, 40)),
    ]
    for index, result in enumerate(mini.caption_many(cases)):
        assert (result.status, result.caption, result.grade, result.regions) == ("unsuitable", None, None, []), index
        assert result.reason


def test_borders_insets_and_text_leave_the_grade(mini, frames):
    rng = np.random.default_rng(1)
    dressed = [cv2.copyMakeBorder(add_furniture(f, rng), 30, 10, 120, 40, cv2.BORDER_CONSTANT) for f in frames]
    before, after = ([r.grade.label for r in mini.caption_many(some)] for some in (frames, dressed))
    assert before == after == ["3", "0-1", "2"] * 4


def test_many_is_lazy_ordered_and_survives_a_bad_file(mini, frames):
    def endless():
        yield from (frames[0], b"junk", frames[1] * 0)
        while True:
            yield frames[1]

    results = mini.caption_many(endless())
    assert [next(results).status for _ in range(4)] == ["ok", "error", "unsuitable", "ok"]


@pytest.mark.parametrize("beams", [1, 3])
def test_length_limits(mini, frames, beams):
    assert len(mini.caption(frames[0], beams=beams, max_tokens=7).token_ids) == 7
    forced = mini.caption(frames[0], beams=beams, min_tokens=96).token_ids
    assert len(forced) == 96 and 1 not in forced


@pytest.mark.parametrize(
    "options", [{"beams": 0}, {"beams": 99}, {"beams": 1.5}, {"max_tokens": 97}, {"min_tokens": -1}]
)
def test_bad_options_are_refused_before_any_frame(mini, options):
    with pytest.raises(InputError, match=next(iter(options))):
        mini.caption_many([], **options)


def test_one_path_is_not_many_frames(mini):
    with pytest.raises(InputError, match="use caption"):
        mini.caption_many("frame.jpg")


def test_it_runs_with_no_cache_to_write_to(monkeypatch, tmp_path, frames):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LESIONCAP_CACHE", str(tmp_path / "file" / "cache"))
    assert Captioner.load(device="cpu").caption(frames[0]).status == "ok"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace to watch native code's system calls")
def test_captioning_opens_no_socket_and_leaves_no_telemetry(tmp_path):
    home, log = tmp_path / "home", tmp_path / "calls"
    home.mkdir()
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "LESIONCAP_CACHE": str(tmp_path / "cache")}
    script = "from lesioncap.app.cli.main import main; raise SystemExit(main(['demo', 'lux-mini', '--device', 'cpu']))"
    command = ["strace", "-f", "-e", "trace=socket,connect,execve", "-o", log, sys.executable, "-c", script]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True, capture_output=True)
    assert "execve" in log.read_text()
    assert "AF_INET" not in log.read_text()
    assert not list(home.iterdir())  # ONNX Runtime would keep a device id and queued events here
