"""What an IVUS result rests on: its pixels' shape, its scale and any mask."""

import shutil
from dataclasses import replace

import cv2
import pytest
from clinical import dataset, write_dicom
from lesioncap.app.cli.main import main
from lesioncap.app.families.ivus.reporter import PLAQUECAP
from lesioncap.app.reporting.terminal import as_text
from lesioncap.engine import Captioner, Frame
from lesioncap.training.ivus.simulator import simulate


@pytest.fixture(scope="module")
def captioner(tiny_plaque):
    with Captioner.load(tiny_plaque.folder, "cpu", 1) as captioner:
        yield captioner


@pytest.fixture(scope="module")
def drawn():
    return simulate(10_001, 2)


@pytest.mark.parametrize("shrink", [(0.75, 1), (1, 0.6)])
def test_oblong_pixels_measure_as_their_square_twin(shrink, captioner, drawn, tmp_path):
    square = captioner.caption(drawn.frame, mask=drawn.mask, mm_per_pixel=drawn.mm_per_pixel)
    frame = cv2.resize(drawn.frame, None, fx=shrink[0], fy=shrink[1], interpolation=cv2.INTER_AREA)
    mask = cv2.resize(drawn.mask, frame.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    path = write_dicom(tmp_path / "a", [frame], PixelSpacing=[round(drawn.mm_per_pixel / s, 6) for s in shrink[::-1]])
    given = Frame(frame, pixel_aspect=shrink[1] / shrink[0])
    for found in (
        captioner.caption(path, mask=mask),
        captioner.caption(given, mask=mask, mm_per_pixel=drawn.mm_per_pixel),
    ):
        assert found.vessel.vessel_area_mm2 == pytest.approx(square.vessel.vessel_area_mm2, rel=0.02)
        assert [r.arc.degrees for r in found.regions] == pytest.approx([r.arc.degrees for r in square.regions], abs=6)
        assert found.field[2] <= frame.shape[1] and found.field[3] <= frame.shape[0]


def test_a_scale_has_an_origin_and_an_impossible_one_is_not_used(captioner, drawn, tmp_path):
    def caption(supplied=None, **attributes):
        path = write_dicom(tmp_path / "a", [drawn.frame], **attributes)
        return captioner.caption(path, mask=drawn.mask, mm_per_pixel=supplied)

    bare = caption()
    assert bare.mask_supplied and bare.scale_problem is None and "from the supplied mask" in as_text(bare, PLAQUECAP)
    assert "0.02 mm a pixel, from PixelSpacing" in as_text(caption(PixelSpacing=[0.02, 0.02]), PLAQUECAP)
    assert caption(0.02, PixelSpacing=[1, 1]).scale_source == "supplied"
    elsewhere = {"RegionLocationMaxX1": 9, "RegionLocationMaxY1": 9, "PhysicalDeltaX": 0.002, "PhysicalDeltaY": 0.002}
    kinds = {"RegionSpatialFormat": 1, "RegionDataType": 1, "PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3}
    for found, told in (
        (caption(PixelSpacing=[1, 1]), "1 mm a pixel (PixelSpacing) is not used"),
        (caption(0.002), "0.002 mm a pixel (supplied) is not used"),
        (caption(SequenceOfUltrasoundRegions=[dataset(**elsewhere, **kinds)]), "calibrated region holds the picture"),
    ):
        assert told in as_text(found, PLAQUECAP) and replace(found, scale_problem=None) == bare


def test_more_captions_than_plaques_is_an_error_that_names_the_line(tiny_plaque, ivus_data, tmp_path, capsys):
    for name in ("00000.png", "00000-mask.png"):
        shutil.copy(ivus_data / name, tmp_path)
    (tmp_path / "labels.csv").write_text("file,mask,caption\n00000.png,00000-mask.png,One.|Two.|Three.\n")
    train = ["train", str(tiny_plaque.folder.parent / "recipe.toml"), "--out", str(tmp_path / "checkpoint")]
    for command in (train, ["evaluate", str(tiny_plaque.folder), "--threads", "1"]):
        assert main([*command, "--data", str(tmp_path)]) == 1
        assert "line 2: there are 3 captions" in capsys.readouterr().err
