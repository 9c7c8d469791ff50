"""The keyword options of `Captioner`'s methods."""

import math
import threading
import time
from numbers import Real
from typing import Any, TypedDict

from .bundle.manifest import Decoding
from .decoding.search import DecodingParams
from .errors import Cancelled, InputError, TimedOut
from .families.colitis.fields import DualOptions
from .families.ivus.fields import IvusOptions
from .frames import Frame


class CommonOptions(TypedDict, total=False):
    """What every family takes. None is the same as leaving an option out."""

    beams: int | None  # 1 is greedy search; by default, the bundle's
    min_tokens: int
    max_tokens: int | None  # by default, the model's limit
    drafts: bool  # speculative decoding, which is on by default; the caption is the same
    bgr: bool  # arrays are in OpenCV's order
    mm_per_pixel: float | None  # over any scale in the file
    timeout: float | None  # seconds for the whole call
    cancel: threading.Event | None


class Options(CommonOptions, DualOptions, IvusOptions, total=False):
    """With the options of the families that lesioncap ships."""


class Request:
    """One call's options, and whether the call should stop."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.family_options: dict[str, Any] = {
            name: value for name, value in options.items() if name not in CommonOptions.__annotations__
        }
        self.began = time.monotonic()
        self.abandoned = threading.Event()  # by the asyncio methods, when their task is cancelled
        for name in ("mm_per_pixel", "timeout"):
            value = options.get(name)
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise InputError(f"{name} must be a number above 0, not {value!r}.")

    def decoding_params(self, defaults: Decoding) -> DecodingParams:
        """The options over a bundle's defaults. One that is out of range raises `InputError`."""
        max_tokens, beams = self.options.get("max_tokens"), self.options.get("beams")
        params = DecodingParams(
            max_tokens=defaults.max_tokens if max_tokens is None else max_tokens,
            min_tokens=self.options.get("min_tokens", 0),
            beams=defaults.beams if beams is None else beams,
            length_penalty=defaults.length_penalty,
            drafts=bool(self.options.get("drafts", True)),
        )
        params.check(defaults.max_tokens)
        return params

    def with_scale(self, frame: Frame) -> Frame:
        """The frame with the call's scale in place of its own, if the call has one."""
        scale = self.options.get("mm_per_pixel")
        return frame.with_scale(float(scale)) if scale else frame

    @property
    def may_stop(self) -> bool:
        """Whether the caller gave a deadline or a cancel event."""
        return bool(self.options.get("timeout") or self.options.get("cancel"))

    def stopped(self) -> Cancelled | None:
        """The exception that the call should raise now, if any."""
        cancel, timeout = self.options.get("cancel"), self.options.get("timeout")
        if self.abandoned.is_set() or (cancel and cancel.is_set()):
            return Cancelled("The caption was cancelled.")
        if timeout and time.monotonic() - self.began > timeout:
            return TimedOut(f"The caption was not ready within {timeout:g} s.")
        return None
