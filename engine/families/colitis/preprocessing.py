"""A frame to the network's input: the one path for training, calibration and inference."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from ...bundle.preprocessing import Preprocessing
from ...io.interlacing import progressive
from ...io.pixels import Pixels, resize
from ...runtime.task import ModelInput
from .field import SPECK, THUMBNAIL, find_field


@dataclass(frozen=True)
class ColitisInput(ModelInput):
    """Its `image` is RGB."""

    field: np.ndarray  # float32 (grid, grid): the share of each cell that is in the field
    tissue: float  # the share of the frame that is coloured like mucosa
    sharpness: float
    brightness: float  # the mean red of the field, from 0 to 255, before any correction
    findings: Mapping[str, str] = dataclasses.field(default_factory=dict)  # that its caller supplied

    def tensors(self) -> dict[str, np.ndarray]:
        return {"image": self.image, "field": self.field.ravel()}


def prepare(frame: Pixels, settings: Preprocessing, pixel_aspect: float = 1.0) -> ColitisInput:
    """Crops an RGB frame to the endoscope's field, corrects its colour and resizes it."""
    frame = progressive(frame)
    whole = np.full((THUMBNAIL, THUMBNAIL), 255, np.uint8)
    mask, tissue = find_field(frame, pixel_aspect) if settings.find_field else (whole, 1.0)
    if not mask.any():
        mask = whole
    x, y, w, h = cv2.boundingRect(mask)
    height, width = frame.shape[:2]
    left, top = x * width // THUMBNAIL, y * height // THUMBNAIL
    right, bottom = -(-(x + w) * width // THUMBNAIL), -(-(y + h) * height // THUMBNAIL)

    side = settings.detail or settings.size
    image = resize(frame[top:bottom, left:right], side)
    mask = cv2.compare(cv2.resize(mask[y : y + h, x : x + w], (side, side)), np.array(127.0), cv2.CMP_GT)
    brightness = cv2.mean(image, mask)[0]
    if settings.exposure:
        image = cv2.convertScaleAbs(image, alpha=settings.exposure / max(brightness, 1))
    sharpness = _sharpness(image, mask)
    image = _correct_colour(image, mask, settings)
    # The field's mean colour fills the rest, so that the border's shape leaves few edges.
    filled = np.empty_like(image)
    cv2.rectangle(filled, (0, 0), (side, side), cv2.mean(image, mask), cv2.FILLED)
    cv2.copyTo(image, mask, filled)
    field = resize(mask, settings.grid).astype(np.float32) / 255
    box = (left, top, right, bottom)
    return ColitisInput(resize(filled, settings.size), box, field, tissue, sharpness, brightness)


def lab_histogram(image: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Cumulative L, a and b histograms of an RGB image, (3, 256), each ending at 1."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    counts = np.stack([cv2.calcHist([lab], [plane], mask, [256], [0, 256]).ravel() for plane in range(3)])
    return counts.cumsum(1) / counts.sum(1, keepdims=True).clip(1)


def _sharpness(image: np.ndarray, mask: np.ndarray) -> float:
    """Mean absolute Laplacian inside the field, as a percentage of its brightness.

    It is taken at thumbnail size, where sensor noise and JPEG blocks average out, and away from the
    field's rim, which is an edge however blurred the mucosa is.
    """
    grey = resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), THUMBNAIL)
    inner = cv2.erode(cv2.resize(mask, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_NEAREST), SPECK)
    edges = cv2.convertScaleAbs(cv2.Laplacian(grey, cv2.CV_16S, ksize=3))
    return 100 * cv2.mean(edges, inner)[0] / max(cv2.mean(grey, inner)[0], 1.0)


def _correct_colour(image: np.ndarray, mask: np.ndarray, settings: Preprocessing) -> np.ndarray:
    if settings.histogram or settings.clahe:
        planes = list(cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2LAB)))
        if settings.histogram:
            for index, own in enumerate(lab_histogram(image, mask)):
                table = np.searchsorted(settings.histogram[index], own).clip(0, 255).astype(np.uint8)
                planes[index] = cv2.LUT(planes[index], table)
        if settings.clahe:
            planes[0] = cv2.createCLAHE(settings.clahe, (8, 8)).apply(planes[0])
        image = cv2.cvtColor(cv2.merge(planes), cv2.COLOR_LAB2RGB)
    if settings.gamma != 1:
        curve = 255 * (np.arange(256) / 255) ** (1 / settings.gamma)
        image = cv2.LUT(image, curve.round().astype(np.uint8))
    return image
