import re
from dataclasses import replace

import numpy as np
from clinical import graded, vessel
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lesioncap.app.families.colitis.reporter import LUX
from lesioncap.app.families.ivus.reporter import PLAQUECAP
from lesioncap.app.reporting.overlay import Backdrop, draw_overlay
from lesioncap.app.reporting.smoothing import LiveSmoother
from lesioncap.app.reporting.terminal import as_text
from lesioncap.engine import Frame

LABELS = ["0-1", "2", "3"]


def series_of(results, reporter=PLAQUECAP):
    series = reporter.series_type("a", recording=True)
    for ref, result in enumerate(results):
        series.add(result, ref)
    return series


def colonoscopy(labels, step=0.1):
    return series_of((graded(index, label, index * step) for index, label in enumerate(labels)), LUX)


def test_the_worst_sustained_segment_ignores_flashes_and_bridges_a_blink():
    flare = ["2"] * 20 + ["0-1"] + [None] * 3 + ["2"] * 16
    summary = colonoscopy(["0-1"] * 30 + ["3"] * 8 + ["0-1"] * 22 + flare + ["0-1"] * 30).summary()
    worst = summary["worst_sustained"]
    assert (worst["label"], worst["start"]["frame"], worst["end"]["frame"]) == ("2", 60, 99)
    assert summary["frames"] == {"ok": 127, "unsuitable": 3, "error": 0}
    assert summary["grades"] == {"0-1": 83, "2": 36, "3": 8}
    assert [key["frame"] for key in summary["key_frames"]] == [60, 72, 88, 30]
    assert summary["conclusions"] == [
        "Worst sustained grade: MES 2, from 0:06.0 to 0:09.9, and briefly MES 3, in 8 of 127 frames; "
        "127 of 130 frames were judged (3 unsuitable)."
    ]
    assert summary["result"] == "MES 2, briefly MES 3"


def test_evidence_adds_up_across_lost_views_and_sparse_samples_are_not_outvoted():
    glimpses = (["3"] * 18 + [None] * 25) * 4
    assert colonoscopy(["0-1"] * 50 + glimpses).conclusions()[0].startswith("Worst sustained grade: MES 3, from 0:05.0")
    assert colonoscopy(["0-1"] * 900 + ["3"] * 12 + [None] * 50 + ["3"] * 12 + ["0-1"] * 50).worst.label == "3"
    assert colonoscopy(["0-1"] * 900 + (["3"] * 12 + ["0-1"] * 8) * 2).worst.label == "3"
    assert colonoscopy(["0-1"] * 20 + ["3", "3"] + ["0-1"] * 20, step=5).worst.label == "3"
    assert colonoscopy(["0-1"] * 20 + ["3"] + ["0-1"] * 20, step=5).conclusions() == ["Worst grade: MES 3, at 1:40.0."]
    assert colonoscopy((["0-1"] * 40 + ["3"]) * 30).worst.label == "0-1"


RUNS = st.lists(st.tuples(st.sampled_from([*LABELS, None]), st.integers(1, 30)), min_size=1, max_size=25)


@settings(max_examples=300)
@given(
    RUNS, st.lists(st.sampled_from([0, 0.04, 0.5, 1, 5, 60]), min_size=1, max_size=3), st.integers(1, 9), st.booleans()
)
def test_the_headline_is_never_milder_than_a_fifth_of_the_judged_frames(runs, steps, every, timed):
    labels = [label for label, count in runs for _ in range(count)]
    times = np.cumsum(np.resize(steps, len(labels))).tolist()
    results = [graded(at, label, times[at] if timed else None) for at, label in enumerate(labels)][::every]
    ranks = [LABELS.index(result.grade.label) for result in results if result.grade]
    assume(ranks)
    first = series_of(results, LUX).conclusions()[0]
    named = [LABELS.index(label) for label in re.findall(r"MES (0-1|2|3)", first)]
    assert 5 * sum(rank > named[0] for rank in ranks) < len(ranks) and max(named) == max(ranks)
    assert len(ranks) == len(results) or f"{len(ranks)} of {len(results)} frames were judged" in first


def test_the_first_sentence_says_how_much_was_judged_and_at_what_sampling():
    results = [replace(graded(5 * at, None if at % 20 else "0-1", at), sampling="one frame in 5") for at in range(100)]
    assert (
        series_of(results, LUX)
        .conclusions()[0]
        .endswith("; only 5 of 100 frames were judged (95 unsuitable), sampling one frame in 5.")
    )


@given(st.lists(st.sampled_from(["0-1", "2", "3", None]), min_size=1, max_size=60), st.sampled_from([0, 0.04, 1, 5]))
def test_any_recording_is_summarised_from_its_judged_frames_alone(labels, step):
    series = colonoscopy(labels, step)
    summary, shown = series.summary(), series.sample(6)
    assert summary["frames"]["unsuitable"] == labels.count(None)
    assert all(labels[key["frame"]] for key in summary["key_frames"]) and bool(summary["key_frames"]) == any(labels)
    assert len(set(shown)) == len(shown) <= 6 and set(series.key_frames) <= set(shown)


def test_the_least_lumen_is_one_that_its_neighbours_confirm():
    halves = [8, 8, 1, 8, 8, 7, 6, 5, 5, 5, 6, 7]
    series = series_of(vessel(index, half, index / 30) for index, half in enumerate(halves))
    assert series.least_lumen.frame == series.greatest_burden.frame == 7 and "0.09" not in series.conclusions()[0]
    assert "A lumen of 0.09 mm² at 0:00.1, frame 2 is left out, as its neighbours differ." in series.conclusions()
    sparse = series_of(vessel(index, half, 5 * index) for index, half in enumerate(halves))
    assert sparse.least_lumen.frame == 2 and "near enough to the least lumen" in sparse.conclusions()[-1]


def test_a_pullback_gives_its_least_lumen_in_millimetres_only_with_a_scale():
    for mm, least in ((0.1, "1.21 mm²"), (None, "121 px")):
        results = [vessel(index, half, index / 2, mm=mm) for index, half in enumerate([6, 6, 5, 5])]
        summary = series_of([*results, graded(4, None, 2)]).summary()
        assert summary["least_lumen"]["frame"] == 2 and summary["frames"]["unsuitable"] == 1
        first = f"Least lumen area: {least} at 0:01.0, frame 2, with a plaque burden of 81%; 4 of 5 frames were judged"
        assert summary["conclusions"][0].startswith(first)
    bare = [replace(result, vessel=None, wall=None, lumen=None) for result in results]
    assert series_of(bare).conclusions() == ["Plaque in 4 of 4 frames."]


def test_text_and_overlays_give_measurements_and_a_supplied_grade():
    assert "lumen 1.21 mm², vessel 6.25 mm², plaque burden 81%" in as_text(vessel(0, 5), PLAQUECAP)
    assert "predicted MES 2, supplied MES 3" in as_text(graded(0, "2", supplied="3"), LUX)
    backdrop = Backdrop.of(Frame(np.zeros((32, 32, 3), np.uint8)))
    picture = np.array(draw_overlay(backdrop, vessel(0, 5), PLAQUECAP))
    assert picture[16 * 28 + 8, 256, 0] > picture[16 * 28 + 8, 256, 2] > 0  # the wall's orange
    assert picture[16 * 21 + 8, 256, 2] > picture[16 * 21 + 8, 256, 1] > 0  # the lumen's pink
    plain, disputed = (np.array(draw_overlay(backdrop, graded(0, "2", supplied=given), LUX)) for given in (None, "3"))
    assert disputed[512:].sum() > plain[512:].sum()


def test_a_live_grade_outvotes_a_flicker_and_follows_a_change():
    for step, delay in ((0.1, 5), (0.9, 1)):
        smoother, ranks = LiveSmoother(), [0] * 12 + [2] + [0] * 12 + [1] * 12
        shown = [smoother.update(index * step, rank) for index, rank in enumerate(ranks)]
        assert shown == [0] * (25 + delay) + [1] * (12 - delay)
        assert smoother.update(60, 2) == 2  # what was seen long ago has no vote
