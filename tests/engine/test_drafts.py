import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lesioncap.engine import Captioner, Frame
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.engine.decoding.speculative import Drafter, table_from, table_of
from lesioncap.engine.families.colitis.text.guard import keeps_meaning
from lesioncap.engine.families.colitis.text.observed import LEVELS
from lesioncap.models.config import DualConfig
from lesioncap.training.colitis.text.grammar_errors import inject_grammar_errors
from lesioncap.training.colitis.text.templates import random_template
from lesioncap.training.text.phrases import recurring_phrases


@pytest.fixture(scope="module")
def drafting(frames):
    """`lux-mini`, drafting from its table alone, as a model of free text does."""
    pipeline = Captioner.load(device="cpu").pipeline
    pipeline.manifest = msgspec.structs.replace(pipeline.manifest, template_captions=False)
    views = [pipeline.prepare(Frame(frame)) for frame in frames[:3]]
    return pipeline, views, pipeline.table


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.floats(0, 1), st.integers(1, 96), st.floats(0, 1))
def test_no_table_changes_a_token(drafting, seed, spoilt, longest, least):
    pipeline, views, table = drafting
    rng = np.random.default_rng(seed)
    pipeline.table = {
        key: int(rng.integers(384)) if rng.random() < spoilt**3 else token for key, token in table.items()
    }
    plain, drafted = (
        pipeline.infer(views, DecodingParams(longest, int(least**4 * longest), drafts=on)) for on in (False, True)
    )
    assert [reading.tokens for reading in drafted] == [reading.tokens for reading in plain]


def test_good_drafts_are_taken_and_wrong_ones_soon_stop(drafting):
    pipeline, views, table = drafting
    pipeline.table = table
    (sequence,) = pipeline.infer(views[:1], DecodingParams(96, drafts=True))[0].sequences
    assert sequence.drafter.accepted > len(sequence.tokens) / 2
    pipeline.table = {(token,): 383 for token in range(384)}
    drafter = pipeline.infer(views[:1], DecodingParams(96, drafts=True))[0].sequences[0].drafter
    assert drafter.accepted == 0 and 0 < drafter.drafted <= 11


def test_a_template_caption_is_drafted_whole_from_the_heads(mini, frames):
    views = [mini.pipeline.prepare(Frame(frame)) for frame in frames[:3]]
    plain, drafted = (mini.pipeline.infer(views, DecodingParams(96, drafts=on)) for on in (False, True))
    assert [output.tokens for output in drafted] == [output.tokens for output in plain]
    for output in drafted:
        drafter = output.sequences[0].drafter
        assert drafter.expected == [output.tokens] and drafter.accepted == drafter.drafted > 0


def test_expected_captions_are_followed_up_to_their_fork_and_then_the_table_is():
    drafter = Drafter({(9,): 8}, [[1, 2, 3, 4, 5], [1, 2, 6, 7]])
    assert [drafter.draft(tokens, 2) for tokens in ([], [1], [1, 2], [1, 2, 3])] == [[1, 2], [2], [], [4, 5]]
    assert drafter.draft([1, 2, 3], 1) == [4]
    assert drafter.draft([1, 9], 2) == [8]


def test_a_phrase_is_kept_only_if_several_patients_share_it():
    shared, own = [1, 2, 3], [7, 8, 9]
    captions = [*((f"patient {n}", shared) for n in range(5)), *[("patient 0", own)] * 50, *[(None, own)] * 50]
    assert table_of(recurring_phrases(captions)) == {(1,): 2, (2,): 3}


def test_a_rewrite_drafts_from_its_input():
    table = table_from([5, 6, 7, 5, 8, 1])
    assert (table[(5,)], table[7, 5], table[6, 7, 5, 8]) == (6, 8, 1)


@pytest.mark.parametrize(
    "refined",
    [
        "MES 3: mild erythema, no bleeding, a stricture in the left part.",
        "MES 2: severe erythema, no bleeding, a stricture in the left part.",
        "MES 2: mild erythema, bleeding, a stricture in the left part.",
        "MES 2: no mild erythema, bleeding, a stricture in the left part.",
        "MES 2: mild erythema, no. Bleeding, a stricture in the left part.",
        "MES 2: mild erythema, no bleeding, in the left part.",
        "MES 2: mild erythema, no bleeding, a stricture in the right part.",
        "MES 2: mild erythema, no bleeding, a stricture and an ulcer in the left part.",
    ],
)
def test_the_guard_refuses_a_changed_grade_finding_or_negation(refined):
    raw = "MES 2: mild mild erythema, no bleeding, an stricture in left part"
    assert keeps_meaning(raw, "MES 2: mild erythema, no bleeding, a stricture in the left part.")
    assert not keeps_meaning(raw, refined)


@given(st.integers(0, 2**32))
def test_planted_faults_change_the_text_and_spare_the_prefix(seed):
    rng = np.random.default_rng(seed)
    caption = random_template(DualConfig(labels=("0-1", "2"), findings=tuple(LEVELS) * (seed % 2)), rng)
    faulty = inject_grammar_errors(caption, 1, rng)
    assert faulty != caption and faulty.partition(":")[0] == caption.partition(":")[0]
