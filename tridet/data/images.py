"""Image files to RGB pixels, however a camera or an editor saved them."""

from __future__ import annotations

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageFile, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from tridet.data.errors import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, DataError, StrPath
from tridet.data.pixels import DeepValues, PixelRange, rgb_of, rgb_of_deep, strips

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
UNDECODABLE_SUFFIXES = frozenset(
    {".heic", ".heif", ".jxl", ".jp2", ".dcm", ".exr", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")  # none of which starts another program
_JPEG_BLOCK = 16  # pixels a side, at most
_JPEG_END = b"\xff\xd9"
_ENDINGS = {"JPEG": _JPEG_END, "MPO": _JPEG_END, "GIF": b";", "PNG": b"IEND\xaeB`\x82"}
_DEEP_RAW_MODE = re.compile("RGB[AX]?;16[BLN]")
_TIFF_AUXILIARY = 0b101  # the bits of NewSubfileType that mark an overview or a mask, which is no page

# By EXIF orientation. From 5 on, height and width trade places.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Header(NamedTuple):
    stored: tuple[int, int]  # height and width of the pixels in the file
    orientation: int
    is_animation: bool  # of which only the first frame is read

    @property
    def upright(self) -> tuple[int, int]:
        return self.stored[::-1] if self.orientation >= 5 else self.stored


def check_size(size: tuple[int, int], what: str) -> None:
    height, width = size
    if height * width == 0:
        raise DataError(f"{what} has no pixels")
    if height * width > MAX_IMAGE_PIXELS or max(size) > MAX_IMAGE_SIDE:
        raise DataError(
            f"{what} is {width}x{height} pixels; the limits are {MAX_IMAGE_PIXELS:,} pixels "
            f"and {MAX_IMAGE_SIDE:,} a side: save it in parts, or scale it down"
        )


def read_header(path: StrPath) -> Header:
    """An image's size and orientation, without decoding it."""
    with _opened(path) as image:
        return _header(image)


def readable_size(path: StrPath) -> tuple[int, int] | None:
    """The upright height and width, or None for a faulty image, which `check_images` reports with all the others."""
    with suppress(DataError):
        return read_header(path).upright
    return None


def checked_header(path: StrPath, always_decode: bool = False) -> tuple[Header, bool]:
    """The header of an image that can be read, and whether it lacks its last bytes.

    A file that ends as its format should is taken to be whole, and is not decoded.
    """
    with _opened(path) as image:
        header = _header(image)
        if not always_decode and (ending := _ENDINGS.get(image.format or "")):
            with open(path, "rb") as file:
                file.seek(-len(ending), os.SEEK_END)
                if file.read() == ending:
                    return header, False
        image.draft("RGB", (1, 1))
        loaded = _loaded(image, path)
        rgb_of(loaded)
        return header, loaded is not image


def read_image(path: StrPath, pixel_range: PixelRange = "bit_depth") -> Tensor:
    """An image file as upright RGB: uint8, [3, H, W]. `pixel_range` has the 16-bit values that become 0 and 255."""
    return torch.from_numpy(pixels_of(decode(path, pixel_range=pixel_range))).permute(2, 0, 1)


def pixels_of(image: Image.Image) -> NDArray[np.uint8]:
    """An RGB image as [H, W, 3]. It is copied in strips, since `np.array` holds two more copies of it on the way."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for rows in strips(image.height, image.width):
        pixels[rows] = np.asarray(image.crop((0, rows.start, image.width, rows.stop)))
    return pixels


def read_deep_values(path: StrPath) -> DeepValues | None:
    """The values of an image file of more than 8 bits, or None for any other."""
    with _opened(path) as image:
        return _deep_values(image)


def decode(
    path: StrPath,
    labelled: tuple[int, int] | None = None,
    wanted: tuple[int, int] | None = None,
    pixel_range: PixelRange = "bit_depth",
) -> Image.Image:
    """Upright RGB, unless the `labelled` height and width show that the labels were drawn on the stored pixels.

    A JPEG is decoded at a half, a quarter or an eighth of its size if that is still as large as `wanted`.
    """
    with _opened(path) as opened:
        header = _header(opened)
        as_stored = labelled == header.stored != header.upright
        orientation = 1 if as_stored else header.orientation
        if wanted is not None:
            _draft(opened, wanted if orientation >= 5 else wanted[::-1])
        values = _deep_values(opened)
        rgb = rgb_of(_loaded(opened, path)) if values is None else rgb_of_deep(values, pixel_range)
        return _turned(rgb, orientation)


def upright_rgb(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    """An open image, or its current page, as `decode` would give its file."""
    values = _deep_values(image)
    if values is None:
        values = _deep_values_of_loaded(image)
    return _turned(rgb_of(image) if values is None else rgb_of_deep(values, pixel_range), _header(image).orientation)


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _loaded(image: Image.Image, path: StrPath) -> Image.Image:
    """The decoded image. A JPEG may be cut short within its last row of blocks, or its last fiftieth."""
    try:
        image.load()
        return image
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        with open(path, "rb") as file:
            content = file.read()
        # Two different endings give pictures that differ from the cut on.
        mended, other = (_open(io.BytesIO(content + filler + _JPEG_END)) for filler in (b"", b"\xa5" * 256))
        lost = ImageChops.difference(mended, other).getbbox()
        if lost is not None and mended.height - lost[1] > max(_JPEG_BLOCK + 1, mended.height / 50):
            raise
        return mended


def _deep_values(image: Image.Image) -> DeepValues | None:
    """The values of an image of more than 8 bits. Pillow holds grey ones whole, but cuts colours as it loads them."""
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is not None:
        match image.tile[0].codec_name, image.tile[0].args:
            case "ppm" | "ppm_plain", (_, int(greatest_value)) if greatest_value > 255:
                return _deep_ppm(image, image.fp)
        if all(_DEEP_RAW_MODE.fullmatch(_arguments(tile.args)[0]) for tile in image.tile):
            values = _byte_of_each_value(image, image.fp, is_low=False).astype(np.uint16)
            values <<= 8
            values |= _byte_of_each_value(image, image.fp, is_low=True)
            return values
    return np.asarray(image) if image.mode.startswith("I") else None


def _deep_values_of_loaded(image: Image.Image) -> DeepValues | None:
    """The 16-bit colours of the file that an image was loaded from, unless its pixels were changed since."""
    path = getattr(image, "filename", "")
    if path and image.format in ("PNG", "TIFF", "PPM"):
        with suppress(DataError), _opened(path) as original:
            values = _deep_values(original)
            if values is not None and np.array_equal(np.asarray(original), np.asarray(image)):
                return values
    return None


def _arguments(of_decoder: tuple[object, ...] | str | None) -> tuple[str, *tuple[object, ...]]:
    """The arguments of one of Pillow's decoders, of which the first is the raw mode."""
    raw_mode, *others = of_decoder if isinstance(of_decoder, tuple) and of_decoder else (of_decoder,)
    return str(raw_mode), *others


def _byte_of_each_value(image: ImageFile.ImageFile, file: IO[bytes], is_low: bool) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of each 16-bit colour, and so the low one if it is told the wrong byte order."""
    file.seek(0)
    copy = _open(io.BytesIO(file.read()))
    copy.seek(image.tell())
    if is_low:
        raw_mode, *others = _arguments(copy.tile[0].args)
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        copy.tile = [
            tile._replace(args=(swapped, *_arguments(tile.args)[1:]) if others else swapped) for tile in copy.tile
        ]
    return np.asarray(copy)


def _deep_ppm(image: ImageFile.ImageFile, file: IO[bytes]) -> DeepValues:
    tile = image.tile[0]
    shape = (image.height, image.width, 3) if image.mode == "RGB" else (image.height, image.width)
    file.seek(tile.offset)
    if tile.codec_name == "ppm_plain":
        return np.array(re.sub(b"#.*", b"", file.read()).split()).astype(np.int32).reshape(shape)
    return np.frombuffer(file.read(), ">u2", int(np.prod(shape))).reshape(shape)


@contextmanager
def _opened(path: StrPath) -> Iterator[ImageFile.ImageFile]:
    try:
        with open(path, "rb") as file:
            image = _identified(file, path)
            check_size((image.height, image.width), str(path))
            check_one_page(image, str(path))
            yield image
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"the image {path} is missing") from None
    except Image.DecompressionBombError:  # Pillow's WebP and GIF readers apply its own limit
        raise DataError(f"{path} has too many pixels for its format: save it as a TIFF, a PNG or a JPEG") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's decoders raise all of these
        raise DataError(f"cannot read the image {path}: {error}") from error


class _LargeTiff(TiffImagePlugin.TiffImageFile):
    def load_prepare(self) -> None:
        """Pillow applies its limit on pixels only if it has to allocate them itself."""
        stored_size = self.tag_v2[TiffImagePlugin.IMAGEWIDTH], self.tag_v2[TiffImagePlugin.IMAGELENGTH]
        self.im = Image.new(self.mode, stored_size, None).im
        super().load_prepare()


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    """`Image.open` without its limit on pixels, which is lower than tridet's, and is the whole program's to set."""
    prefix = file.read(16)
    for name in _FORMATS:
        if name not in Image.OPEN:
            Image.init()
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader is not None and accepts is not None and accepts(prefix) is True:
            file.seek(0)
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # by which a reader declines a file
                return (_LargeTiff if name == "TIFF" else reader)(file, "")
    raise UnidentifiedImageError


def _identified(file: IO[bytes], path: StrPath) -> ImageFile.ImageFile:
    try:
        return _open(file)
    except UnidentifiedImageError:
        file.seek(0)
        tags = next(_tiff_pages(file), None) if file.read(4) in TiffImagePlugin.PREFIXES else None
    if tags is None or TiffImagePlugin.BITSPERSAMPLE not in tags:
        raise DataError(f"{path} is not an image in one of the formats {', '.join(_FORMATS)}")
    raise DataError(
        f"{path} is a TIFF with {tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)} bands of "
        f"{tags[TiffImagePlugin.BITSPERSAMPLE][0]} bits, in a layout that cannot be decoded: "
        "save one band as grey, or three as RGB, in unsigned integers of 8 or 16 bits"
    )


def _tiff_pages(file: IO[bytes]) -> Iterator[TiffImagePlugin.ImageFileDirectory_v2]:
    """The tags of each page in turn. Pillow's `n_frames` also counts overviews, and fails on masks."""
    file.seek(0)
    header = file.read(16)
    if len(header) < 16:
        return
    is_big_tiff = header[2] == 43
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_big_tiff else header[:8])
    visited = set()
    while tags.next and tags.next not in visited:
        visited.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        if not tags.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_AUXILIARY:
            yield tags


def check_one_page(image: Image.Image, what: str) -> None:
    """Refuse a TIFF of several pages, since none of them stands for the others."""
    if not (isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated):
        return
    if image.fp is None or len(list(islice(_tiff_pages(image.fp), 2))) > 1:
        raise DataError(
            f"{what} has several pages: save each as a file, "
            "or give tridet.detect a PIL.ImageSequence.Iterator over them"
        )


def is_animation(image: Image.Image) -> bool:
    """The further images of a phone's MPO are depth maps and previews, and a TIFF's are pages or overviews."""
    return image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)


def _header(image: Image.Image) -> Header:
    # Pillow turns a TIFF upright by itself, and decodes a whole PNG when asked for EXIF that its header lacks.
    tagged = image.format != "TIFF" and ("exif" in image.info or image.format == "AVIF")
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if tagged else 1
    return Header((image.height, image.width), orientation if orientation in _TO_UPRIGHT else 1, is_animation(image))


def _draft(image: Image.Image, wanted: tuple[int, int]) -> None:
    """Reduced decoding rounds the size up, which stretches the picture: allow it half a pixel of the result."""
    for factor in (8, 4, 2):
        reduced = [-(-side // factor) for side in image.size]
        stretch = max(want * (1 - side / (small * factor)) for side, small, want in zip(image.size, reduced, wanted))
        if reduced[0] >= wanted[0] and reduced[1] >= wanted[1] and stretch <= 0.5 and min(image.size) >= factor:
            image.draft("RGB", (image.width // factor, image.height // factor))
            return
