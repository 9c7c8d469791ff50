"""Synthetic frames of the kind that each family reads, for golden cases, calibration, benchmarks and the demo."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..engine.errors import InputError
from ..engine.families.ivus.captions import plaque_caption
from ..engine.families.ivus.vessel import find_plaques
from ..engine.files import atomic
from ..engine.frames import Frame
from .families import TRAINING_FAMILIES
from .ivus.simulator import simulate


def synthetic_frame(family: str, index: int, severity: int | None = None) -> Frame:
    """Returns a frame for that family, always the same for an index. A family may ignore `severity`, from 0 to 3."""
    return TRAINING_FAMILIES[family].synthetic_frame(index, severity)


def write_simulated(target: Path, count: int, plaques: int | None, seed: int) -> None:
    """Writes a data folder of simulated IVUS frames, with masks, scales and captions."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder; choose another --out.")
    with atomic(target.resolve()) as folder:
        folder.mkdir()
        rows = []
        for index in tqdm(range(count), "simulate", unit="frame", disable=None, leave=False):
            drawn = simulate(seed + index, plaques, side=512)
            found = find_plaques(drawn.mask, drawn.mm_per_pixel, drawn.centre)
            lesions = [(drawn.lesion_of(plaque), plaque.arc) for plaque in found]
            caption = " | ".join(plaque_caption(x.echo, x.shadow, arc, spelt=False) for x, arc in lesions if x)
            Image.fromarray(drawn.frame[..., 0]).save(folder / f"{index:05}.png", compress_level=1)
            Image.fromarray(drawn.mask * np.uint8(127)).save(folder / f"{index:05}-mask.png", compress_level=1)
            rows.append((f"{index:05}.png", f"{index:05}-mask.png", f"{drawn.mm_per_pixel:.6f}", caption))
        with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("file", "mask", "mm_per_pixel", "caption"), *rows])
