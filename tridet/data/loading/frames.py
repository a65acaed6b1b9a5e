"""Images in any of the forms that a program holds them in, read one after another."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageSequence
from torch import Tensor

from tridet.core.structures import Batch
from tridet.data.errors import DataError, StrPath
from tridet.data.images import check_one_page, check_size, decode, is_animation, read_header, upright_rgb
from tridet.data.loading.batches import LoadedBatch, resize_into
from tridet.data.loading.sampling import padded, resized
from tridet.data.photos import images_at
from tridet.data.pixels import PixelRange, is_mask, rgb_of_deep
from tridet.data.video.reading import Frame, Video, is_video
from tridet.runtime.ahead import read_ahead

Source = StrPath | Image.Image | NDArray[Any] | Tensor
Images = Source | Iterable[Source]


class Picture(NamedTuple):
    """One image to run a model on, and where it is from."""

    content: Path | Image.Image  # an image file, or upright RGB
    file: Path | None = None
    frame: Frame | None = None  # if the file is a video

    def decoded(self, pixel_range: PixelRange, wanted: tuple[int, int] | None = None) -> Image.Image:
        content = self.content
        return decode(content, wanted=wanted, pixel_range=pixel_range) if isinstance(content, Path) else content


class _Resized(NamedTuple):
    picture: Picture
    pixels: NDArray[np.uint8]  # [H, W, 3], resized and padded
    size: tuple[int, int]  # after resizing
    original: tuple[int, int]


def one_or_many(images: Images) -> Iterable[Source]:
    """An array or a tensor of four dimensions is many images."""
    if isinstance(images, np.ndarray | Tensor):
        return images if images.ndim == 4 else [images]
    is_one = isinstance(images, str | os.PathLike | bytes | io.IOBase) or not isinstance(images, Iterable)
    return cast(Iterable[Source], [images] if is_one else images)


def frame_batches(
    pictures: Iterable[Picture], batch_size: int, min_size: int, max_size: int, pixel_range: PixelRange
) -> Iterator[tuple[list[Picture], LoadedBatch]]:
    """The pictures in order, as `EvalLoader` would size them. A batch's images pad to one shape."""

    def read(picture: Picture) -> _Resized:
        content = picture.content
        original = read_header(content).upright if isinstance(content, Path) else (content.height, content.width)
        sides = resized(np.array([original]), min_size, max_size)[0]
        size = (int(sides[0]), int(sides[1]))
        pixels = np.empty((*padded(sides), 3), np.uint8)
        resize_into(pixels, picture.decoded(pixel_range, size), size)
        return _Resized(picture, pixels, size, original)

    for _, alike in groupby(map(read, pictures), lambda image: image.pixels.shape):
        while images := list(islice(alike, batch_size)):
            members, pixels, sizes, originals = zip(*images)
            batch = Batch(torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), torch.tensor(sizes, device="cpu"))
            indices = torch.arange(len(images), device="cpu")
            yield list(members), LoadedBatch(batch, indices, torch.tensor(originals, device="cpu"))


def each_picture(sources: Iterable[Source], pixel_range: PixelRange, frames_ahead: int) -> Iterator[Picture]:
    """`each_image`, and each frame of the videos among the sources. A damaged video gives a warning."""
    for source in sources:
        if isinstance(source, str | os.PathLike) and is_video(source):
            video = Video(source)
            yield from video_pictures(video, frames_ahead)
            if video.damage is not None:
                warnings.warn(video.damage, stacklevel=2)
        else:
            images = _images_of(source, pixel_range, isinstance(sources, ImageSequence.Iterator))
            yield from (Picture(image, image if isinstance(image, Path) else None) for image in images)


def video_pictures(video: Video, frames_ahead: int) -> Generator[Picture, None, None]:
    """The frames, which a thread decodes while the caller works."""
    return (Picture(frame.image, video.path, frame) for frame in read_ahead(video.frames(), frames_ahead))


def each_image(sources: Iterable[Source], pixel_range: PixelRange = "bit_depth") -> Iterator[Path | Image.Image]:
    """Each file, also of those below folders, and each image in memory as upright RGB."""
    for source in sources:
        yield from _images_of(source, pixel_range, isinstance(sources, ImageSequence.Iterator))


def _images_of(source: Source, pixel_range: PixelRange, is_page: bool) -> Iterator[Path | Image.Image]:
    if isinstance(source, str | os.PathLike):
        for file in images_at(source)[0]:
            with suppress(DataError):  # which reading the file raises again
                if read_header(file).is_animation:
                    _warn_of_animation(file)
            yield Path(file)
        return
    image = as_pil(source, pixel_range)
    if not (is_page or image.tell() > 0):
        name = getattr(image, "filename", "") or "an image"
        check_one_page(image, name)
        if is_animation(image):
            _warn_of_animation(name)
    yield upright_rgb(image, pixel_range)


def _warn_of_animation(name: str) -> None:
    advice = "for every frame, pass a PIL.ImageSequence.Iterator"
    warnings.warn(f"{name} is an animation, and only its first frame is read: {advice}", stacklevel=2)


def as_pil(source: object, pixel_range: PixelRange) -> Image.Image:
    """An array [H, W, C], a tensor [C, H, W] or a PIL image."""
    if isinstance(source, Tensor):
        if source.dim() != 3 or source.shape[0] not in (1, 3, 4):
            raise DataError(f"an image tensor must be [C, H, W] with 1, 3 or 4 channels, got {list(source.shape)}")
        source = (source.float() if source.is_floating_point() else source).permute(1, 2, 0).numpy(force=True)
    if isinstance(source, np.ndarray):
        if source.ndim < 2 or source.shape[2:] not in ((), (1,), (3,), (4,)):
            raise DataError(f"an image array must be [H, W, C] with 1, 3 or 4 channels, got {list(source.shape)}")
        source = _from_array(source[..., 0] if source.shape[2:] == (1,) else source, pixel_range)
    if not isinstance(source, Image.Image):
        raise TypeError(f"an image must be a path, a PIL image, an array or a tensor, got {type(source).__name__}")
    check_size((source.height, source.width), "an image")
    return source


def _from_array(pixels: NDArray[Any], pixel_range: PixelRange) -> Image.Image:
    check_size((pixels.shape[0], pixels.shape[1]), "an image")
    is_deep = pixels.dtype.kind == "u" and pixels.itemsize == 2
    if not is_deep:
        pixels = _as_bytes(pixels)
    if pixels.shape[2:] == (4,):
        _check_fourth_channel((pixels >> 8).astype(np.uint8) if is_deep else pixels)
    return rgb_of_deep(pixels, pixel_range) if is_deep else Image.fromarray(pixels)


def _check_fourth_channel(pixels: NDArray[np.uint8]) -> None:
    """An array does not say what its channels are: only padding or a mask in the fourth shows that RGB comes first."""
    first, fourth = pixels[..., 0], pixels[..., 3]
    if np.ptp(fourth) > 0 and (first.min() == 255 or not is_mask(Image.fromarray(fourth))):
        raise DataError(
            "an image has 4 channels, and the fourth is neither constant nor a transparency mask: pass only red, "
            "green and blue, such as image[..., :3] of RGB and infrared, or image[..., 2::-1] of OpenCV's BGRA"
        )


def _as_bytes(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return pixels
    wanted = "an image's pixels must be uint8, uint16, or floats from 0 to 1"
    if pixels.dtype.kind != "f":
        raise DataError(f"{wanted}: convert these, of {pixels.dtype}")
    levels = (pixels * 255).round()  # first, since resizing or blurring leaves white a rounding error above 1
    if not ((levels >= 0) & (levels <= 255)).all():
        raise DataError(f"{wanted}, and these run from {pixels.min():g} to {pixels.max():g}")
    return levels.astype(np.uint8)
