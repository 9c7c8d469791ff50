"""Reading a recipe: the network and how to train it, as TOML. The built-in ones lie in this folder."""

import os
import tomllib
from pathlib import Path

import msgspec

from ...engine.errors import InputError, ModelError
from ...models.config import family_of
from ..families import TRAINING_FAMILIES
from .fields import Phase, Recipe

BUILT_IN = Path(__file__).parent


def read_recipe(name: str) -> Recipe:
    """Takes a TOML file's path or a built-in recipe's name, and returns the checked recipe."""
    if Path(name).is_file() and os.sep not in name and (BUILT_IN / f"{name}.toml").is_file():
        raise InputError(f"{name} names both a built-in recipe and the file ./{name}; write ./{name}, or rename it.")
    path = Path(name) if Path(name).is_file() else BUILT_IN / f"{name}.toml"
    if not path.is_file():
        known = ", ".join(sorted(file.stem for file in BUILT_IN.glob("*.toml")))
        raise InputError(f"{name} is neither a recipe file nor a built-in recipe ({known}).")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        fields.setdefault("model", {})
        task = TRAINING_FAMILIES[family_of(fields["model"])].task()
        recipe = msgspec.convert(fields, task.recipe_type)
        _check_phases(recipe, task.phases)
    except (ModelError, msgspec.MsgspecError, tomllib.TOMLDecodeError, UnicodeDecodeError, InputError) as error:
        raise InputError(f"{path} is not a valid recipe: {str(error).rstrip('.')}.") from None
    return recipe


def _check_phases(recipe: Recipe, phases: tuple[str, ...]) -> None:
    for name, section in sorted(msgspec.structs.asdict(recipe).items()):
        if isinstance(section, Phase) and section.epochs and name not in phases:
            raise InputError(f"[{name}] is no phase of this model's family.")
