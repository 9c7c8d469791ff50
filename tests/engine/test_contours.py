from dataclasses import replace

import cv2
import numpy as np
import pytest
from clinical import vessel
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.app.families.ivus.reporter import PLAQUECAP
from lesioncap.app.families.ivus.summary import VesselSeries
from lesioncap.engine.families.ivus.contours import find_contours
from lesioncap.engine.families.ivus.crop import IvusCrop

Y, X = np.mgrid[:56, :56] - 27.5
WHOLE = IvusCrop(np.zeros((224, 224), np.uint8), (0, 0, 448, 448), np.zeros(0), (0, 0, 56, 56), 1, 0)


def discs(vessel, lumen, x=0.0, sharpness=4.0):
    """The logits of two circles about (x, 0)."""
    return np.dstack([sharpness * (radius - np.hypot(X - x, Y)) for radius in (vessel, lumen)]).astype(np.float32)


def areas(contours, crop=WHOLE):
    mask = contours.mask(crop, (448, 448))
    return (mask > 0).sum() / 64, (mask == 2).sum() / 64


@pytest.mark.parametrize("share", [1, 0.5])
def test_clear_circles_keep_their_areas_and_a_vein_is_left_out(share):
    contours = find_contours(np.maximum(discs(14, 9, 3), discs(5, 5, -21)), WHOLE, share)
    assert areas(contours) == pytest.approx((np.pi * (14 * share) ** 2, np.pi * (9 * share) ** 2), rel=0.02)
    assert contours.reach == pytest.approx(17 * share, abs=0.2) and contours.doubt is None


def test_an_unclear_stretch_is_bridged_smoothly():
    logits = discs(20, 9)
    unclear = (np.abs(np.arctan2(Y, X)) < 0.3) & (np.hypot(X, Y) > 7) & (np.hypot(X, Y) < 19)
    logits[unclear, 1] = 0.1
    assert np.hypot(*find_contours(logits, WHOLE).lumen.T).max() < 10.5


@pytest.mark.parametrize(
    ("logits", "window", "said"),
    [
        (discs(14, 9, sharpness=0.3), (0, 0, 56, 56), "unclear"),
        (discs(14, 6, 9), (0, 0, 56, 56), "did not hold the catheter"),
        (discs(14, 9), (0, 0, 38, 56), "past the edge"),
    ],
)
def test_doubt_has_its_reason(logits, window, said):
    assert said in find_contours(logits, replace(WHOLE, window=window)).doubt


@given(st.integers(0, 10_000), st.floats(0.3, 20))
def test_whatever_the_logits_the_catheter_is_in_one_lumen_within_one_vessel(seed, size):
    coarse = np.random.default_rng(seed).normal(0, size, (6, 6, 2)).astype(np.float32)
    logits = cv2.resize(coarse, (56, 56), interpolation=cv2.INTER_CUBIC)
    if (contours := find_contours(logits, WHOLE)) is None:
        assert (logits[..., 1] <= 0).all()
    else:
        mask = contours.mask(WHOLE, (448, 448))
        assert mask[224, 224] == 2 and cv2.connectedComponents((mask > 0).view(np.uint8))[0] == 2


def test_a_frame_in_doubt_says_so_and_sets_no_extreme():
    def conclusions(halves, doubted, recording):
        series = VesselSeries("a", recording)
        for at, half in enumerate(halves):
            series.add(replace(vessel(at, half, at / 10), doubt="It is unclear." if at in doubted else None), at)
        return " ".join(series.conclusions())

    for recording in (True, False):
        said = conclusions([6, 6, 1, 1, 1, 6, 6], {2, 3, 4}, recording)
        assert (
            said.startswith("Least lumen area: 1.69 mm²") and "in doubt in 3 of 7 frames, which do not count." in said
        )
        assert "A lumen of 0.09 mm²" in said and "as its contours are in doubt" in said
    assert "0.09 mm², with a plaque burden of 99%; the contours are in doubt in 2 of 2 frames." in conclusions(
        [1, 6], {0, 1}, False
    )
    assert "the contours are in doubt: it is unclear" in PLAQUECAP.remarks(
        replace(vessel(0, 2), doubt="It is unclear.")
    )
