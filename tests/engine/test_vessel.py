import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.engine import InputError
from lesioncap.engine.families.ivus.crop import crop_ivus
from lesioncap.engine.families.ivus.fields import Arc
from lesioncap.engine.families.ivus.masks import read_mask
from lesioncap.engine.families.ivus.plaquecap import MAX_COLOURED, MIN_CONCENTRIC
from lesioncap.engine.families.ivus.vessel import extent, find_plaques, position
from lesioncap.training.ivus.simulator import CATHETERS, simulate
from PIL import Image

Y, X = np.mgrid[-150:150, -150:150] + 0.5
RADIUS, HOUR = np.hypot(X, Y), np.arctan2(X, -Y) * 6 / np.pi % 12


def artery(*sectors, thin=10, thick=40):
    """A lumen of radius 60 in a wall that is thick over each (start, hours)."""
    within = np.logical_or.reduce([RADIUS < 0, *((HOUR - start) % 12 < hours for start, hours in sectors)])
    return (60 + np.where(within, thick, thin) > RADIUS).astype(np.uint8) + (RADIUS < 60)


@given(st.integers(1, 12), st.integers(1, 10))
def test_a_thick_sector_is_a_plaque_with_its_arc_and_area(start, hours):
    (plaque,) = find_plaques(artery((start, hours)), 0.02, (0, 0))
    assert (plaque.arc.start, plaque.arc.end) == (start, (start + hours - 1) % 12 + 1)
    assert plaque.arc.degrees == pytest.approx(30 * hours, abs=4)
    assert plaque.area == pytest.approx(np.pi * (100**2 - 60**2) * hours / 12, rel=0.04)


def test_the_limit_is_half_a_millimetre_or_an_eighth_of_the_diameter():
    mask = artery((2, 3), (7, 2), thick=24)
    assert [len(find_plaques(mask, scale, (0, 0))) for scale in (0.019, 0.023, None)] == [0, 2, 2]
    assert [position(plaque.arc) for plaque in find_plaques(mask, None, (0, 0))] == [
        "from 2 to 5 o'clock",
        "from 7 to 9 o'clock",
    ]
    (ring,) = find_plaques(mask, 0.06, (0, 0))
    assert (ring.arc, position(ring.arc), extent(ring.arc)) == (Arc(12, 12, 360), "all round", "four quadrants")


def test_a_binary_masks_plaques_are_its_islands():
    mask = ((artery((11, 2), (5, 1), thin=0) == 1) | (np.hypot(X - 140, Y) < 2)).astype(np.uint8)
    assert [(p.arc.start, p.arc.end) for p in find_plaques(mask, None, (149.5, 149.5))] == [(11, 1), (5, 6)]
    assert find_plaques(0 * mask, None, (150, 150)) == []


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 255, 128), (255, 7, 0), ((0, 0, 0), (255, 0, 0), (0, 0, 255))])
def test_a_mask_reads_the_same_however_it_is_coloured(values, tmp_path):
    mask = artery((2, 3))
    Image.fromarray(np.array(values, np.uint8)[mask]).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", mask.shape), mask)
    assert np.array_equal(read_mask(mask.astype(np.int64), mask.shape), mask)


def test_a_mask_that_is_ambiguous_is_refused():
    with pytest.raises(InputError, match="size of its frame"):
        read_mask(artery(), (200, 300))
    with pytest.raises(InputError, match="no smoothing"):
        read_mask(cv2.blur(artery() * 100, (3, 3)), (300, 300))


@pytest.mark.parametrize("catheter", CATHETERS)
def test_the_picture_is_found_on_a_consoles_screen(catheter):
    for seed in range(6):
        drawn = simulate(seed, catheter=catheter, side=480)
        frame = drawn.frame
        assert crop_ivus(frame, 64).box == (0, 0, 480, 480)
        screen = cv2.copyMakeBorder(frame, 50, 190, 380, 100, cv2.BORDER_CONSTANT)
        for line in range(12):
            cv2.putText(screen, "PATIENT 0123 GAIN 56", (10, 40 + 30 * line), 0, 0.7, (255, 255, 255), 2)
        screen[560:700, 100:860] = cv2.resize(frame[:, 240:241], (760, 140))  # the long view
        disc = crop_ivus(screen, 64)
        left, top, right, bottom = disc.box
        assert np.hypot((left + right) / 2 - 620, (top + bottom) / 2 - 290) < 10 and right - left < 600
        ys, xs = np.nonzero(drawn.mask * (frame[..., 0] > 10))  # a far wall may be lost in the dark
        assert left <= 380 + xs.min() < 380 + xs.max() < right and top <= 50 + ys.min() < 50 + ys.max() < bottom
        marked = np.zeros(screen.shape[:2], np.uint8)
        marked[10, 300] = 1
        assert np.less_equal(crop_ivus(screen, 64, mask=marked).box[:2], (300, 10)).all()
        assert disc.concentric > MIN_CONCENTRIC


@given(st.integers(1, 40), st.integers(1, 900))
def test_any_shape_of_frame_has_a_box_within_it(height, width):
    frame = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    left, top, right, bottom = crop_ivus(frame, 32).box
    assert 0 <= left < right <= width and 0 <= top < bottom <= height


@pytest.mark.parametrize("catheter", CATHETERS)
@pytest.mark.parametrize("cut", [np.s_[:, 150:], np.s_[:330], np.s_[60:, :380]])
def test_the_catheter_stays_in_the_middle_of_a_picture_whose_edges_are_cut(catheter, cut):
    y, x = (axis[cut] for axis in np.mgrid[:480, :480])
    dot = np.hypot(x - 239.5, y - 239.5) < 12
    for seed in range(4):
        crop = crop_ivus(np.ascontiguousarray(simulate(seed, catheter=catheter, side=480).frame[cut]), 224)
        left, top, right, bottom = crop.box
        box, shares = crop.prompt(dot[top:bottom, left:right])
        assert np.abs(box.reshape(2, 2).mean(0) - 112).max() < 12 and crop.concentric > MIN_CONCENTRIC
        assert np.abs(np.argwhere(shares > 0.5).mean(0) - 27.5).max() < 3


def test_a_coloured_ring_and_catheter_do_not_make_the_frame_a_coloured_one():
    frame = simulate(1, catheter="rotating", side=480).frame // 2
    cv2.circle(frame, (240, 240), 228, (150, 20, 10), 24)
    cv2.circle(frame, (240, 240), 30, (250, 240, 90), cv2.FILLED)
    assert crop_ivus(frame, 224).coloured < 0.1 < MAX_COLOURED < crop_ivus(frame * np.uint8([2, 1, 1]), 224).coloured
