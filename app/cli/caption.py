"""The `caption` and `demo` commands."""

from argparse import Namespace
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from ...calibration.dataset import read_samples
from ...calibration.table import find_table
from ...engine import Captioner, InputError
from ...engine.frames import salvage_frames
from ...engine.sampling import EVERY_FRAME
from ...training.synthetic import synthetic_frame
from ..batch.inputs import OVERLAY, Input, find_inputs
from ..batch.journal import FreeNames, writing
from ..batch.run import run
from ..batch.worker import Options, caption_units
from ..families.registry import REPORTERS
from ..reporting.html import report_html, report_of
from ..reporting.overlay import Backdrop, overlay_png
from ..reporting.terminal import as_text
from ..reporting.text import setup_of, sign_off, tell
from .extras import require
from .models import load


def caption(args: Namespace) -> int:
    inputs, options = find_inputs(args.inputs), read_options(args)
    if options.mask and not _is_one_frame(inputs.files):
        raise InputError("--mask goes with one frame, and these inputs hold several.")
    captioner = load_checked(args, options)
    if "findings" in captioner.pipeline.options:
        options = replace(options, listed=_listed_findings(args.inputs))
    manifest = captioner.bundle.manifest
    if args.cluster or args.workers:
        require("cluster", "A run on a cluster")
        from ..batch.cluster import connect

        with connect(args, captioner, options) as cluster:
            study = run(inputs, cluster.caption_units, options, manifest, args.out, args.json)
        setup = "; ".join(sorted(cluster.setups))
    else:
        study = run(inputs, partial(caption_units, captioner, options=options), options, manifest, args.out, args.json)
        setup = setup_of(captioner)
    sign_off(setup, study.statuses)
    return 1 if study.statuses["error"] or study.lacks_an_output else 0


def read_options(args: Namespace) -> Options:
    """Returns the options of `caption`, or of `live`, which has fewer."""
    findings = dict(args.finding)
    if len(findings) < len(args.finding):
        raise InputError("Give each --finding once.")
    return Options(
        {name: getattr(args, name) for name in ("beams", "min_tokens", "max_tokens", "drafts")},
        getattr(args, "every", None) or EVERY_FRAME,
        args.mm_per_pixel,
        findings or None,
        getattr(args, "mask", None),
        args.overlays if getattr(args, "out", None) else 0,
        colour_matrix=args.colour_matrix,
    )


def load_checked(args: Namespace, options: Options) -> Captioner:
    """Loads the model, and refuses options that it cannot take before anything is read or written."""
    captioner = load(args)
    captioner.check(**options.decoding, findings=options.findings, mask=options.mask)
    return captioner


def _listed_findings(paths: list[Path]) -> dict[str, dict[str, str]]:
    """Returns the findings and grades in the `labels.csv` of each folder that was named, by file."""
    samples = (sample for path in paths if path.is_dir() and find_table(path) for sample in read_samples(path))
    return {
        str(s.file.resolve()): s.supplied() | ({"mes": f"{s.mes[0]}-{s.mes[-1]}"} if s.mes else {}) for s in samples
    }


def _is_one_frame(inputs: list[Input]) -> bool:
    path = inputs[0].path
    return len(inputs) == 1 and not (path.is_file() and list(islice(salvage_frames(path), 1, 2)))


def demo(args: Namespace) -> int:
    show_demo(load(args), args.out)
    return 0


def show_demo(captioner: Captioner, folder: Path) -> Path:
    """Captions synthetic frames, writes their overlays and a report under new names, and returns the report's path."""
    family = captioner.bundle.manifest.family
    reporter = REPORTERS[family]
    frames = [
        replace(synthetic_frame(family, index), findings=findings)
        for index, findings in enumerate(reporter.demo.findings)
    ]
    stem = reporter.demo.prefix
    results, free = [captioner.caption(frame) for frame in frames], FreeNames(folder)
    print("Synthetic phantom frames, drawn by code:")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for number, (frame, result) in enumerate(zip(frames, results, strict=True), 1):
            path = free(f"{stem}synthetic-{number}", OVERLAY)
            path.write_bytes(overlay_png(Backdrop.of(frame), result, reporter, "Synthetic frame. "))
            print(as_text(result, reporter, str(path)))
        report = free(f"{stem}report", ".html")
        data = report_of(frames, results, reporter, "Synthetic phantom frames, drawn by code")
        report.write_text(report_html(data), encoding="utf-8")
    tell(f"Report: {report}")
    sign_off(setup_of(captioner), Counter(result.status for result in results))
    return report
