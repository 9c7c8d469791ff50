"""The `caption` and `demo` commands."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from ..engine import Captioner, InputError
from ..engine.frames import Frame, salvage_frames
from ..engine.sampling import EVERY_FRAME
from .inputs import Input, find_inputs
from .journal import FreeNames, writing
from .models import load, phantoms
from .overlay import OVERLAY, Backdrop, overlay_png
from .report import report_html, report_of
from .run import run
from .text import as_text, sign_off, tell
from .work import Options, work

_DEMO_SCORES = (0, 2, 3)


def caption(args: Namespace) -> int:
    inputs, options = find_inputs(args.inputs), read_options(args)
    if options.mask and not _is_one_frame(inputs):
        raise InputError("--mask goes with one frame, and these inputs hold several.")
    captioner = load_checked(args, options)
    worker = partial(work, captioner, options=options)
    study = run(inputs, worker, options, captioner.bundle.manifest, args.out, args.json)
    sign_off(captioner, study.statuses)
    return 1 if study.statuses["error"] else 0


def read_options(args: Namespace) -> Options:
    """Of `caption`, or of `live`, which has fewer."""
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
    )


def load_checked(args: Namespace, options: Options) -> Captioner:
    """Options that the model cannot take are refused before anything is read or written."""
    captioner = load(args)
    captioner.caption_many([], **options.decoding)
    return captioner


def _is_one_frame(inputs: list[Input]) -> bool:
    path = inputs[0].path
    return len(inputs) == 1 and not (path.is_file() and list(islice(salvage_frames(path), 1, 2)))


def demo(args: Namespace) -> int:
    show_demo(load(args), phantoms(_DEMO_SCORES), args.out)
    return 0


def show_demo(captioner: Captioner, phantoms: Iterable[np.ndarray | Frame], folder: Path) -> Path:
    """Captions synthetic frames, writes their overlays and a report under new names, and returns the report's path."""
    frames = [frame if isinstance(frame, Frame) else Frame(frame) for frame in phantoms]
    results, free = [captioner.caption(frame) for frame in frames], FreeNames(folder)
    print("Synthetic phantom frames, drawn by code:")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for number, (frame, result) in enumerate(zip(frames, results, strict=True), 1):
            path = free(f"synthetic-{number}", OVERLAY)
            path.write_bytes(overlay_png(Backdrop.of(frame.pixels), result, "Synthetic frame. "))
            print(as_text(result, str(path)))
        report = free("report", ".html")
        data = report_of(frames, results, "Synthetic phantom frames, drawn by code")
        report.write_text(report_html(data), encoding="utf-8")
    tell(f"Report: {report}")
    sign_off(captioner, Counter(result.status for result in results))
    return report
