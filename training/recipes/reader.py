"""Reading a recipe: the network and how to train it, as TOML. The built-in ones lie under this folder."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ...engine.errors import InputError, ModelError
from ...models.config import family_of
from ...models.pretrained.parts import with_pretrained_fields
from ..families import TRAINING_FAMILIES
from .fields import Phase, Recipe

BUILT_IN = {path.stem: path for path in Path(__file__).parent.rglob("*.toml")}


def read_recipe(name: str, inspect: bool = False) -> Recipe:
    """Takes a TOML file's path or a built-in recipe's name, and returns the checked recipe.

    With `inspect`, the pretrained models that it names are opened, and give the sizes that it leaves out.
    """
    if Path(name).is_file() and name in BUILT_IN:
        raise InputError(f"{name} names both a built-in recipe and the file ./{name}; write ./{name}, or rename it.")
    if not (path := BUILT_IN.get(name, Path(name))).is_file():
        raise InputError(f"{name} is neither a recipe file nor a built-in recipe ({', '.join(sorted(BUILT_IN))}).")
    with _blaming(path):
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        family = family_of(fields.setdefault("model", {}))
        task = TRAINING_FAMILIES[family].task()
    if inspect and isinstance(fields["model"], dict):
        fields["model"] = with_pretrained_fields(family, fields["model"])
    with _blaming(path):
        recipe = msgspec.convert(fields, task.recipe_type)
        _check_phases(recipe, task.phases)
    return recipe


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ModelError, msgspec.MsgspecError, tomllib.TOMLDecodeError, UnicodeDecodeError, InputError) as error:
        raise InputError(f"{path} is not a valid recipe: {str(error).rstrip('.')}.") from None


def _check_phases(recipe: Recipe, phases: tuple[str, ...]) -> None:
    for name, section in sorted(msgspec.structs.asdict(recipe).items()):
        if isinstance(section, Phase) and section.epochs and name not in phases:
            raise InputError(f"[{name}] is no phase of this model's family.")
