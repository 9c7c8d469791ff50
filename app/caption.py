"""The `caption` and `demo` commands."""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from PIL import Image

from ..engine import Captioner, InputError, Result
from ..engine.frames import image_files, read_frames
from ..engine.result import NOTICE
from .models import load, phantoms
from .overlay import draw_overlay

OVERLAY = ".overlay.png"
_DEMO_SCORES = (0, 2, 3)


def caption(args: Namespace) -> int:
    files = _files(args.inputs)
    captioner = load(args)
    overlays = _Overlays(args.out) if args.out else None
    statuses: Counter[str] = Counter()
    results = captioner.caption_many(files, beams=args.beams, min_tokens=args.min_tokens, max_tokens=args.max_tokens)
    for result in results:
        statuses[result.status] += 1
        record = result.to_dict()
        if overlays and result.status != "error":
            record["overlay"] = str(overlays.write(result))
        print(json.dumps(record) if args.json else as_text(result), flush=True)
    _summarise(captioner, statuses)
    return 1 if statuses["error"] else 0


def demo(args: Namespace) -> int:
    captioner = load(args)
    args.out.mkdir(parents=True, exist_ok=True)
    statuses: Counter[str] = Counter()
    print("Synthetic phantom frames, drawn by code:")
    for number, frame in enumerate(phantoms(_DEMO_SCORES), 1):
        result = captioner.caption(frame)
        statuses[result.status] += 1
        path = _save_new(draw_overlay(frame, result, "Synthetic frame. "), args.out, f"synthetic-{number}")
        print(as_text(result, str(path)))
    _summarise(captioner, statuses)
    return 0


def as_text(result: Result, name: str | None = None) -> str:
    name = (name or result.source or "") + (f" [frame {result.frame}]" if result.frame else "")
    lines = [name, f"  {result.caption if result.grade else f'{result.status}: {result.reason}'}"]
    if result.grade:
        grades = ", ".join(f"{label} {share:.0%}" for label, share in result.grade.probabilities.items())
        regions = ", ".join(f"{region.kind} {region.position} {region.weight:.0%}" for region in result.regions[:3])
        more = f" and {len(result.regions) - 3} more" if len(result.regions) > 3 else ""
        lines.append(f"  grades: {grades} | regions: {regions or 'none'}{more} | {result.timing_ms['total']:.0f} ms")
    # A file's name may hold terminal escapes, or bytes that are no text.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)


def _summarise(captioner: Captioner, statuses: Counter[str]) -> None:
    manifest, counts = captioner.bundle.manifest, ", ".join(f"{n} {status}" for status, n in statuses.items())
    setup = f"{manifest.name}, {captioner.backend.precision}, {captioner.backend.name} on {captioner.backend.device}"
    print(f"{counts} ({setup}). {NOTICE}", file=sys.stderr)


def _files(inputs: list[Path]) -> list[Path]:
    files = []
    for path in inputs:
        # Overlays from an earlier run are not frames.
        found = [file for file in image_files(path) if not file.name.endswith(OVERLAY)] if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no JPEG, PNG, BMP, TIFF or WebP image.")
        files += found
    return files


class _Overlays:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._frames: Iterator = iter(())

    def write(self, result: Result) -> Path:
        """Results come in order and keep no pixels, so each file is read again alongside them."""
        source = Path(str(result.source))
        if result.frame == 0:
            self._frames = read_frames(source)
        stem = source.stem[:100] + (f"-frame{result.frame}" if result.frame else "")
        return _save_new(draw_overlay(next(self._frames), result), self.folder, stem)


def _save_new(picture: Image.Image, folder: Path, stem: str) -> Path:
    """Never over another file: two inputs may share a name."""
    names = (folder / f"{stem}{f'-{number}' if number > 1 else ''}{OVERLAY}" for number in count(1))
    path = next(name for name in names if not name.exists())
    with path.open("xb") as file:
        picture.save(file, "PNG", compress_level=1)
    return path
