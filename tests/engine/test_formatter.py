import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lesioncap.engine.families.colitis.text.findings import findings
from lesioncap.engine.families.colitis.text.formatter import format_caption
from lesioncap.engine.result import Token


def formatted(text, ended=True):
    return "".join(word.text for word in format_caption([Token(text, 0)], ended))


@pytest.mark.parametrize(
    ("raw", "wanted"),
    [
        (" MES 2:  marked marked redness ,, an erosion", "MES 2: marked erythema, an erosion."),
        (
            "MES 2: active. no hemorrhage. there are erosions. mild edema.",
            "MES 2: active. Mild edema. There are erosions. No bleeding.",
        ),
        ("MES 2: a 2.5 mm ulcer,", "MES 2: a 2.5 mm ulcer."),
        ("", ""),
    ],
)
def test_rules(raw, wanted):
    assert formatted(raw) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "MES 1: Previously MES 3, now improving.",
        "MES 1: No features of MES 3.",
        "MES 2: Last year there was bleeding. Biopsy A is from the rectum.",
        "MES 2: In segment a erythema is marked, with a redness beyond.",
        "MES 3: active. There is an ulcer. The ulcer shows erythema.",
        "MES 3: active. There is bleeding. It arises from an erosion.",
        "MES 3: active. Bleeding is present. In the caecum it differs. There is erythema.",
        "MES 2: The patient had had erosions of .5 to approx. 3 mm... pH 7. µm 40.",
        "MES 2: Ulcers ≥ 5 mm; erosions < 3 mm; ±2 µm.",
    ],
)
def test_what_a_rule_could_falsify_stays_as_written(text):
    assert formatted(text) == text


def test_a_caption_that_was_cut_short_gets_no_full_stop(mini, frames):
    assert formatted("MES 2: The segment was ex", ended=False) == "MES 2: The segment was ex"
    whole, cut = mini.caption(frames[0]).caption, mini.caption(frames[0], max_tokens=10).caption
    assert whole.startswith(cut) and len(cut) < len(whole) and not cut.endswith(".")


def test_a_word_keeps_its_region_when_it_moves():
    pieces = [Token("MES 2: active.", 0), Token(" haemor", 1), Token("rhage.", 1), Token(" redness.", 2)]
    assert format_caption(pieces, True)[3:] == [Token(" Erythema.", 2), Token(" Bleeding.", 1)]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Erythema and erosions, without bleeding or ulcers.", {"erythema", "erosion"}),
        ("No ulcers but marked friability.", {"friability"}),
        ("Bleeding is absent. Normal vascular pattern.", set()),
        ("Absent vascular pattern; oedema.", {"vascular pattern", "oedema"}),
        ("Loss of the normal vascular pattern.", {"vascular pattern"}),
        ("Ulcerative colitis with intact blood vessels.", set()),
    ],
)
def test_findings_respect_negation(text, wanted):
    assert findings(text) == wanted


WORDS = [
    "no",
    "not",
    "without",
    "marked",
    "redness",
    "erythema",
    "hemorrhage",
    "ulcer",
    "erosions",
    "fragile",
    "mucosa",
    "and",
    "but",
    "a",
    ".",
    ",",
    ";",
    "absent",
]


@given(st.lists(st.sampled_from(WORDS), max_size=25))
def test_formatting_never_changes_the_findings(words):
    raw = "MES 2: " + " ".join(words)
    assert findings(formatted(raw)) == findings(raw)


KEPT = ["MES", "Mayo", "0", "3", "0-1", "2.5", ".5", "no", "not", "without", "was", "were", "is", "had", "A", "an"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*WORDS, *KEPT, "there"]) | st.text(max_size=6), max_size=25), st.booleans())
def test_formatting_keeps_every_number_negation_grade_and_tense(words, ended):
    def kept(text):
        found = re.findall(r"[\w-]+(?:\.\d+)?|\.\d+", text)
        return sorted(word.lower() for word in found if word.lower() in [*map(str.lower, KEPT), "a"])

    raw = "MES 2: " + " ".join(words)
    assert kept(formatted(raw, ended)) == kept(raw)
    assert sorted(re.findall(r"\d+", formatted(raw, ended))) == sorted(re.findall(r"\d+", raw))
