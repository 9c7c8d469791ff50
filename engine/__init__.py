"""The runtime: frames in, captions out. It needs neither PyTorch nor a network."""

from .captioner import Captioner
from .errors import Cancelled, DeviceError, InputError, LesioncapError, ModelError, TimedOut
from .frames import Frame
from .io.buffers import PixelBuffer
from .result import Result, Token

__all__ = [
    "Cancelled",
    "Captioner",
    "DeviceError",
    "Frame",
    "InputError",
    "LesioncapError",
    "ModelError",
    "PixelBuffer",
    "Result",
    "TimedOut",
    "Token",
]
