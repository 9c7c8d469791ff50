"""Image files, PIL images and arrays to upright 8-bit RGB arrays."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import IO, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..errors import InputError
from ..sampling import Cursor
from .bugs import is_damage
from .depth import to_8_bits
from .metadata import orientation, stored_aspect, with_less_metadata
from .records import Contents, Decoded, check_size

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
# For each EXIF orientation: whether to transpose the stored pixels, and then the steps down and across them.
_UPRIGHT = {
    **{1: (False, 1, 1), 2: (False, 1, -1), 3: (False, -1, -1), 4: (False, -1, 1)},
    **{5: (True, 1, 1), 6: (True, 1, -1), 7: (True, -1, -1), 8: (True, -1, 1)},
}
_CALLERS_IMAGE = threading.Lock()  # Pillow decodes on first use, and two threads may be given one image, such as a mask
if hasattr(os, "register_at_fork"):  # or a child could inherit the lock of a thread that it does not have
    os.register_at_fork(
        before=_CALLERS_IMAGE.acquire, after_in_parent=_CALLERS_IMAGE.release, after_in_child=_CALLERS_IMAGE.release
    )


def open_image(file: BinaryIO) -> Image.Image:
    """Reads an image file's header. Where Pillow stumbles over the metadata, it gets a copy with less."""
    try:
        return Image.open(file, formats=FORMATS)
    except Exception:
        for copy in with_less_metadata(_all_bytes(file)):
            with suppress(Exception):
                return Image.open(copy, formats=FORMATS)
        raise


def image_contents(file: BinaryIO) -> Contents:
    """Reads an image file's header, and returns its number of pages."""
    return Contents("image", _pages(open_image(file)))


def image_frames(file: BinaryIO, cursor: Cursor) -> Iterator[Decoded]:
    """Decodes the pages of an image file that `cursor` selects."""
    image, data = open_image(file), cache(partial(_all_bytes, file))
    pages = _pages(image)
    cursor.fit_to(pages)
    for index, _, page in cursor.pick((None, page) for page in range(pages)):
        pixels, aspect = None, 1.0
        try:
            image.seek(page)
            pixels, aspect = _upright(image, data)
        except Exception as error:
            if not is_damage(error):
                raise
            if pages == 1:  # a PNG's metadata may follow its pixels
                pixels, aspect = _without_metadata(data(), error)
        yield Decoded(index, pixels, pixel_aspect=aspect)


def pil_frame(image: Image.Image) -> Decoded:
    """Returns a PIL image of any mode as a frame, turned upright by its EXIF orientation."""
    with _CALLERS_IMAGE:
        pixels, aspect = _upright(image, lambda: _all_bytes(image.fp))  # type: ignore[attr-defined]
    return Decoded(0, pixels, pixel_aspect=aspect)


def _all_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _pages(image: Image.Image) -> int:
    """Returns the number of pages. A TIFF's page whose directory is damaged counts, and is the last."""
    if image.format != "TIFF":  # the further pictures of a camera's JPEG (MPO) are previews, not frames
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    pages = 1
    try:
        while True:
            image.seek(pages)
            pages += 1
    except Exception as error:
        return pages if isinstance(error, EOFError) else pages + 1


def _without_metadata(data: bytes, failure: Exception) -> tuple[np.ndarray, float]:
    for copy in with_less_metadata(data):
        with suppress(Exception):
            return _upright(Image.open(copy, formats=FORMATS), copy.getvalue)
    raise failure


def _upright(image: Image.Image, data: Callable[[], bytes]) -> tuple[np.ndarray, float]:
    """Returns uint8 (height, width, 3), and a pixel's width over its height. `data` gives the file's bytes."""
    check_size(*image.size)
    aspect = stored_aspect(image)
    stated = orientation(image) if image.format == "TIFF" else None  # Pillow turns a TIFF itself, and then forgets
    samples = _deep_colour(image, data)
    if samples is None:
        samples, turn = _samples(image), orientation(image)
    else:
        turn = stated or orientation(image)
    transposed, down, across = _UPRIGHT[turn]
    pixels = array_to_rgb((samples.swapaxes(0, 1) if transposed else samples)[::down, ::across], False)
    return pixels, 1 / aspect if _UPRIGHT[stated or turn][0] else aspect


def _samples(image: Image.Image) -> np.ndarray:
    image.load()
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)
    if image.mode in ("I", "F"):  # `convert` would clip these to white
        grey = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        return grey / (float(grey.max()) or 1.0)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _deep_colour(image: Image.Image, data: Callable[[], bytes]) -> np.ndarray | None:
    """Returns the samples of 16-bit colour that is not loaded yet, of which Pillow would keep only the high bytes."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.mode not in ("RGB", "RGBA"):
        return None
    tags = getattr(image, "tag_v2", {})
    deep_png = image.format == "PNG" and ";16" in tiles[0].args and not image.tell()
    if not (deep_png or 16 in tags.get(ExifTags.Base.BitsPerSample, ())):
        return None
    import imagecodecs

    if deep_png:
        samples = imagecodecs.png_decode(data())
        return samples[..., [0, 0, 0, 1]] if samples.shape[2] == 2 else samples
    samples = imagecodecs.tiff_decode(data(), image.tell())
    samples = np.moveaxis(samples, 0, 2) if tags.get(ExifTags.Base.PlanarConfiguration) == 2 else samples
    return samples[..., : len(image.mode)]


def check_shape(shape: tuple[int, ...]) -> None:
    """Raises `InputError` unless `shape` is that of a grey, RGB or RGBA frame within the size limit."""
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"An array must be (height, width, 1, 3 or 4 channels), not {shape}.")
    check_size(shape[1], shape[0])


def array_to_rgb(array: np.ndarray, bgr: bool) -> np.ndarray:
    """Returns a grey, RGB or RGBA array as uint8 (height, width, 3). `bgr` says that it is in OpenCV's order."""
    check_shape(array.shape)
    array = np.atleast_3d(array)
    if array.dtype.kind == "u" and array.itemsize == 2:  # an opaque alpha has more bits than the colours may
        array = np.dstack([to_8_bits(part) for part in (array[..., :3], array[..., 3:]) if part.size])
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    elif array.dtype != np.uint8:
        raise InputError(f"An array must be uint8, uint16 or floats from 0 to 1; rescale this {array.dtype} one.")
    array = np.ascontiguousarray(array)
    if array.shape[2] == 1:
        return cv2.cvtColor(array, cv2.COLOR_GRAY2RGB)
    if array.shape[2] == 4:
        array = _without_alpha(array)
    return cv2.cvtColor(array, cv2.COLOR_BGR2RGB) if bgr else array


def _without_alpha(array: np.ndarray) -> np.ndarray:
    """Lays a frame over black, as a scope's border is. An alpha of one value is padding, which capture cards zero."""
    lowest, highest, *_ = cv2.minMaxLoc(cv2.extractChannel(array, 3))
    return cv2.cvtColor(array if lowest == highest else cv2.cvtColor(array, cv2.COLOR_RGBA2mRGBA), cv2.COLOR_RGBA2RGB)
