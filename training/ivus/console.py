"""What a catheter and its console make of the echoes: speckle, ring-down, the grey curve, and marks on the screen."""

import cv2
import numpy as np

from ..colitis.phantom import smooth_noise
from .artery import Artery
from .polar import ANGLES, BEAMS, SAMPLES, Rng, across, blur, mix, patches, ramp, ripple

_TEXT = ("0892", "1 mm", "10:56:08", "Frame 13", "Area: 3.1mm", "Min Dia: 1.8mm", "GAIN 56", "PULLBACK 0.5")
_NEAR = np.linspace(2, 0, 48, dtype=np.float32).clip(0, 1)  # each of the first samples' share of the near field


def display(rng: Rng, level: np.ndarray, artery: Artery, array: bool, probe: float) -> np.ndarray:
    """Returns the greys of the beams, from their echo levels in decibels."""
    depth = artery.depth
    gain = rng.uniform(-3, 1) * (depth - 2) + rng.uniform(0, 1.5) * patches(rng, 5, 0.4)[:1]  # by depth
    if rng.random() < 0.25:
        gain = gain - rng.uniform(4, 14) * (depth - rng.uniform(0.55, 0.8) * depth.max()).clip(0)
    if array:  # subtracting the ring-down takes the nearest echoes with it
        gain = gain - rng.uniform(0, 10) * ramp(rng.uniform(0.6, 1.2) - depth, 0.9)
    if not array and rng.random() < 0.3:  # the vessel moves during a turn, which leaves a seam
        gain = gain + rng.normal(0, 2) * across(ANGLES, rng.uniform(0, 7), np.pi)
    floor = rng.uniform(-44, -31 if array else -26) + rng.uniform(0, 2) * depth
    amplitude = np.hypot(_amplitude(level + gain), _amplitude(floor))
    if lag := round(rng.uniform(0, 0.03 if array else 0.02) / depth[0, 1]):  # an echo lies behind its surface
        amplitude[:, lag:] = amplitude[:, :-lag].copy()
    if rng.random() < (0.55 if array else 0.25):
        amplitude = np.hypot(amplitude, _ring_down(rng, depth, probe))
    decibels = _speckle(rng, amplitude, artery, array)
    span, white = rng.uniform(28, 50), rng.uniform(0, 10)
    grey = 255 * ((decibels - white) / span + 1).clip(0, 1) ** (span / rng.uniform(14, 30))
    return _catheter(rng, grey, depth, array, probe).astype(np.float32)


def _amplitude(decibels: np.ndarray) -> np.ndarray:
    return np.exp(decibels * np.float32(np.log(10) / 20))


def _ring_down(rng: Rng, depth: np.ndarray, probe: float) -> np.ndarray:
    """Returns the amplitude of the transducer's own ringing: a halo about the catheter, over blood and wall alike."""
    thickness = rng.uniform(0.08, 0.55) * (1 + ripple(rng, ANGLES, range(1, 6), rng.uniform(0, 0.25))).clip(0.3)
    within = (depth - probe) / thickness
    level = rng.uniform(-13, 7) - rng.uniform(0, 12) * within.clip(0) + ripple(rng, ANGLES, range(1, 5), 3)
    level += rng.uniform(0, 5) * np.cos(depth * (2 * np.pi / rng.uniform(0.09, 0.3)) + rng.uniform(0, 7))
    level += rng.uniform(0, 4) * (patches(rng, 24) if rng.random() < 0.5 else patches(rng, 3, 10))  # blots or spokes
    return _amplitude(level) * ramp(1 - within, rng.uniform(0.15, 0.9))


def _speckle(rng: Rng, amplitude: np.ndarray, artery: Artery, array: bool) -> np.ndarray:
    """Returns the decibels of random scatterers of those amplitudes, under the beam's blur."""
    axial = (rng.uniform(0.026, 0.062) if array else rng.uniform(0.012, 0.034)) / artery.depth[0, 1]
    lateral = rng.uniform(1.2, 2.6) if array else rng.uniform(0.5, 1.7)
    scatterers = rng.standard_normal((BEAMS, SAMPLES, 2), np.float32)
    unit = np.float32(1.25) * blur(scatterers[:32], axial, lateral).std()
    echo = cv2.magnitude(*cv2.split(blur(scatterers * amplitude[..., None], axial, lateral))) / unit
    if array and rng.random() < 0.7:  # an array's beams are no finer near the catheter, so they span more of a turn
        near = np.s_[:, : len(_NEAR)]
        wide = blur(scatterers[near] * amplitude[near][..., None], 0.7 * axial, 2 * lateral)
        mix(echo[near], cv2.magnitude(*cv2.split(wide)) * (1.18 / unit), _NEAR)
    moving = ramp(-artery.past_lumen, 0.05)
    if not array:  # blood moves between one beam and the next, so its speckle is finer. Soft plaque's may be too
        moving = np.maximum(moving, ramp(-artery.past_wall, 0.3) * (rng.uniform(0, 1.1) + 0.25 * patches(rng, 3, 2)))
        moving = moving.clip(0, 1)
        fine = cv2.magnitude(*cv2.split(scatterers)) * np.float32(0.8) * amplitude
        mix(echo, blur(fine, 0.4, rng.uniform(0.3, 1)), moving * rng.uniform(0.3, 1))
    # Consoles average frames, which smooths moving blood most.
    contrast = rng.uniform(0.6, 1) * (1 - rng.uniform(0, 0.25 if array else 0.35) * moving)
    return 20 * (contrast * np.log10(echo + 1e-4) + (1 - contrast) * np.log10(blur(amplitude, axial, lateral)))


def _catheter(rng: Rng, grey: np.ndarray, depth: np.ndarray, array: bool, probe: float) -> np.ndarray:
    """Returns the greys with the centre blanked, and the smooth rings of a sheath."""

    def ring(at: float, width: float, peak: float) -> np.ndarray:
        return peak * np.exp(-(((depth - at) / width) ** 2)) * (1 + ripple(rng, ANGLES, range(1, 5), 0.25))

    if array and rng.random() < 0.25:
        for index in range(rng.integers(1, 4)):
            grey = np.maximum(grey, ring(probe + 0.05 + 0.13 * index, rng.uniform(0.04, 0.12), rng.uniform(50, 220)))
    covered = array or rng.random() < 0.45  # by a disc, which is coloured on some consoles
    fill = rng.choice([0, rng.uniform(0, 70), rng.uniform(0, 255)], p=[0.4, 0.45, 0.15]) if covered else 0
    grey = np.where(depth < probe * (1 if array or not covered else rng.uniform(1, 1.3)), fill, grey)
    for at in [] if covered else [probe, *(probe * rng.uniform(0.45, 1.35, rng.integers(0, 4)))]:
        grey = np.maximum(grey, ring(at, rng.uniform(0.025, 0.07), rng.uniform(80, 255)))
    return grey


def furnish(rng: Rng, frame: np.ndarray, mm_per_pixel: float) -> np.ndarray:
    """Returns a grey picture in RGB, with a console's sharpening or smoothing, its marks, text and coloured ring."""
    side, middle = len(frame), len(frame) // 2
    if rng.random() < 0.3:
        soft = cv2.GaussianBlur(frame, (0, 0), rng.uniform(0.6, 1.5))
        share = rng.uniform(-0.8, 1)
        frame = cv2.addWeighted(frame, 1 - share, soft, share, 0)
    if rng.random() < 0.15:
        frame = (frame + rng.uniform(1, 5) * smooth_noise(rng, side, frame.shape)).clip(0, 255).astype(np.uint8)
    frame = cv2.cvtColor(frame, cv2.COLOR_GRAY2RGB)
    ink = rng.integers(90, 256, 3).tolist() if rng.random() < 0.4 else [int(rng.integers(150, 256))] * 3
    if rng.random() < 0.5:
        long, wide = round(side / 320 * rng.integers(0, 4)), side // int(rng.choice([300, 400]))
        for at in (round(middle + mm / mm_per_pixel) for mm in range(-8, 9)):
            cv2.rectangle(frame, (at - wide, middle - long), (at + wide, middle + long), ink, cv2.FILLED)
            cv2.rectangle(frame, (middle - long, at - wide), (middle + long, at + wide), ink, cv2.FILLED)
    if rng.random() < 0.12:  # such as a chemogram
        width = round(side * rng.uniform(0.02, 0.05))
        for start in (0, *rng.uniform(0, 360, rng.integers(0, 5))):
            end, colour = start + (rng.uniform(10, 90) if start else 360), [*rng.integers(0, 256, 2).tolist(), 20]
            cv2.ellipse(frame, (middle, middle), (middle - width // 2,) * 2, 0, start, end, colour, width)
    for _ in range(rng.integers(1, 8) if rng.random() < 0.3 else 0):
        x, y = rng.uniform(0, 0.8), rng.uniform(0.03, 0.12) + 0.86 * rng.integers(2)
        cv2.putText(frame, str(rng.choice(_TEXT)), (int(x * side), int(y * side)), 0, side / 1000, ink, 1)
    return frame
