"""A layer's entries by model family. A family in another package adds its own through an entry point."""

from importlib.metadata import entry_points

from .errors import ModelError


class Registry[T](dict[str, T]):
    """A missing family is sought in the entry-point group `lesioncap.<layer>`, or else raises `ModelError`."""

    def __init__(self, layer: str, entries: dict[str, T]) -> None:
        super().__init__(entries)
        self.group = f"lesioncap.{layer}"

    def __missing__(self, family: str) -> T:
        for point in entry_points(group=self.group, name=family):
            self[family] = point.load()
            return self[family]
        raise ModelError(f"The model family `{family}` is none of {', '.join(self)}; install the package that adds it.")
