"""What a request carries. It is only ever bytes in memory: no part of it is taken as a path, or written to disk."""

import sys
import time
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ...engine import InputError
from ...engine.io.records import ColourMatrix
from ...engine.options import Options
from ...engine.sampling import EVERY_FRAME, Every
from .. import values

FORM = "multipart/form-data"

T = TypeVar("T")


class Choices(BaseModel):
    model_config = ConfigDict(extra="forbid")

    beams: int | None = Field(None, description="1 is greedy search")
    min_tokens: int = 0
    max_tokens: int | None = None
    drafts: bool = True
    mm_per_pixel: float | None = Field(None, ge=1e-6, le=1000, description="The scale, in place of the file's own")
    every: str = Field("", max_length=20, description="One frame in N, or one every N seconds, as `0.5s`")
    colour_matrix: ColourMatrix | None = Field(None, description="A video's YUV matrix, in place of its own")
    findings: str = Field("", max_length=500, description="For a dual-branch model, as `bleeding=yes,mes=2`")


@dataclass(frozen=True)
class Upload:
    file: bytes | np.ndarray
    mask: bytes | None
    choices: Choices
    deadline: float | None = None  # the client's own, on the monotonic clock

    @property
    def every(self) -> Every:
        return _parsed(values.every, self.choices.every) if self.choices.every else EVERY_FRAME

    @property
    def options(self) -> Options:
        chosen = self.choices
        pairs = [_parsed(values.finding, pair) for pair in chosen.findings.split(",") if pair.strip()]
        if len(dict(pairs)) < len(pairs):
            raise InputError("Give each finding once.")
        return Options(
            beams=chosen.beams,
            min_tokens=chosen.min_tokens,
            max_tokens=chosen.max_tokens,
            drafts=chosen.drafts,
            mm_per_pixel=chosen.mm_per_pixel,
            findings=dict(pairs) or None,
            mask=self.mask,
            timeout=self.deadline and max(self.deadline - time.monotonic(), 1e-6),
        )


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ArgumentTypeError as error:
        raise InputError(f"{error}.") from None


class _Form(MultiPartParser):
    spool_max_size = sys.maxsize  # beyond it, Starlette would write the part to disk
    ended = False

    def on_end(self) -> None:
        self.ended = True


async def read_upload(request: Request, choices: Choices) -> Upload:
    """Reads a request's body, whether it is the file itself or a form."""
    if not request.headers.get("content-type", "").lower().startswith(FORM):
        return Upload(await request.body(), None, choices)
    parser = _Form(request.headers, request.stream(), max_files=2, max_fields=2, max_part_size=10_000)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"The form cannot be read: {error.message.lower()}") from None
    if not parser.ended:
        raise HTTPException(400, "The form is truncated.")
    file, mask, findings = form.get("file"), form.get("mask"), form.get("findings", choices.findings)
    known = len(form.multi_items()) == len(form.keys() & {"file", "mask", "findings"})
    if not (known and isinstance(file, UploadFile) and isinstance(findings, str)) or isinstance(mask, str):
        raise InputError("A form holds one file named `file`, and may add a file `mask` and a text `findings`.")
    choices = choices.model_copy(update={"findings": findings})
    return Upload(await file.read(), await mask.read() if mask else None, choices)
