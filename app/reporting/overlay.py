"""A frame with its outlines and its caption, as one picture."""

import io
from dataclasses import dataclass
from functools import cache
from typing import Self

import cv2
import numpy as np
import pymupdf_fonts
from PIL import Image, ImageDraw, ImageFont

from ...engine.frames import Frame
from ...engine.io.pixels import square_size
from ...engine.result import NOTICE, Result, Token
from .reporter import Reporter
from .text import as_sentences

# Cool colours, since mucosa is red: one for each region, heaviest first.
PALETTE = ((0, 229, 255), (170, 255, 90), (255, 240, 80), (150, 170, 255), (200, 255, 230))
_WHITE = (255, 255, 255)  # of a word with no region
_WIDTHS = (512, 1280)  # the picture is scaled into this range, for legible text and a modest file
_MARGIN, _TEXT, _FOOTER_LEADING, _GREY = 12, 18, 15, (165, 165, 165)


@dataclass(frozen=True, eq=False)
class Backdrop:
    """A frame scaled to an overlay's size, which is all that is kept of it until its result comes."""

    pixels: np.ndarray
    scale: np.ndarray  # across and down

    @classmethod
    def of(cls, frame: Frame, widths: tuple[int, int] = _WIDTHS) -> Self:
        """Scales a frame to square pixels, and so that its longer side lies within `widths`."""
        height, width = frame.pixels.shape[:2]
        shown = np.array(square_size(width, height, frame.pixel_aspect))
        zoom = float(np.clip(shown.max(), *widths) / shown.max())
        size = np.maximum(shown * zoom, 1).round().astype(int)
        pixels = cv2.resize(frame.pixels, size.tolist(), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
        return cls(pixels, size / (width, height))


def overlay_png(backdrop: Backdrop, result: Result, reporter: Reporter, note: str = "") -> bytes:
    """Returns `draw_overlay`'s picture as a PNG file's bytes."""
    file = io.BytesIO()
    draw_overlay(backdrop, result, reporter, note).save(file, "PNG", compress_level=1)
    return file.getvalue()


def draw_outlines(picture: np.ndarray, scale: np.ndarray, result: Result, reporter: Reporter) -> None:
    """Draws a result's outlines on an RGB or RGBA picture, `scale` times the frame's size. Nothing tints the tissue."""
    lines = [(contour.polygons, contour.colour) for contour in reporter.contours(result)]
    lines += [(reporter.outline(result, region), region_colour(index)) for index, region in enumerate(result.regions)]
    thickness = max(round(max(picture.shape) / 640), 2)
    for polygons, colour in lines:
        scaled = [((np.array(polygon) + 0.5) * scale).astype(np.int32) for polygon in polygons]
        cv2.polylines(picture, scaled, True, (*colour, 255), thickness, cv2.LINE_AA)


def draw_overlay(backdrop: Backdrop, result: Result, reporter: Reporter, note: str = "") -> Image.Image:
    """Returns the frame with its outlines, above its caption. `note` opens the footer."""
    picture = backdrop.pixels.copy()
    draw_outlines(picture, backdrop.scale, result, reporter)
    width = max(picture.shape[1], _WIDTHS[0])
    words = result.tokens or _plain(result.caption or f"Unsuitable: {result.reason}")
    words = words + _plain(as_sentences(reporter.phrases(result)))
    kinds = f"Outlines: {', '.join(dict.fromkeys(r.kind for r in result.regions))}. " if result.regions else ""
    panel = _panel(words, [*filter(None, [result.model.get("caveat")]), f"{note}{kinds}{NOTICE}"], width)
    canvas = Image.new("RGB", (width, picture.shape[0] + panel.height))
    canvas.paste(Image.fromarray(picture), ((width - picture.shape[1]) // 2, 0))
    canvas.paste(panel, (0, picture.shape[0]))
    return canvas


def _plain(text: str) -> list[Token]:
    return [Token(word, None) for word in text.split()]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """FiraGO, which has Greek, Cyrillic and signs such as ≥. Pillow's own font draws a box for all but ASCII."""
    return ImageFont.truetype(io.BytesIO(pymupdf_fonts.myfont("figo")), size)


def region_colour(region: int | None) -> tuple[int, int, int]:
    """Returns the colour of the region with that index, or of a word that has none."""
    return _WHITE if region is None else PALETTE[min(region, len(PALETTE) - 1)]


def _panel(words: list[Token], footer: list[str], width: int) -> Image.Image:
    """Returns a picture of the words, wrapped, each in the colour of its region, above the footer's lines."""
    font, leading = _font(_TEXT), _TEXT + 6
    placed, x, y = [], float(_MARGIN), _MARGIN
    for word in words:
        text = word.text.strip()
        if x > _MARGIN and x + font.getlength(text) > width - _MARGIN:
            x, y = _MARGIN, y + leading
        placed.append(((x, y), text, region_colour(word.region)))
        x += font.getlength(f"{text} ")
    panel = Image.new("RGB", (width, y + 2 * leading + _MARGIN + _FOOTER_LEADING * (len(footer) - 1)))
    draw = ImageDraw.Draw(panel)
    for origin, text, colour in placed:
        draw.text(origin, text, colour, font)
    for line, text in enumerate(footer):
        draw.text((_MARGIN, y + leading + 6 + _FOOTER_LEADING * line), text, _GREY, _font(11))
    return panel
