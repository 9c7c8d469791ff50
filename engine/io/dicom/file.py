"""A DICOM file's header, and the way to each of its frames."""

import io
import logging
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels import as_pixel_options, get_decoder
from pydicom.tag import BaseTag

from ...errors import InputError
from ...sampling import Cursor, check_count
from ..bugs import is_damage
from ..records import ColourMatrix, Contents, Decoded, check_size
from .attributes import PATIENT, attribute, digest, integer, number
from .codecs import SYNTAXES, decode
from .colour import Colours
from .fragments import Joined, split_frames
from .geometry import frame_times, pixel_aspect, pullback, scales

MAX_INFLATED = 512_000_000  # bytes: a deflated file cannot be read frame by frame
_FLOAT_PIXEL_DATA, _PIXEL_DATA = (0x7FE00008, 0x7FE00009), 0x7FE00010
STUDY = ("StudyInstanceUID", "StudyDate", "StudyID", "AccessionNumber")
_NOT_FRAMES = ("Segmentation", "RT Dose", "Parametric Map")  # they have pixels, but are results


@contextmanager
def without_header_values() -> Iterator[None]:
    """Keeps header values out of messages: pydicom quotes them in its warnings, its log and its exceptions.

    The first two are switched off for the process, since neither can be for one thread. An exception becomes an
    `InputError`, unless it is the system's or a bug of ours.
    """
    warnings.filterwarnings("ignore", module=r"pydicom\b")
    logging.getLogger("pydicom").propagate = False
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise
        raise InputError("its DICOM data is truncated, damaged or incomplete") from None


class DicomFile:
    def __init__(self, file: BinaryIO) -> None:
        self._pixel_data: tuple[str | None, int] | None = None  # its VR and length
        with without_header_values():
            read_preamble(file, force=True)
            meta = FileMetaDataset(read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2))
            self.syntax = uid.UID(meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian)
            if self.syntax == uid.DeflatedExplicitVRLittleEndian:
                file = _inflated(file)
            implicit, little = self.syntax == uid.ImplicitVRLittleEndian, self.syntax != uid.ExplicitVRBigEndian
            self.header = read_dataset(file, implicit, little, stop_when=self._at_pixels)
            meta.TransferSyntaxUID = self.syntax
            self.header.file_meta = meta
            stated = attribute(self.header, "SOPClassUID") or attribute(meta, "MediaStorageSOPClassUID")
            self.sop_class = uid.UID(str(stated or ""))
            self.count = int(number(self.header, "NumberOfFrames") or 1)
            check_count(self.count)
            self._file, self._start = file, file.tell()

    def _at_pixels(self, tag: BaseTag, vr: str | None, length: int) -> bool:
        if tag == _PIXEL_DATA:
            self._pixel_data = vr, length
        return tag in (*_FLOAT_PIXEL_DATA, _PIXEL_DATA)

    @property
    def is_image(self) -> bool:
        """An image that has lost its pixels is still one, so that it is reported and not passed over."""
        name = self.sop_class.name
        if any(word in name for word in _NOT_FRAMES):
            return False
        return self._pixel_data is not None or "Rows" in self.header or "Image Storage" in name or not name

    def contents(self) -> Contents:
        """Returns the frame count, timing and series that the header states."""
        if not self.is_image:
            return Contents("dicom", 0)
        with without_header_values():
            times = frame_times(self.header, self.count)
            return Contents(
                "dicom",
                self.count,
                times[-1] if times else None,
                # Anonymisers remove or reuse UIDs, so a series' own does not tell two patients apart.
                series=digest(self.header, *PATIENT, *self._study(), "SeriesInstanceUID"),
                number=int(number(self.header, "InstanceNumber") or 0),
                pullback=pullback(self.header, times),
                patient=digest(self.header, *PATIENT),
                instance=digest(self.header, *PATIENT, *STUDY, "SeriesInstanceUID", "SOPInstanceUID"),
            )

    def _study(self) -> tuple[str, ...]:
        """Returns the attributes that tell the file's study: its UID, or what stands for one that was removed."""
        return STUDY[:1] if attribute(self.header, STUDY[0]) else STUDY

    def frames(self, cursor: Cursor, matrix: ColourMatrix | None) -> Iterator[Decoded]:
        """Decodes the frames that `cursor` selects."""
        if not self.is_image:
            raise InputError("it is a DICOM object but not an image")
        if self._pixel_data is None:
            raise InputError("its pixel data is missing, or is not of whole numbers")
        vr, length = self._pixel_data
        cursor.fit_to(self.count)
        with without_header_values():
            check_size(integer(self.header, "Columns"), integer(self.header, "Rows"))
            self._file.seek(self._start + (12 if vr else 8))  # past the element's tag, VR and length
            times = frame_times(self.header, self.count)
            if self.syntax in uid.MPEGTransferSyntaxes:
                from ..video import video_frames

                frames = video_frames(io.BufferedReader(Joined(self._file)), cursor, matrix, times)
            elif self.syntax in uid.UncompressedTransferSyntaxes:
                frames = self._native(cursor, times, vr, length)
            elif self.syntax in SYNTAXES:
                frames = self._compressed(cursor, times)
            else:
                name = self.syntax.name if self.syntax.keyword else "a private one"
                raise InputError(f"its compression ({name}) is not supported; export it uncompressed")
            for frame in frames:
                known = scales(self.header, frame.index)
                yield replace(frame, scales=known, pixel_aspect=pixel_aspect(self.header, known) or frame.pixel_aspect)
        if cursor.index not in (self.count, cursor.stop) and cursor.only is None:
            raise InputError(f"its header gives {self.count:,} as its frame count, but it holds {cursor.index:,}")

    def _native(self, cursor: Cursor, times: list[float], vr: str | None, length: int) -> Iterator[Decoded]:
        header, start = self.header, self._file.tell()
        samples = 2 if header.PhotometricInterpretation in ("YBR_FULL_422", "YBR_PARTIAL_422") else None
        bits_per_pixel = (samples or integer(header, "SamplesPerPixel")) * integer(header, "BitsAllocated")
        bits = header.Rows * header.Columns * bits_per_pixel
        stored = min(length, self._file.seek(0, io.SEEK_END) - start)
        held = 8 * stored // bits
        options = self._options(number_of_frames=held, pixel_keyword="PixelData", pixel_vr=vr or "OW")
        if samples:  # both are laid out alike, and pydicom unpacks only this one
            options["photometric_interpretation"] = "YBR_FULL_422"
        colours, decoder = Colours(header), get_decoder(self.syntax)
        for index, time_s, _ in cursor.pick((_at(times, index), None) for index in range(held)):
            self._file.seek(start)
            pixels, _ = decoder.as_array(self._file, index=index, raw=True, **options)
            yield Decoded(index, colours.rgb(pixels, header.PhotometricInterpretation, index), time_s)

    def _compressed(self, cursor: Cursor, times: list[float]) -> Iterator[Decoded]:
        colours, options = Colours(self.header), self._options(number_of_frames=1)
        streams = enumerate(split_frames(self._file, self.syntax))
        for index, time_s, stream in cursor.pick((_at(times, index), stream) for index, stream in streams):
            pixels: np.ndarray | None
            try:
                pixels = colours.rgb(*decode(stream, self.syntax, options), index)
            except Exception as error:
                if not is_damage(error):
                    raise
                pixels = None
            yield Decoded(index, pixels, time_s)

    def _options(self, **changes: Any) -> dict[str, Any]:
        options = {"planar_configuration": 0} | as_pixel_options(self.header, **changes)
        options.pop("extended_offsets", None)
        return options


def _at(times: list[float], index: int) -> float | None:
    return times[index] if index < len(times) else None


def _inflated(file: BinaryIO) -> BinaryIO:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    data = inflater.decompress(file.read(MAX_INFLATED), MAX_INFLATED)
    if len(data) == MAX_INFLATED:
        raise InputError(f"a deflated DICOM file holds up to {MAX_INFLATED:,} bytes; export it uncompressed")
    return io.BytesIO(data)
