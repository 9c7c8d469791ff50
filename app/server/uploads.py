"""What a request carries. It is only ever bytes in memory: no part of it is taken as a path, or written to disk."""

import sys
import time
from argparse import ArgumentTypeError
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ...engine import InputError
from ...engine.frames import NamedBytes
from ...engine.io.records import ColourMatrix
from ...engine.options import Options
from ...engine.sampling import EVERY_FRAME, Every
from .. import values

FORM = "multipart/form-data"
_LONGEST_NAME = 1000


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
        try:
            return values.every(self.choices.every) if self.choices.every else EVERY_FRAME
        except ArgumentTypeError as error:
            raise InputError(f"{error}.") from None

    @property
    def options(self) -> Options:
        chosen = self.choices
        return Options(
            beams=chosen.beams,
            min_tokens=chosen.min_tokens,
            max_tokens=chosen.max_tokens,
            drafts=chosen.drafts,
            mm_per_pixel=chosen.mm_per_pixel,
            findings=values.parse_findings(chosen.findings),
            mask=self.mask,
            timeout=self.deadline and max(self.deadline - time.monotonic(), 1e-6),
        )


class _Form(MultiPartParser):
    spool_max_size = sys.maxsize  # beyond it, Starlette would write the part to disk
    ended = False

    def on_end(self) -> None:
        self.ended = True


async def read_upload(request: Request, choices: Choices) -> Upload:
    """Reads a request's body, whether it is the file itself or a form."""
    (upload,) = await read_uploads(request, choices, 1, named=False)
    return upload


async def read_uploads(request: Request, choices: Choices, most: int, named: bool = True) -> list[Upload]:
    """Reads a body of up to `most` files. With `named`, each keeps the name that the form gives it."""

    def content(data: bytes, name: str | None) -> bytes:
        return NamedBytes.of((name or "upload")[-_LONGEST_NAME:], data) if named else data

    if not request.headers.get("content-type", "").lower().startswith(FORM):
        return [Upload(content(await request.body(), None), None, choices)]
    parser = _Form(request.headers, request.stream(), max_files=most + 1, max_fields=2, max_part_size=10_000)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"The form cannot be read: {error.message.lower()}") from None
    if not parser.ended:
        raise HTTPException(400, "The form is truncated.")
    files = [file for file in form.getlist("file") if isinstance(file, UploadFile)]
    mask, findings = form.get("mask"), form.get("findings", choices.findings)
    known = len(form.multi_items()) == len(files) + len(form.keys() & {"mask", "findings"})
    if not (known and 0 < len(files) <= most and isinstance(findings, str)) or isinstance(mask, str):
        wanted = "one file" if most == 1 else f"up to {most:,} files"
        raise InputError(f"A form holds {wanted} named `file`, and may add a file `mask` and a text `findings`.")
    choices = choices.model_copy(update={"findings": findings})
    mask_file = content(await mask.read(), mask.filename) if mask else None
    uploads = []
    for file in files:
        uploads.append(Upload(content(await file.read(), file.filename), mask_file, choices))
        await file.close()
    return uploads
