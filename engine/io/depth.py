"""16-bit samples to 8 bits, where nothing says how many of the 16 are used."""

import numpy as np

_DEPTHS = (8, 10, 12, 14, 16)


def to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Scales uint16 samples by the least usual depth that holds them all.

    Cameras store 10, 12 or 14 bits in the low end of 16, and a frame would otherwise be nearly black.
    """
    if not (samples % 257).any():  # 8 bits that were widened, however dark
        return (samples >> 8).astype(np.uint8)
    depth = next(depth for depth in _DEPTHS if int(samples.max()) < 2**depth)
    return np.rint(samples * np.float32(255 / (2**depth - 1))).astype(np.uint8)
