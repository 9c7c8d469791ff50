"""A frame with its heat map, its regions and its caption, as one picture."""

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..engine.result import NOTICE, Result, Token

# Cool colours, since mucosa is red: one for each region, heaviest first.
PALETTE = ((0, 229, 255), (170, 255, 90), (255, 240, 80), (150, 170, 255), (255, 255, 255))
_WIDTHS = (512, 1280)  # the picture is scaled into this range, for legible text and a modest file
_MARGIN, _TEXT, _GREY = 12, 18, (165, 165, 165)


def draw_overlay(frame: np.ndarray, result: Result, note: str = "") -> Image.Image:
    scale = float(np.clip(max(frame.shape[:2]), *_WIDTHS)) / max(frame.shape[:2])
    size = np.maximum(np.array(frame.shape[1::-1]) * scale, 1).round().astype(int).tolist()
    picture = cv2.resize(frame, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    if result.heat is not None and result.field is not None:
        left, top, right, bottom = (round(edge * scale) for edge in result.field)
        field = picture[top:bottom, left:right]
        alpha = 0.25 * cv2.resize(result.heat, field.shape[1::-1])[..., None] ** 2
        field[...] = field + alpha * (np.array(PALETTE[0], np.float32) - field)
    for index, region in enumerate(result.regions):
        polygons = [((np.array(polygon) + 0.5) * scale).astype(np.int32) for polygon in region.polygons]
        cv2.polylines(picture, polygons, True, _colour(index), 2 if index == 0 else 1, cv2.LINE_AA)

    width = max(picture.shape[1], _WIDTHS[0])
    words = result.tokens or [Token(f" {word}", None) for word in f"Unsuitable: {result.reason}".split()]
    kind = f"Outlines: {result.regions[0].kind}. " if result.regions else ""
    panel = _panel(words, f"{note}{kind}{NOTICE}", width)
    canvas = Image.new("RGB", (width, picture.shape[0] + panel.height))
    canvas.paste(Image.fromarray(picture), ((width - picture.shape[1]) // 2, 0))
    canvas.paste(panel, (0, picture.shape[0]))
    return canvas


def _colour(region: int | None) -> tuple[int, int, int]:
    return PALETTE[-1 if region is None else min(region, len(PALETTE) - 1)]


def _panel(words: list[Token], footer: str, width: int) -> Image.Image:
    """The words, wrapped, each in the colour of its region."""
    font, leading = ImageFont.load_default(_TEXT), _TEXT + 6
    placed, x, y = [], float(_MARGIN), _MARGIN
    for word in words:
        text = word.text.strip()
        if x > _MARGIN and x + font.getlength(text) > width - _MARGIN:
            x, y = _MARGIN, y + leading
        placed.append(((x, y), text, _colour(word.region)))
        x += font.getlength(f"{text} ")
    panel = Image.new("RGB", (width, y + 2 * leading + _MARGIN))
    draw = ImageDraw.Draw(panel)
    for origin, text, colour in placed:
        draw.text(origin, text, colour, font)
    draw.text((_MARGIN, y + leading + 6), footer, _GREY, ImageFont.load_default(11))
    return panel
