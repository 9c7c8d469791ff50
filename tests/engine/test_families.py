"""PlaqueCap and the dual-branch model, trained small, through every command."""

import json
import re
import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from lesioncap.app.cli.main import main
from lesioncap.benchmarks.gpu.parity import check_a_b_a
from lesioncap.engine import Captioner, Frame, InputError
from lesioncap.engine.backends.cuda.engines import Engines, installed_runtimes
from lesioncap.engine.backends.selection import has_gpu
from lesioncap.engine.bundle.manifest import Bundle
from lesioncap.engine.bundle.store import TRAINED_PARTS
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.engine.families.colitis.text.prompt import prompt
from lesioncap.engine.families.ivus.captions import plaque_caption
from lesioncap.engine.families.regions import fill_polygons
from lesioncap.engine.frames import Scale
from lesioncap.models.backend import torch_captioner, torch_pipeline
from lesioncap.models.checkpoint import load_checkpoint
from lesioncap.training.ivus.simulator import simulate
from lesioncap.training.synthetic import synthetic_frame

ARTERIES = [simulate(seed, 2) for seed in range(8)]


@pytest.fixture(scope="module", params=["dual", "plaque"])
def family(request, frames):
    """A bundle, frames for it, and a data folder."""
    if request.param == "dual":
        inputs = [Frame(frame, findings={"bleeding": "yes"} if n % 2 else None) for n, frame in enumerate(frames[:8])]
        return request.getfixturevalue("tiny_dual"), inputs, request.getfixturevalue("data")
    inputs = [Frame(drawn.frame, mask=drawn.mask) for drawn in ARTERIES]
    return request.getfixturevalue("tiny_plaque"), inputs, request.getfixturevalue("ivus_data")


@pytest.fixture(scope="module")
def plaque(tiny_plaque):
    return Captioner.load(tiny_plaque.folder, "cpu")


@pytest.fixture(scope="module")
def dual(tiny_dual):
    return Captioner.load(tiny_dual.folder, "cpu")


def tokens(captioner, inputs, **options):
    pipeline, limit = captioner.pipeline, captioner.bundle.manifest.decoding.max_tokens
    return [
        reading.tokens
        for reading in pipeline.infer([pipeline.prepare(x) for x in inputs], DecodingParams(limit, **options))
    ]


@pytest.mark.parametrize("beams", [1, 3])
def test_the_engines_tokens_equal_pytorchs(family, beams):
    bundle, inputs, _ = family
    ours = tokens(Captioner.load(bundle.folder, "cpu"), inputs, beams=beams)
    assert all(ours) and ours == tokens(torch_captioner(bundle.folder, "cpu"), inputs, beams=beams)


def test_batching_drafts_and_a_gpus_scheduling_change_no_token(family):
    bundle, inputs, _ = family
    captioner = Captioner.load(bundle.folder, "cpu")
    alone = [tokens(captioner, [one])[0] for one in inputs]
    assert tokens(captioner, inputs * 3, drafts=True) == alone * 3  # more than its rows
    queued = Captioner.load(bundle.folder, "cpu")
    queued.backend.asynchronous, queued.backend.overlaps, queued.backend.encode_rows = True, True, 16
    queued.pipeline.scheduler.close_decoders()
    assert tokens(queued, inputs * 3) == alone * 3


def test_frames_a_b_a(family):
    bundle, inputs, _ = family
    check_a_b_a(Captioner.load(bundle.folder, "cpu").pipeline, inputs[0].pixels, inputs[1].pixels)


def test_calibrate_evaluate_and_bench(family, tmp_path, capsys):
    bundle, inputs, data = family
    out = str(tmp_path / "int8")
    assert main(["calibrate", str(bundle.folder), "--data", str(data), "--out", out, "--gate-margin", "6"]) == 0
    agreement = json.loads((tmp_path / "int8" / "calibration.json").read_text())["agreement"]
    assert agreement["next_token"] >= 0.99 and (agreement["grade"] or agreement["dice"]) >= 0.97
    assert Captioner.load(out).caption(inputs[0]).status == "ok"
    capsys.readouterr()
    assert main(["evaluate", out, "--data", str(data), "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    wanted = {"quadratic_kappa", "refiner_mends"} if agreement["grade"] else {"dice", "plaque_position_and_echo"}
    assert wanted <= set(metrics)
    assert main(["bench", "--model", out, "--peer", str(bundle.folder), "--runs", "1", "--tokens", "5"]) == 0


@pytest.mark.skipif(has_gpu() or "tensorrt_rtx" not in installed_runtimes(), reason="needs tensorrt-rtx and no GPU")
def test_every_stage_builds_for_both_cards(family, tmp_path):
    half = str(tmp_path / "fp16")
    assert main(["export", str(family[0].folder), "--precision", "fp16", "--out", half]) == 0
    for gpu in ("t4", "a100"):
        assert main(["build", half, "--gpu", gpu, "--beams", "2", "--out", str(tmp_path / gpu)]) == 0
        built = Bundle.open(tmp_path / gpu)
        assert set(Engines.read(built).stages) == set(built.manifest.stages)
        assert ("step-2-prefix.engine" in built.manifest.files) == (built.manifest.family == "plaquecap")


def lumen_dice(polygons, drawn):
    found, true = fill_polygons(polygons, drawn.mask.shape), drawn.mask == 2
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def test_the_segmenter_learns(plaque):
    """So small a one finds little more than the catheter's surroundings. The shipped weights are held to more."""
    log = map(json.loads, plaque.bundle.folder.with_name("checkpoint.log.jsonl").read_text().splitlines())
    first, second = (epoch["loss"] for epoch in log if epoch["phase"] == "segment")
    assert second < first
    assert np.mean([lumen_dice(plaque.caption(drawn.frame).lumen, drawn) for drawn in ARTERIES]) > 0.4


def test_each_caption_follows_its_own_plaques_prompt(plaque):
    """Two plaques share every image token, so only the prompt can tell their captions apart."""
    views = [plaque.pipeline.prepare(Frame(drawn.frame, mask=drawn.mask)) for drawn in ARTERIES]
    pairs = [r.sequences for r in plaque.pipeline.infer(views, DecodingParams(40)) if len(r.sequences) == 2]
    assert (
        len(pairs) >= 6 and np.mean([first.tokens != second.tokens for first, second in pairs]) > 0.3
    )  # 0 if it were ignored


def test_a_supplied_mask_gives_exact_measurements(plaque):
    drawn = ARTERIES[0]
    frame, mask = (cv2.copyMakeBorder(x, 20, 20, 150, 40, cv2.BORDER_CONSTANT) for x in (drawn.frame, drawn.mask))
    result = plaque.caption(frame, mask=mask, mm_per_pixel=drawn.mm_per_pixel)
    lumen, vessel = int((mask == 2).sum()), int((mask > 0).sum())
    assert (result.vessel.lumen_area_px, result.vessel.vessel_area_px) == (lumen, vessel)
    assert result.vessel.plaque_burden == pytest.approx(1 - lumen / vessel, abs=1e-4)
    assert result.vessel.lumen_area_mm2 == pytest.approx(lumen * drawn.mm_per_pixel**2, abs=1e-3)
    assert (fill_polygons(result.wall, mask.shape) != (mask == 1)).sum() < 0.08 * (mask == 1).sum()
    assert len(result.regions) == 2 and result.grade is None
    assert result.caption == " ".join(region.caption for region in result.regions)
    assert [token.region for token in result.tokens] == sorted(token.region for token in result.tokens)
    assert all(region.position in region.caption and region.area_mm2 for region in result.regions)
    assert json.loads(json.dumps(result.to_dict()))["regions"][0]["arc"]["degrees"] > 20


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        (
            "Plaque with dark echoes and a shadow, from over four quadrants, over",
            "Plaque with dark echoes and a shadow",
        ),
        ("Plaque with with dark echoes", "Plaque"),
    ],
)
def test_a_garbled_caption_is_never_shown(plaque, monkeypatch, written, kept):
    garbling = SimpleNamespace(encode=plaque.pipeline.tokenizer.encode, decode=lambda _: written)
    monkeypatch.setattr(plaque.pipeline, "tokenizer", garbling)
    result = plaque.caption(ARTERIES[0].frame, mask=ARTERIES[0].mask)
    assert result.raw_caption.startswith(written)
    for region in result.regions:
        assert re.fullmatch(rf"{kept}, {region.position}, over \w+ quadrants?\.", region.caption)


def test_millimetres_come_only_from_the_scale_that_holds_the_artery(plaque):
    drawn, beside = ARTERIES[0], Scale((0.5, 0.5), (0, 0, 40, 320))
    cases = [(), (beside,), (beside, Scale((0.02, 0.03), (40, 0, 320, 320)))]
    results = [plaque.caption(Frame(drawn.frame, scales=scales, mask=drawn.mask)) for scales in cases]
    assert [r.mm_per_pixel for r in results] == [None, None, [0.02, 0.03]]
    assert [r.vessel.lumen_area_mm2 is None for r in results] == [True, True, False]


def test_no_plaque_is_a_result(plaque):
    healthy = simulate(3, 0)
    result = plaque.caption(healthy.frame, mask=healthy.mask, mm_per_pixel=healthy.mm_per_pixel)
    assert (result.status, result.caption, result.regions) == ("ok", "No plaque found.", []) and result.vessel


def test_what_is_not_intravascular_ultrasound_is_unsuitable(plaque, frames):
    rng = np.random.default_rng(0)
    linear = cv2.GaussianBlur(rng.rayleigh(70, (400, 400)).clip(0, 255).astype(np.uint8), (0, 0), 3, sigmaY=1)
    whole = simulate(0, side=900).frame[450:, 150:750, 0]
    y, x = np.mgrid[:450, -300:300]
    sector = whole * (np.abs(x) < 0.8 * y)
    cases = [frames[0], linear, sector, 0 * linear, cv2.resize(ARTERIES[0].frame, (60, 60))]
    assert [result.status for result in plaque.caption_many(cases)] == ["unsuitable"] * len(cases)


def test_each_model_refuses_what_it_cannot_take(mini, dual, plaque, frames):
    for captioner, options in ((mini, {"findings": {"bleeding": 1}}), (dual, {"mask": frames[0]})):
        with pytest.raises(InputError, match="takes no"):
            captioner.caption(frames[0], **options)
    with pytest.raises(InputError, match="is one of"):
        dual.caption_many([], findings={"bleeding": "maybe"})
    assert plaque.caption(synthetic_frame("plaquecap", 0)).mm_per_pixel


def test_a_caption_repeats_what_was_supplied_and_nothing_else(dual, frames, monkeypatch):
    # So small a decoder may never end a list of findings. Not told of them, it leaves them out.
    monkeypatch.setattr("lesioncap.engine.families.colitis.dual.prompt", lambda grade, _: prompt(grade, {}))
    plain = dual.caption(frames[0])
    assert plain.grade.label == "3" and "Reported" not in plain.caption and plain.findings == {}
    told = dual.caption(frames[0], findings={"Ulcers": False, "vascular_pattern": "Decreased", "MES": "Mayo 1"})
    assert told.caption.endswith(" Reported findings: reduced vascular pattern, no ulceration.")
    assert told.caption.startswith("MES 3:") and told.grade.supplied == "1"
    assert "".join(token.text for token in told.tokens) == told.caption
    assert dual.caption(frames[0], findings={"mes": 3}).grade.supplied is None


def test_findings_come_from_a_folders_table_or_the_command_line(tiny_dual, data, tmp_path, capsys):
    shutil.copyfile(data / "2.png", tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text("File;MES;Bleeding;Vascular Pattern\na.png;0;TRUE;normal\n")
    assert main(["caption", str(tmp_path), "--model", str(tiny_dual.folder), "--finding", "bleeding=no", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["findings"] == {"vascular pattern": "normal", "bleeding": "no", "mes": "0"}
    assert record["grade"]["supplied"] == "0"


def test_plaquecap_trains_on_a_users_frames_captions_and_binary_masks(ivus_data, tmp_path):
    import tiny

    folder = shutil.copytree(ivus_data, tmp_path / "data")
    for path in folder.glob("*-mask.png"):
        mask = cv2.imread(str(path), 0)
        cv2.imwrite(str(path), cv2.morphologyEx((mask == 127).view(np.uint8), cv2.MORPH_OPEN, np.ones((19, 19))))
    recipe = tiny.PLAQUE.replace("simulated = ", "# ").replace("unseen = ", "# ").replace("epochs = 20", "epochs = 1")
    arguments = ["train", str(tmp_path / "r.toml"), "--data", str(folder), "--out", str(tmp_path / "model")]
    (tmp_path / "r.toml").write_text(recipe)
    assert main(arguments) == 1  # the masks have no lumen
    (tmp_path / "r.toml").write_text(recipe.replace("close_up = 1.25", "lumen = false"))
    assert main(arguments) == 0
    assert main(["export", str(tmp_path / "model"), "--out", str(tmp_path / "bundle")]) == 0
    result = Captioner.load(tmp_path / "bundle").caption(folder / "00000.png", mask=folder / "00000-mask.png")
    assert result.regions and (result.vessel, result.lumen) == (None, None)


def test_plaquecap_base_describes_each_of_two_plaques(sam_base, smollm):
    """The shipped weights, in PyTorch. A model that ignored the lesion prompt would give both plaques one caption."""
    model, header = load_checkpoint(TRAINED_PARTS / "plaquecap-base" / "checkpoint.safetensors")
    pipeline, right, overlaps = torch_pipeline(model, header), [], []
    for drawn in (simulate(seed, 2) for seed in range(500, 506)):
        view = pipeline.prepare(Frame(drawn.frame, scales=(Scale((drawn.mm_per_pixel,) * 2),)))
        (reading,) = pipeline.infer([view], DecodingParams(24))
        overlaps.append(lumen_dice(pipeline.describe(view, reading)["lumen"], drawn))
        for plaque, sequence in zip(reading.outputs["plaques"], reading.sequences, strict=True):
            lesion = drawn.lesion_of(plaque)
            wanted = plaque_caption(lesion.echo, lesion.shadow, plaque.arc).partition(",")[0]
            right.append(pipeline.tokenizer.decode(sequence.tokens).startswith(wanted))
    assert len(right) >= 10 and np.mean(right) >= 0.75 and np.mean(overlaps) > 0.9
