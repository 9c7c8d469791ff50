"""A run from its inputs to its outputs. Where the frames are captioned is left to the caller."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

from ...engine import Result
from ...engine.bundle.manifest import Manifest
from ...engine.families.registry import PIPELINES
from ..families.registry import REPORTERS
from ..reporting.csv import Table
from ..reporting.study import Study
from ..reporting.terminal import as_text
from ..reporting.text import tell
from .inputs import Input, Inputs, stamp_of
from .journal import Journal, Record, is_output, writing
from .reports import read_again, write_reports
from .worker import Options, Outcome, Unit

Worker = Callable[[list[Unit]], Iterable[Outcome]]  # it must keep the order of the units and of their frames


def run(found: Inputs, worker: Worker, options: Options, manifest: Manifest, out: Path | None, as_json: bool) -> Study:
    """Captions the inputs with `worker`, prints each frame's result, and returns them as a study.

    With `out` it also writes records and reports there, and continues an earlier run with the same inputs and options.
    """
    reporter, inputs = REPORTERS[manifest.family], found.files
    study, units = Study(reporter.series_type, _passed_over(found, out)), [Unit(*pair) for pair in enumerate(inputs)]
    overlays: list[str] = []
    with ExitStack() as stack:
        journal = None
        if out:
            stack.enter_context(writing(out))
            table, result_type = Table(reporter, manifest.labels), PIPELINES[manifest.family].result_type
            journal = Journal(out, _key(inputs, options, manifest), table, result_type, stack)
        progress = stack.enter_context(_progress(inputs, options))

        def show(ref: int, record: Record, result: Result) -> None:
            study.add(result, ref, record["input"], inputs[record["input"]])
            if "overlay" in record:
                overlays.append(Path(record["overlay"]).name)
            if progress.last_print_t > progress.start_t and sys.stdout.isatty():
                progress.clear()
            print(json.dumps(record) if as_json else as_text(result, reporter), flush=True)
            progress.update()

        if journal:
            last = None
            for ref, last in journal.replay():
                show(ref, last, journal.as_result(last))
            if journal.finished:
                units = []
                tell(f"This run was finished before, so its results come from {journal.path('results.jsonl')}.")
            elif last:
                unit, *units = units[last["input"] :]
                if unit.input.is_recording or last["status"] != "error":
                    units.insert(0, replace(unit, start=last["frame"] + 1))
                tell(f"Continuing after the {study.statuses.total():,} frames in {journal.path('results.jsonl')}.")
        for outcome in _while_unchanged(worker(units), inputs):
            record = inputs[outcome.number].record(outcome.result, outcome.number)
            show(journal.add(record, outcome.overlay) if journal else 0, record, outcome.result)
        progress.close()
        tell_summary(study)
        if journal:
            if not journal.finished:
                write_reports(journal, study, reporter, partial(read_again, options.colour_matrix))
                journal.finish(overlays)
            tell(f"Report: {journal.path('report.html')}")
    return study


def _passed_over(found: Inputs, out: Path | None) -> list[tuple[Path, str]]:
    """Returns the files that were passed over, but for what earlier runs wrote to `out`."""
    return [(path, why) for path, why in found.passed_over if not (out and is_output(path, out))]


def _while_unchanged(outcomes: Iterable[Outcome], inputs: list[Input]) -> Iterator[Outcome]:
    """Yields the outcomes. A file that has changed may now be another patient's, so one error stands for its rest."""
    changed = None
    for outcome in outcomes:
        source, result = inputs[outcome.number], outcome.result
        if outcome.number == changed:
            continue
        if source.changed():
            changed, reason = outcome.number, f"{source.path} changed while the run went on; run it again."
            outcome = Outcome(changed, type(result)(result.source, result.frame, "error", reason, model=result.model))
        yield outcome


def tell_summary(study: Study) -> None:
    """Prints the result of the whole run, and of each series."""
    several = len(study.series) > 1
    if several:
        tell(study.headline())
    for series in study.series:
        if series.recording or len(series.points) > 1 or (several and series.judged):
            tell(f"{series.name}: {' '.join(series.conclusions())}")
    if sentence := study.passed_over_in_words():
        tell(sentence)


def _key(inputs: list[Input], options: Options, manifest: Manifest) -> str:
    """Returns a digest of everything that decides a run's outputs."""
    digest = hashlib.sha256(ascii((version("lesioncap"), manifest, options)).encode())
    files = [(source.path, source.stamp, source.contents.instance) for source in inputs]
    for path, *identity in files + ([(options.mask, stamp_of(options.mask), "")] if options.mask else []):
        # What a pipe holds cannot be known, so it is never an earlier run's.
        unknown = os.urandom(8) if not identity[0] and (path.is_fifo() or path.is_char_device()) else None
        digest.update(ascii((str(path), os.path.realpath(path), identity, unknown)).encode())
    return digest.hexdigest()


def _progress(inputs: list[Input], options: Options) -> tqdm:
    """Returns a progress bar that appears after two seconds, and updates seldom in a log."""
    total = sum(source.sampled_frames(options.every) for source in inputs)
    return tqdm(total=total, unit=" frames", delay=2, mininterval=0.2 if sys.stderr.isatty() else 10, leave=False)
