"""One Dask task, and how a worker runs it.

Dask logs a failed task with its arguments and its exception. So nothing here has a `repr`, and nothing raises.
"""

import threading
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Self

from ...engine import Captioner, InputError, LesioncapError, ModelError
from ...engine.bundle.store import REFERENCE_MODELS
from ..cli.models import load
from ..reporting.text import setup_of
from .worker import Options, Outcome, Unit, caption_units


@dataclass(frozen=True, repr=False)
class ModelSpec:
    """How a worker loads the model, and the release and bundle digest that it must find."""

    model: str
    device: str
    backend: str
    threads: int | None
    identity: tuple[str, str]

    @classmethod
    def of(cls, args: Namespace, captioner: Captioner, threads: int | None) -> Self:
        name = args.model if args.model in REFERENCE_MODELS else str(Path(args.model).absolute())
        return cls(name, args.device, args.backend, threads, _identity(captioner))


def _identity(captioner: Captioner) -> tuple[str, str]:
    return version("lesioncap"), captioner.bundle.digest


class DaskTask:
    """Units to caption on a worker. Paths travel absolute, since a worker has another working folder."""

    def __init__(self, model: ModelSpec, units: list[Unit], options: Options) -> None:
        paths = [*(unit.input.path for unit in units if not unit.input.problem), *filter(None, [options.mask])]
        if pipe := next((path for path in paths if path.is_fifo() or path.is_char_device()), None):
            raise InputError(f"{pipe} is a pipe or a device, which a worker cannot read; save it as a file.")
        self.model = model
        self.sizes = {path.absolute(): _size(path) for path in paths}
        self.names = {unit.number: (str(unit.input.path.absolute()), str(unit.input.path)) for unit in units}
        self.units = [replace(unit, input=replace(unit.input, path=unit.input.path.absolute())) for unit in units]
        listed = {key: options.listed[key] for path in paths if (key := str(path.resolve())) in options.listed}
        self.options = replace(options, listed=listed, mask=options.mask and options.mask.absolute())

    def as_typed(self, outcome: Outcome) -> Outcome:
        """Returns the outcome with its path as the user typed it."""
        result, (absolute, typed) = outcome.result, self.names[outcome.number]
        reason = result.reason and result.reason.replace(absolute, typed)
        return replace(outcome, result=replace(result, source=typed, reason=reason))


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


@dataclass(frozen=True, repr=False)
class TaskResult:
    setup: str = ""
    outcomes: Sequence[Outcome] = ()
    error: str | None = None


_engines: dict[ModelSpec, Captioner] = {}  # one at most: a worker's threads share it, and it stays for the next run
_loading = threading.Lock()


def run_task(task: DaskTask) -> TaskResult:
    """Captions a task's units with this worker's engine. A failure is returned in `error`, and never raised."""
    try:
        captioner = _engine(task.model)
        if unseen := next((path for path, size in task.sizes.items() if _size(path) != size), None):
            raise InputError(f"It does not see {unseen} as this machine does; give all the same files and paths.")
        outcomes = [task.as_typed(outcome) for outcome in caption_units(captioner, task.units, task.options)]
        return TaskResult(setup_of(captioner), outcomes)
    except Exception as error:
        return TaskResult(error=f"A worker failed. {error if isinstance(error, LesioncapError) else repr(error)}")


def _engine(model: ModelSpec) -> Captioner:
    with _loading:
        if model not in _engines:
            _engines.clear()
            captioner = load(Namespace(**vars(model)))
            if _identity(captioner) != model.identity:
                raise ModelError(f"Its {model.model}, or its release of lesioncap, differs from this machine's.")
            _engines[model] = captioner
        return _engines[model]
