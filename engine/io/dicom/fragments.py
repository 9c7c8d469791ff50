"""Encapsulated pixel data: a row of fragments, which hold compressed frames or one video."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, BinaryIO

from pydicom import uid
from pydicom.encaps import generate_fragments, parse_basic_offsets, parse_fragments

from .codecs import JPEG_XL

_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP  ")  # JPEG and JPEG-LS, JPEG 2000, JP2
_JPEG_XL_STARTS = (b"\xff\x0a", b"\x00\x00\x00\x0cJXL ")


def split_frames(file: BinaryIO, syntax: uid.UID) -> Iterator[bytes]:
    """Yields each frame's compressed bytes. They are split by their markers, since an offset table may be wrong."""
    parse_basic_offsets(file)
    parts: list[bytes] = []
    starts = _JPEG_XL_STARTS if syntax in JPEG_XL else _STARTS
    for fragment in generate_fragments(file):
        ended = parts and parts[-1].rstrip(b"\0").endswith(b"\xff\xd9") and syntax not in uid.JPEG2000TransferSyntaxes
        if parts and (ended or syntax == uid.RLELossless or fragment.startswith(starts)):
            yield b"".join(parts)
            parts = []
        parts.append(fragment)
    if parts:
        yield b"".join(parts)


class Joined(io.RawIOBase):
    """The fragments as one file, read in place."""

    def __init__(self, file: BinaryIO) -> None:
        parse_basic_offsets(file)
        self._file, self._position = file, 0
        self._offsets = [offset + 8 for offset in parse_fragments(file)[1]]  # past each one's tag and length
        self._starts = list(accumulate(map(self._length, self._offsets), initial=0))

    def _length(self, offset: int) -> int:
        self._file.seek(offset - 4)
        return int.from_bytes(self._file.read(4), "little")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._starts[-1])[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = bisect_right(self._starts, self._position) - 1
        if part >= len(self._offsets):
            return 0
        self._file.seek(self._offsets[part] + self._position - self._starts[part])
        data = self._file.read(min(len(buffer), self._starts[part + 1] - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
