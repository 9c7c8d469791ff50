"""The runtime: frames in, captions out. It needs neither PyTorch nor a network."""

from .captioner import Captioner
from .errors import DeviceError, InputError, LesioncapError, ModelError
from .result import Result

__all__ = ["Captioner", "DeviceError", "InputError", "LesioncapError", "ModelError", "Result"]
