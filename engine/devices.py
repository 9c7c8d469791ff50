"""A device's name to a back end."""

from .backend import Backend
from .bundle import Bundle
from .errors import DeviceError, InputError
from .ort import OrtBackend


def open_backend(bundle: Bundle, device: str, threads: int | None) -> Backend:
    if threads is not None and not 1 <= threads <= 256:
        raise InputError(f"threads must be from 1 to 256, not {threads}.")
    if device not in ("auto", "cpu"):
        raise DeviceError(f"The device `{device}` cannot be used; choose auto or cpu.")
    return OrtBackend(bundle, threads)
