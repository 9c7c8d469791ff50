import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.engine.bundle.preprocessing import Preprocessing
from lesioncap.engine.families.colitis.preprocessing import lab_histogram, prepare
from lesioncap.engine.families.regions import outline
from lesioncap.engine.io.pixels import resize


def test_shrinking_averages_fine_texture():
    stripes = np.zeros((2048, 2048, 3), np.uint8)
    stripes[:, ::8] = 255
    assert np.abs(resize(stripes, 256).astype(int) - 32).max() <= 1


@pytest.mark.parametrize("border", [(0, 0, 0), (255, 255, 255), (30, 30, 90)])
def test_the_field_is_found_inside_any_border(frames, border):
    screen = np.full((360, 640, 3), border, np.uint8)
    screen[50:306, 300:556] = frames[1]
    cv2.putText(screen, "ID 12345", (10, 40), cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 255, 0), 2)
    assert np.abs(np.subtract(prepare(screen, Preprocessing(256)).box, (300, 50, 556, 306))).max() <= 10


@pytest.mark.parametrize(
    "place",
    [(10, 200, 150), (150, 156, 150), (230, 216, 90), (20, 20, 180)],
    ids=["apart", "touching", "overlapping", "large"],
)
def test_a_picture_of_another_frame_is_not_part_of_the_field(frames, place):
    screen, (left, top, side) = np.zeros((360, 640, 3), np.uint8), place
    screen[50:306, 300:556] = frames[1]
    screen[top : top + side, left : left + side] = cv2.resize(frames[0][40:-40, 40:-40], (side, side))
    assert np.abs(np.subtract(prepare(screen, Preprocessing(256)).box, (300, 50, 556, 306))[:3]).max() <= 12


def test_a_view_that_an_instrument_parts_stays_whole(frames):
    frame = frames[1].copy()
    frame[:, 140:170] = 128
    assert prepare(frame, Preprocessing(256)).box == prepare(frames[1], Preprocessing(256)).box


def test_exposure_changes_neither_the_field_nor_the_input(frames):
    bright, dim = (prepare(frame, Preprocessing(256, exposure=150)) for frame in (frames[0], frames[0] // 3))
    assert bright.box == dim.box and np.abs(bright.image.astype(int) - dim.image).mean() < 2


def test_an_inset_is_left_out_of_the_field(frames):
    frame = frames[1].copy()
    frame[160:, :96] = (20, 165, 135)
    view = prepare(frame, Preprocessing(256))
    assert not view.field[11:, :5].any()
    assert view.field[4:9, 4:12].min() == 1
    assert (view.image[..., 1] <= view.image[..., 0]).all()


def test_appendix_a_steps(frames):
    plain = Preprocessing(256, find_field=False)
    reference = lab_histogram(frames[0])
    matched = prepare(frames[1], Preprocessing(256, find_field=False, histogram=reference.tolist())).image
    assert np.abs(lab_histogram(matched) - reference).mean() < np.abs(lab_histogram(frames[1]) - reference).mean() / 3
    grey = np.full((256, 256, 3), 64, np.uint8)
    assert prepare(grey, Preprocessing(256, find_field=False, gamma=2.0)).image[9, 9, 0] == 128
    equalised = prepare(frames[1], Preprocessing(256, find_field=False, clahe=2.0)).image
    assert prepare(equalised, plain).sharpness > 1.3 * prepare(frames[1], plain).sharpness


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 99))
def test_any_frame_gives_a_whole_view(height, width, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    view = prepare(cv2.resize(coarse, (width, height)), Preprocessing(64, 4, detail=32))
    left, top, right, bottom = view.box
    assert view.image.shape == (64, 64, 3)
    assert 0 <= left < right <= width and 0 <= top < bottom <= height
    assert view.field.sum() > 0


@given(st.integers(0, 999))
def test_outlines_cover_their_cells_and_no_others(seed):
    cells = np.random.default_rng(seed).random((16, 16)) > 0.5
    (left, top, right, bottom), polygons = outline(cells, (100, 40, 420, 520))
    mask = cv2.fillPoly(np.zeros((600, 500), np.uint8), [np.array(p, np.int32) for p in polygons], 1)
    assert np.array_equal(mask[55:520:30, 110:420:20], cells)
    assert mask[top:bottom, left:right].sum() == mask.sum()
