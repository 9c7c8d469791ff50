"""What the default model says of a frame's findings, and when it declines to."""

import re
from itertools import pairwise

import numpy as np
import pytest
from lesioncap.calibration.evaluation.findings import lesion_words
from lesioncap.calibration.evaluation.recordings import dimmed, h264, with_thumbnail
from lesioncap.engine.families.colitis.pipeline import UNUSABLE_VIEWS
from lesioncap.engine.families.colitis.text.descriptions import POSITIONS
from lesioncap.engine.families.colitis.text.observed import LESIONS, LEVELS, observed
from lesioncap.engine.runtime.task import Task
from lesioncap.training.colitis.phantom import draw_phantom

LESION_WORDS = {"erosions", "ulcers", "mucosal", "luminal", "bleeding", *" ".join(POSITIONS).split()}


@pytest.mark.parametrize("seed", range(400, 404))
def test_each_lesions_words_point_at_it_and_no_others_point(mini, seed):
    phantom = draw_phantom(seed, 3)
    result = mini.caption(phantom.frame)
    assert result.observed == observed(result.caption) == {name: LEVELS[name][x] for name, x in phantom.levels.items()}
    assert (result.raw_caption, result.finish_reason, result.conflicts) == (result.caption, "end", [])
    regions = lesion_words(result)
    for kind in LESIONS:
        left, top, right, bottom = regions[kind].box
        assert regions[kind].kind == kind and phantom.mask[top:bottom, left:right].mean() > 0.5
    assert all((re.sub(r"\W", "", t.text).lower() in LESION_WORDS) == (t.region is not None) for t in result.tokens)
    assert [region.weight for region in result.regions] == sorted((r.weight for r in result.regions), reverse=True)


def test_healthy_mucosa_has_its_absences_stated_and_no_region(mini):
    result = mini.caption(draw_phantom(400, 0).frame)
    assert (result.grade.label, result.regions) == ("0-1", [])
    assert result.observed == {name: levels[0] for name, levels in LEVELS.items()}
    assert {token.region for token in result.tokens} == {None}


def test_streamed_tokens_have_the_results_regions(mini, frames):
    *tokens, result = mini.stream(frames[0])
    assert {token.region for token in tokens} == {token.region for token in result.tokens} > {None}


def test_a_caption_that_is_cut_short_says_so_and_states_only_what_it_reached(mini, frames):
    result = mini.caption(frames[0], max_tokens=11)
    assert (result.finish_reason, result.observed["bleeding"]) == ("length", None)


@pytest.mark.parametrize("view", UNUSABLE_VIEWS)
def test_each_unusable_view_is_refused_with_its_own_reason(mini, frames, view):
    pipeline, row = mini.pipeline, range(1)
    task = Task(pipeline.probe(frames[0]), None)
    pipeline.encode([task.input], row)
    outputs = pipeline.graded(row)
    assert pipeline.refuse_encoded(task, outputs) is None
    outputs["view_logits"] = 3.0 * (np.array(pipeline.manifest.model["views"]) == view)
    assert pipeline.refuse_encoded(task, outputs) == UNUSABLE_VIEWS[view]


def test_recording_changes_no_grade(mini, frames):
    for frame, other in pairwise(frames[:4]):
        changed = [with_thumbnail(frame, other), dimmed(frame, 1 / 3), h264(frame, 20)]
        assert {result.grade.label for result in mini.caption_many(changed)} == {mini.caption(frame).grade.label}
    assert "too dark" in mini.caption(dimmed(frames[0], 0.08)).reason
