"""The paper's augmentations, and others that stand for other scopes, their recorders, and on-screen text and insets."""

import string

import cv2
import numpy as np

from ..calibration.evaluation.recordings import h264
from ..engine.settings import Settings, Share

_LEVELS = np.arange(256.0)
_LUMA = np.array([0.299, 0.587, 0.114])


class Augmentation(Settings, frozen=True):
    """Probabilities, but for the sizes noted. The first six defaults are appendix A's."""

    jitter: Share = 0.3
    turn: Share = 0.4  # rotation and mirroring
    max_degrees: float = 20.0
    elastic: Share = 0.2
    noise: Share = 0.3
    noise_variance: float = 0.01
    quarter_turns: bool = False  # a scope has no up
    zoom: Share = 0.0
    colour: Share = 0.0
    soften: Share = 0.0
    fringe: Share = 0.0  # fine colour detail, which video has and a small JPEG has lost
    furniture: Share = 0.0  # insets and burnt-in text
    cast: Share = 0.0  # another maker's white balance and grey curve
    sharpen: Share = 0.0
    dim: Share = 0.0  # down to a quarter of the exposure
    video: Share = 0.0  # H.264 at CRF 20 to 34
    interlace: Share = 0.0  # the scope moves between a frame's two fields
    range_error: Share = 0.0  # video levels (16 to 235) taken for full range, or the reverse
    low_resolution: Share = 0.0  # down to 240 lines
    move_captioned: bool = False  # turning or cropping falsifies a given caption that names a position


# What the suitability check should let pass, beyond the calibration frames themselves.
OTHER_SCOPES = Augmentation(
    jitter=0.7,
    turn=0,
    elastic=0,
    noise=0,
    quarter_turns=True,
    zoom=1,
    colour=1,
    soften=0.6,
    fringe=0.4,
    furniture=0.4,
    cast=0.5,
    low_resolution=0.3,
)


def augment(
    frame: np.ndarray, mask: np.ndarray | None, settings: Augmentation, rng: np.random.Generator, move: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns an augmented copy of a frame, and a uint8 mask of any size, which turns with it if `move`."""
    if move:
        frame, mask = _move(frame, mask, settings, rng)
    frame = _relight(frame, settings, rng)
    if rng.random() < settings.soften:
        frame = _soften(frame, rng)
    if settings.fringe and rng.random() < settings.fringe:
        planes = [np.roll(plane, tuple(rng.integers(-1, 2, 2)), (0, 1)) for plane in cv2.split(frame)]
        share = rng.uniform(0.1, 0.5)
        frame = cv2.addWeighted(cv2.merge(planes), share, frame, 1 - share, 0)
    if rng.random() < settings.furniture:
        frame = add_furniture(frame, rng)
    return _record(frame, settings, rng), mask


def other_scope(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a colonoscopy frame as another scope and recorder might show it."""
    return augment(frame, None, OTHER_SCOPES, rng, move=True)[0]


def other_console(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns an ultrasound frame with another gain and grey curve, half the time blurred and compressed."""
    curve = 255 * rng.uniform(0.8, 1.2) * np.linspace(0, 1, 256) ** rng.uniform(0.65, 1.5)
    frame = cv2.LUT(frame, curve.clip(0, 255).astype(np.uint8))
    return _soften(frame, rng) if rng.random() < 0.5 else frame


def _move(
    frame: np.ndarray, mask: np.ndarray | None, settings: Augmentation, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    matrix = np.eye(2)
    if settings.quarter_turns:
        matrix = np.linalg.matrix_power(np.array([[0.0, -1], [1, 0]]), int(rng.integers(4)))
        matrix = matrix * [rng.choice([-1, 1]), 1]
    if rng.random() < settings.turn:
        angle = np.radians(rng.uniform(-1, 1) * settings.max_degrees)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix = matrix @ turn * [rng.choice([-1, 1]), 1]
    span = rng.uniform(0.65, 1, 2) if rng.random() < settings.zoom else np.ones(2)
    centre = 0.5 + rng.uniform(-0.5, 0.5, 2) * (1 - span)
    bumps = rng.standard_normal((20, 20, 2), np.float32) if rng.random() < settings.elastic else None

    def moved(picture: np.ndarray, interpolation: int) -> np.ndarray:
        size = np.array(picture.shape[1::-1])
        linear = matrix.T * (span * size)[:, None] / size  # from a pixel of the result to one of the picture
        shift = centre * size - 0.5 - linear @ (size - 1) / 2
        picture = cv2.warpAffine(
            picture, np.c_[linear, shift], size.tolist(), flags=interpolation | cv2.WARP_INVERSE_MAP
        )
        if bumps is None:
            return picture
        # Bumps of sigma 10 px that move 1.5 px, at 512 px.
        offsets = cv2.resize(bumps, size.tolist(), interpolation=cv2.INTER_CUBIC) * (1.5 * size / 512)
        x, y = cv2.split((np.dstack(np.meshgrid(*map(np.arange, size))) + offsets).astype(np.float32))
        return cv2.remap(picture, x, y, interpolation)

    return moved(frame, cv2.INTER_LINEAR), None if mask is None else moved(mask, cv2.INTER_NEAREST)


def _relight(frame: np.ndarray, settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    image = frame
    if rng.random() < settings.jitter:
        mean = np.mean(cv2.mean(frame)[:3])
        image = _curve(image, ((_LEVELS - mean) * rng.uniform(0.8, 1.2) + mean) * rng.uniform(0.85, 1.15))
    if rng.random() < settings.colour:
        saturation, gains = rng.uniform(0.6, 1.2), rng.uniform(0.94, 1.06, (3, 1)) * rng.uniform(0.75, 1.05)
        image = cv2.transform(image, (saturation * np.eye(3) + (1 - saturation) * _LUMA) * gains)
    if rng.random() < settings.cast:
        image = _curve(image, 255 * (_LEVELS / 255) ** rng.uniform(0.7, 1.3))
        image = cv2.transform(image, np.diag([rng.uniform(0.85, 1), rng.uniform(0.9, 1.15), rng.uniform(0.85, 1.2)]))
    if rng.random() < settings.sharpen:
        amount = rng.uniform(0.3, 1.2)
        image = cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), frame.shape[0] / 400), -amount, 0)
    if rng.random() < settings.noise:
        noise = rng.standard_normal(image.shape, np.float32) * (255 * settings.noise_variance**0.5)
        image = cv2.add(image, noise, dtype=cv2.CV_8U)
    lit = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) > 12  # a border stays black
    return cv2.copyTo(image, lit.view(np.uint8), frame.copy())


def _curve(frame: np.ndarray, values: np.ndarray) -> np.ndarray:
    return cv2.LUT(frame, values.clip(0, 255).round().astype(np.uint8))


def _record(frame: np.ndarray, settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """Returns the frame as a recorder might spoil it."""
    if rng.random() < settings.interlace:
        frame = frame.copy()
        frame[1::2] = np.roll(frame[1::2], int(rng.uniform(-0.008, 0.008) * frame.shape[1]), 1)
    if rng.random() < settings.dim:
        frame = _curve(frame, _LEVELS * rng.uniform(0.25, 0.7))
    if rng.random() < settings.range_error:
        frame = _curve(frame, 16 + _LEVELS * 219 / 255 if rng.random() < 0.5 else (_LEVELS - 16) * 255 / 219)
    if rng.random() < settings.low_resolution and (scale := rng.uniform(240, 400) / frame.shape[0]) < 1:
        frame = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return h264(frame, int(rng.integers(20, 35)), "veryfast") if rng.random() < settings.video else frame


def _soften(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the frame a little blurred and compressed, as a video capture is."""
    frame = cv2.GaussianBlur(frame, (0, 0), rng.uniform(0.3, 1.2) * max(frame.shape[1] / 512, 1))
    packed = cv2.imencode(".jpg", frame[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 95))])[1]
    return np.asarray(cv2.imdecode(packed, cv2.IMREAD_COLOR_RGB))


def add_furniture(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the frame with burnt-in text, and half the time an inset in a corner."""
    frame = frame.copy()
    height, width = frame.shape[:2]
    if rng.random() < 0.5:
        w, h = (rng.uniform(0.18, 0.36, 2) * [width, height]).astype(int)
        left, top = rng.choice([0, width - w]), rng.choice([0, height - h])
        colours = [(20, 165, 135), (0, 0, 0), np.full(3, rng.integers(256)), rng.integers(0, 256, 3)]
        frame[top : top + h, left : left + w] = colours[rng.choice(4, p=[0.45, 0.4, 0.1, 0.05])]
    scale = rng.uniform(0.25, 0.5) * width / 256
    left, top = int(rng.uniform(0, 0.7) ** 2 * width), int(rng.uniform(0.05, 0.9) * height)
    colour = [(255, 255, 255), (225, 225, 225), (255, 255, 0), (0, 255, 0)][rng.choice(4, p=[0.5, 0.3, 0.1, 0.1])]
    for line in range(int(rng.integers(1, 6))):
        text = "".join(rng.choice(list(string.ascii_uppercase + string.digits * 2 + " /:"), rng.integers(4, 18)))
        origin = (left, top + int(line * 36 * scale))
        cv2.putText(frame, text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, colour, 1, cv2.LINE_AA)
    return frame
