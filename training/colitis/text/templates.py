"""Template captions, for data that has no text: from its findings if it has any, and otherwise from its grades."""

from collections.abc import Sequence

import numpy as np

from ....engine.families.colitis.text.descriptions import POSITIONS, describe, grade_prefix
from ....engine.families.colitis.text.observed import LEVELS
from ....engine.families.colitis.text.prompt import VALUES, parse_grade, prompt, reported
from ....models.config import ColitisConfig, DualConfig

_DRAWS = 600
_SEVERITY = ("inactive", "mild", "moderate", "severe")


def template_caption(label: str, zones: Sequence[int]) -> str:
    """Returns a caption that says only what a grade and its map support: the severity, and where the regions lie.

    `zones` holds each region's cell of a 3 x 3 grid, heaviest first.
    """
    severity = " or ".join(_SEVERITY[score] for score in parse_grade(label) or ())
    opening = f"{grade_prefix(label)} {severity} disease."
    if not zones:
        return f"{opening} No region of the field stands out."
    spread = "in a single region" if len(zones) == 1 else "with weaker regions besides"
    return f"{opening} The main evidence lies in the {POSITIONS[zones[0]]} of the field, {spread}."


def with_prefix(label: str, caption: str) -> str:
    """Returns the caption with its grade prefix, once."""
    return f"{grade_prefix(label)} {caption.removeprefix(grade_prefix(label)).strip()}"


def random_template(config: ColitisConfig, rng: np.random.Generator, vary: bool = True) -> str:
    """Returns a caption that such a model might be taught. A dual-branch model's repeats some supplied findings."""
    if config.findings:
        levels = {name: int(rng.integers(len(LEVELS[name]))) for name in config.findings}
        places = {kind: int(rng.integers(len(POSITIONS))) for kind in config.lesions}
        text = describe(str(rng.choice(config.labels)), levels, places, rng if vary else None)
    else:
        zones = rng.integers(len(POSITIONS), size=rng.choice(3, p=[0.1, 0.45, 0.45])).tolist()
        text = template_caption(str(rng.choice(config.labels)), zones)
    return text + reported(random_findings(rng)) if isinstance(config, DualConfig) else text


def templates(config: ColitisConfig, vary: bool = False) -> list[str]:
    """Returns a fixed draw of such captions: in the commonest wording, which the model will write, unless `vary`."""
    rng = np.random.default_rng(0)
    return [random_template(config, rng, vary) for _ in range(_DRAWS)]


def tokenizer_texts(config: ColitisConfig) -> list[str]:
    """Returns the texts to learn a tokenizer from, where the data has no captions."""
    rng, count = np.random.default_rng(0), _DRAWS // 4 * isinstance(config, DualConfig)
    prompts = [prompt(str(rng.choice(config.labels)), random_findings(rng)) for _ in range(count)]
    return templates(config, vary=True) + prompts


def random_findings(rng: np.random.Generator) -> dict[str, str]:
    share = rng.choice([0, 0.3, 0.6, 0.9])
    return {name: str(rng.choice(values)) for name, values in VALUES.items() if rng.random() < share}
