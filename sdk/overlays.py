"""A result, drawn."""

import numpy as np
from PIL import Image

from ..app.families.registry import REPORTERS
from ..app.reporting import overlay as drawing
from ..app.reporting.reporter import Reporter
from ..engine import Captioner, Frame, InputError, PixelBuffer, Result
from ..engine.frames import Source, only_frame, read_frame


def overlay(captioner: Captioner, frame: Source | Frame, result: Result) -> Image.Image:
    """Returns the picture that `caption --out` writes: the frame with its outlines, above its caption."""
    pixels = read_frame(frame.pixels) if isinstance(frame, Frame) else only_frame(frame).pixels
    _check_fits(result, pixels.shape[1], len(pixels))
    backdrop = drawing.Backdrop.of(Frame(pixels, pixel_aspect=result.pixel_aspect))
    return drawing.draw_overlay(backdrop, result, reporter_of(captioner))


def draw_outlines(captioner: Captioner, buffer: PixelBuffer, result: Result) -> None:
    """Draws a result's outlines into a writable buffer of the frame's size, in any format. No other pixel changes."""
    paint_outlines(reporter_of(captioner), buffer, result)


def reporter_of(captioner: Captioner) -> Reporter:
    return REPORTERS[captioner.bundle.manifest.family]


def paint_outlines(reporter: Reporter, buffer: PixelBuffer, result: Result) -> None:
    if not isinstance(buffer, PixelBuffer):
        raise InputError(f"Outlines are drawn into a PixelBuffer, not {type(buffer).__name__}.")
    _check_fits(result, buffer.width, buffer.height)
    layer = np.zeros((buffer.height, buffer.width, 4), np.uint8)
    drawing.draw_outlines(layer, np.ones(2), result, reporter)
    buffer.paint(layer)


def _check_fits(result: Result, width: int, height: int) -> None:
    if result.field and (result.field[2] > width or result.field[3] > height):
        raise InputError(f"The result is of a larger frame than this one of {width} x {height}.")
