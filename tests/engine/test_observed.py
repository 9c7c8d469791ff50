import pytest
from lesioncap.engine.families.colitis.text.observed import LEVELS, conflicts, observed, supplied_conflicts


@pytest.mark.parametrize(
    ("text", "levels"),
    [
        ("Normal vascular pattern without erythema, bleeding or ulcers.", ("normal", "none", "none", "none")),
        ("Patchy obliteration of the vascular pattern and faint redness.", ("reduced", "mild", None, None)),
        ("Complete loss of vascularity; erosions and one deep ulcer.", ("obliterated", None, None, "ulcers")),
        ("Erosions, but no ulcers. Free blood in the lumen.", (None, None, "luminal", "erosions")),
        ("There is no erythema, and there is mucosal bleeding.", (None, "none", "mucosal", None)),
        ("Erythema and bleeding. No bleeding in the rectum.", (None, None, None, None)),  # named, with no level
        ("", (None, None, None, None)),
    ],
)
def test_levels_are_read_from_free_text(text, levels):
    assert observed(text) == dict(zip(LEVELS, levels, strict=True))


@pytest.mark.parametrize(
    ("label", "levels", "wanted"),
    [
        ("0-1", ("reduced", "mild", "none", "none"), []),
        ("0-1", ("reduced", "mild", "none", "ulcers"), ["states ulcers, a sign of MES 3"]),
        ("0-1", ("reduced", "mild", "mucosal", "erosions"), ["states mucosal bleeding", "states erosions"]),
        ("2", ("obliterated", "marked", "mucosal", "erosions"), []),
        ("2", ("obliterated", "mild", "none", "none"), []),
        ("2", ("reduced", "mild", "none", "none"), ["no sign of it"]),
        ("3", ("obliterated", "marked", "none", "none"), ["no sign of it"]),
        ("3", ("obliterated", "marked", None, "none"), []),
    ],
)
def test_findings_that_disagree_with_the_grade_are_flagged(label, levels, wanted):
    found = conflicts(label, f"MES {label}:", dict(zip(LEVELS, levels, strict=True)))
    assert len(found) == len(wanted) and all(part in text for part, text in zip(wanted, found, strict=True))


def test_another_grade_in_the_caption_is_flagged():
    assert conflicts("0-1", "MES 0-1: Mayo score 1.", {}) == []
    assert conflicts("2", "MES 2: Previously MES 3.", {}) == ["The grade is MES 2, but the caption also names MES 3."]


@pytest.mark.parametrize(
    ("label", "supplied", "stated", "flagged"),
    [
        ("0-1", {"bleeding": "severe"}, {}, "bleeding was supplied as severe, a sign of MES 3"),
        ("0-1", {"vascular pattern": "obliterated"}, {}, "a sign of MES 2"),
        ("2", {"ulceration": "yes"}, {"ulceration": "none"}, "ulceration as none, but it was supplied as yes"),
        ("3", {"bleeding": "no", "ulceration": "no"}, {}, "both supplied as no"),
        ("0-1", {"erythema": "mild", "bleeding": "no", "mes": "3"}, {"erythema": "mild", "bleeding": "none"}, ""),
    ],
)
def test_a_supplied_finding_that_disagrees_is_flagged(label, supplied, stated, flagged):
    found = supplied_conflicts(label, supplied, stated)
    assert len(found) == bool(flagged) and flagged in "".join(found)
