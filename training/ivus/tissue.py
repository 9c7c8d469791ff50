"""How strongly each part of a simulated artery echoes, in decibels against the adventitia."""

import numpy as np

from .artery import Artery, Lesion
from .polar import ANGLES, Rng, across, mix, patches, ramp


def echo_levels(rng: Rng, artery: Artery, array: bool, probe: float) -> np.ndarray:
    """Returns each sample's level after the losses along its beam. `array` is a 20 MHz catheter."""
    level = _surroundings(rng, artery)
    loss = np.zeros_like(level)  # in dB a mm
    mix(level, rng.uniform(-15, -3) + 1.5 * patches(rng, 8), ramp(-artery.past_wall, rng.uniform(0.05, 0.25)))
    for lesion in artery.lesions:
        _plaque(rng, artery, lesion, level, array)
        if lesion.shadow:
            _shadow(rng, artery, lesion, level, loss)
    _wall_layers(rng, artery, level, array)
    # A surface returns less as the beam meets it more obliquely.
    oblique = 1 - np.cos(artery.angle - ANGLES).clip(0)
    level -= rng.uniform(0, 30) * oblique * ramp(rng.uniform(0.4, 1.5) - artery.past_wall, 1.0)
    _blood(rng, artery, level, array)
    _hardware(rng, artery, level, loss, array, probe)
    loss += rng.uniform(0, 4) * (artery.past_lumen > 0) * (artery.past_wall < 0)
    return level - (loss.cumsum(1) * artery.depth[0, 1]).clip(0, rng.uniform(25, 45))


def _surroundings(rng: Rng, artery: Artery) -> np.ndarray:
    """Returns the levels of the adventitia and what lies about it."""
    out = artery.past_wall.clip(0)
    layers = rng.uniform(0.5, 3.5) * patches(rng, 26, 0.6) + rng.uniform(0.5, 4.5) * patches(rng, 6, 2)
    level = layers * ramp(out - 0.1, 1.0) + rng.uniform(0.5, 3) * patches(rng, 2, 4) + rng.uniform(0, 4)
    level -= rng.uniform(2, 13) * (1 - np.exp(-out / rng.uniform(0.4, 1.6))) + rng.uniform(0.3, 3) * out
    for _ in range(rng.poisson(1.0)):  # veins, branches and pericardium
        size = rng.uniform(0.3, 1.3)
        away = (artery.past_wall - size - rng.uniform(-0.1, 1.3)) / size
        beside = across(artery.angle, rng.uniform(0, 7), rng.uniform(0.15, 0.9))
        level -= rng.uniform(6, 22) * ramp(1 - beside**2 - away**2, 0.9)
    return level


def _plaque(rng: Rng, artery: Artery, lesion: Lesion, level: np.ndarray, array: bool) -> None:
    place, deep = lesion.across(artery.angle), artery.past_lumen
    wall = ramp(-artery.past_wall - 0.02, rng.uniform(0.06, 0.2))
    body = wall if artery.diffuse and lesion.kind in ("fibrous", "lipid") else wall * ramp(1 - np.abs(place), 0.3)
    grain = patches(rng, 20, 1.5)
    if lesion.kind == "mixed":
        swirl = np.sin(rng.uniform(4, 7) * place + rng.uniform(0, 7)) + 0.6 * grain
        mix(level, rng.uniform(-17, -13) + rng.uniform(16, 21) * ramp(swirl, 0.7), body)
    else:
        tone = {"fibrous": (-8, -2.5), "lipid": (-18, -10.5), "calcified": (-7, 0) if lesion.shadow else (3, 7)}
        fading = rng.uniform(-5, 5) * (0.4 - deep.clip(0, 1.4))
        uneven = rng.uniform(0.3, 2) * grain + rng.uniform(0, 2.5) * patches(rng, 4, 2)
        mix(level, rng.uniform(*tone[lesion.kind]) + uneven + fading, body)
    if lesion.kind == "lipid" and rng.random() < (0.3 if array else 0.9):  # its fibrous cap
        cap = ramp(rng.uniform(0.06, 0.2) - deep, 0.08) * (0.7 + 0.4 * patches(rng, 2, 4)).clip(0, 1)
        mix(level, rng.uniform(-13, -2), body * cap)
    if rng.random() < 0.2:  # a speck of calcium, too small to cast a shadow
        speck = ramp(1 - np.abs(place - rng.uniform(-0.6, 0.6)) / rng.uniform(0.03, 0.12), 0.5)
        mix(level, rng.uniform(2, 9), wall * speck * ramp(0.09 - np.abs(deep - rng.uniform(0.05, 0.4)), 0.06))


def _shadow(rng: Rng, artery: Artery, lesion: Lesion, level: np.ndarray, loss: np.ndarray) -> None:
    place, deep, wall = lesion.across(artery.angle), artery.past_lumen, ramp(-artery.past_wall - 0.04, 0.1)
    if lesion.kind == "mixed":  # calcium to one side, and soft tissue beside it
        span, middle = rng.uniform(0.15, 0.3), rng.choice([-1, 1]) * rng.uniform(0.1, 0.32)
    else:
        span, middle = rng.uniform(0.35, 0.9), rng.uniform(-0.1, 0.1)
    sector = ramp(span - np.abs(place - middle), rng.uniform(0.06, 0.4 * span + 0.05))
    if lesion.kind not in ("calcified", "mixed"):
        loss += sector * ramp(deep - rng.uniform(0.2, 0.55), 0.2) * ramp(0.2 - artery.past_wall, 0.2) * 26
        loss += sector * ramp(0.15 - np.abs(artery.past_wall), 0.1) * rng.uniform(20, 45)
        return
    # A sheet of calcium reflects nearly all of the beam.
    under, thick = rng.uniform(0, 0.4) * rng.random() + 0.04 * patches(rng, 20, 1.5), rng.uniform(0.14, 0.36)
    sheet = sector * wall * ramp(deep - under, 0.06) * ramp(under + thick - deep, 0.08)
    mix(level, rng.uniform(3, 11) + rng.uniform(0, 3) * patches(rng, 4, 6), sheet)
    length = rng.uniform(0.3, 1.2)  # over which the echoes fade
    behind = ramp(deep - under - 0.7 * thick, 0.05) * ramp(under + 0.7 * thick + length - deep, 0.05)
    loss += sector * behind * (rng.uniform(20, 42) / length)
    if rng.random() < 0.4:  # its reverberation, at twice its depth
        depth = artery.depth[0, np.argmax(deep > under, 1)][:, None]
        level += rng.uniform(6, 16) * sheet.max(1, keepdims=True) * ramp(0.06 - np.abs(artery.depth - 2 * depth), 0.08)


def _wall_layers(rng: Rng, artery: Artery, level: np.ndarray, array: bool) -> None:
    """Adds the dark media under the outer contour, and the intima's bright edge, both of which come and go."""
    media = ramp(artery.past_wall + rng.uniform(0.07, 0.24), 0.07) * ramp(-artery.past_wall, 0.06)
    strength = (rng.uniform(0.05, 0.7) if array else rng.uniform(0.3, 1.1)) + 0.25 * patches(rng, 2, 4)
    if array:  # it cannot part a thin intima from the media
        media *= ramp(artery.past_lumen - 0.07, 0.05)
    mix(level, np.minimum(level, rng.uniform(-22, -10)), media * strength.clip(0, 1))
    width = rng.uniform(0.03, 0.09) if array else rng.uniform(0.02, 0.07)
    gleam = (rng.uniform(-5 if array else 1, 6 if array else 9) + rng.uniform(1, 6) * patches(rng, 2, 5)).clip(0)
    level += gleam * np.exp(-(((artery.past_lumen - width) / width) ** 2))


def _blood(rng: Rng, artery: Artery, level: np.ndarray, array: bool) -> None:
    """Fills the lumen. At 40 MHz and above, slow blood is as bright as plaque."""
    if array:
        tone = rng.uniform(-36, -21)
    elif rng.random() < 0.3:
        tone = rng.uniform(-26, -15)
    else:
        wall = level[(artery.past_lumen > 0) & (artery.past_wall < 0)]
        tone = min(float(np.median(wall)) - rng.uniform(-1, 8), -6) if wall.size else -12
    side = np.cos(ANGLES + rng.uniform(0, 7)) * ramp(artery.depth - 0.6, 1.0)
    blood = tone + rng.uniform(0, 3 if array else 2) * patches(rng, 7, 1.3) + rng.uniform(0, 4) * side
    share = ramp(-artery.past_lumen, rng.uniform(0.04, 0.2 if array else 0.1))
    if array:  # side lobes spread the wall's echoes into the blood beside it
        blood += rng.uniform(0, 9) * np.exp(artery.past_lumen.clip(None, 0) / rng.uniform(0.05, 0.15))
    if artery.branch:
        away = artery.past_wall.clip(0) / rng.uniform(0.5, 3)
        share = np.maximum(share, ramp(1 - across(artery.angle, *artery.branch) ** 2 - away**2, 0.6))
        blood += rng.uniform(0, 12 if array else 0) * ramp(artery.past_wall, 1.0)  # the beam takes in its wall
    mix(level, blood, share)


def _hardware(rng: Rng, artery: Artery, level: np.ndarray, loss: np.ndarray, array: bool, probe: float) -> None:
    """Adds a guide wire with its shadow and its echoes, and now and then a stent's struts."""
    if rng.random() < (0.05 if array else 0.8):
        beams = ramp(1 - np.abs(across(ANGLES, rng.uniform(0, 7), rng.uniform(0.08, 0.34))), rng.uniform(0.5, 1.4))
        at = probe + rng.uniform(0, 0.4)
        for echo in range(rng.integers(0, 5)):  # with none, it lies under the blanked centre
            ridge = ramp(0.06 - np.abs(artery.depth - at - 0.17 * echo), 0.05)
            mix(level, rng.uniform(4, 12), beams**3 * ridge)
        length = rng.uniform(0.3, 1.2)
        loss += (
            beams
            * ramp(length / 2 - np.abs(artery.depth - at - 0.07 - length / 2), 0.05)
            * (rng.uniform(8, 32) / length)
        )
    if rng.random() < 0.07:
        struts = np.cos(rng.integers(7, 14) * artery.angle + patches(rng, 2, 3)) - 0.75
        mix(level, 10, ramp(struts, 0.2) * ramp(0.07 - np.abs(artery.past_lumen - rng.uniform(0, 0.2)), 0.05))
