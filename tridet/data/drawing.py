"""Boxes and their captions on an image."""

from __future__ import annotations

import colorsys
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, features
from torch import Tensor

from tridet.data.errors import printable

_SHORTEST_LONG_SIDE = 400  # smaller images are enlarged, or the captions would hide them
_SMALLEST_VIEW = 640
_BOXES_IN_VIEW = 8  # side by side

Colour = tuple[int, ...]  # red, green and blue, from 0 to 255
Key = Sequence[tuple[str, Colour | None]]  # words, each on the colour that it explains, if any


class Legible(NamedTuple):
    text: str
    font_file: str


@lru_cache(maxsize=1024)
def legible(name: str, label: int | str) -> Legible:
    """A name and an installed font that has its characters or, if there is none, the `label` that stands in for it."""
    text = printable(name)[:60]
    needs_shaping = any(
        unicodedata.category(char) in ("Mn", "Mc") or unicodedata.bidirectional(char) in ("R", "AL") for char in text
    )
    if features.check("raqm") or not needs_shaping:
        for file in _font_files():
            if set(map(ord, text + " .0123456789")) <= _characters(file):
                return Legible(text, file)
    return Legible(str(label), _font_files()[0])


def draw_detections(
    image: Tensor | Image.Image,
    boxes: Tensor | NDArray[np.number],
    labels: Tensor | NDArray[np.number],
    scores: Tensor | NDArray[np.number] | None = None,
    classes: Sequence[str] | None = None,
    *,
    enlarge: bool = False,
    colours: Sequence[Colour] | None = None,
) -> Image.Image:
    """A copy of `image` (Pillow's, or uint8 [3, H, W]) with xyxy `boxes`, one colour per class, the best on top.

    With `enlarge`, a small image is scaled up by a whole factor first. `colours` gives each box an RGB colour in
    place of its class's.
    """
    if isinstance(image, Tensor):
        image = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    zoom = -(-_SHORTEST_LONG_SIDE // max(image.size)) if enlarge else 1
    picture = image.convert("RGB")
    if zoom > 1:
        picture = picture.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(picture)
    view = _view_side(boxes, max(picture.size))
    font_size = max(10, view // 55)
    line = max(1, round(view / 320))
    ranks = [1.0] * len(boxes) if scores is None else scores.tolist()
    colours = list(map(_colour, labels.tolist())) if colours is None else list(map(tuple, colours))
    if len(colours) != len(boxes):
        raise ValueError(f"there are {len(boxes)} boxes, but {len(colours)} labels or colours")
    for score, box, label, colour in sorted(zip(ranks, boxes.tolist(), labels.tolist(), colours)):
        x1, y1, x2, y2 = (min(max(value * zoom, 0), side - 1) for value, side in zip(box, picture.size * 2))
        if not (x1 <= x2 and y1 <= y2):  # also true of NaN
            continue
        name, font_file = legible(str(label) if classes is None else classes[label], label)
        font = _font(font_file, font_size)
        caption = name if scores is None else f"{name} {score:.2f}"
        _, _, width, height = draw.textbbox((0, 0), caption, font=font)
        left, top = max(0, min(x1, picture.width - width - 4)), y1 - height - 2 if y1 >= height + 2 else y1
        draw.rectangle((x1, y1, x2, y2), outline=colour, width=line)
        draw.rectangle((left, top, left + width + 3, top + height + 2), fill=colour)
        draw.text((left + 2, top), caption, fill="black", font=font)
    return picture


def side_by_side(title: str, panels: Sequence[tuple[Image.Image, Key]]) -> Image.Image:
    """Pictures in a row, under a title and each under its key. The title is a user's text, and the keys are not."""
    size = max(13, max(picture.width for picture, _ in panels) // 45)
    font = _font(_font_files()[0], size)
    gap = size // 2
    line = size + 2 * gap
    key_widths = [sum(font.getlength(words) + 2 * gap for words, _ in key) for _, key in panels]
    width = round(max(*key_widths, *(picture.width for picture, _ in panels))) + gap
    height = 2 * line + max(picture.height for picture, _ in panels) + gap
    sheet = Image.new("RGB", (gap + width * len(panels), height), "white")
    draw = ImageDraw.Draw(sheet)
    name = legible(title, ascii(title)[1:-1])
    draw.text((gap, gap), name.text, fill="black", font=_font(name.font_file, size))
    for place, (picture, key) in enumerate(panels):
        left = gap + place * width
        sheet.paste(picture, (left, 2 * line))
        for words, colour in key:
            right = left + round(font.getlength(words)) + gap
            draw.rectangle((left, line, right, line + size + gap), fill=colour or "white")
            draw.text((left + gap // 2, line + gap // 3), words, fill="black", font=font)
            left = right + gap
    return sheet


def _view_side(boxes: Tensor | NDArray[np.number], long_side: int) -> int:
    """How many pixels a viewer will look at together. To see small objects in a large image, they zoom in."""
    sides = [side for x1, y1, x2, y2 in boxes.tolist() if 0 <= (side := max(x2 - x1, y2 - y1)) <= long_side]
    return min(long_side, max(_SMALLEST_VIEW, int(_BOXES_IN_VIEW * np.median(sides)))) if sides else long_side


def _colour(label: int) -> Colour:
    """Steps of the golden ratio keep neighbouring classes' hues apart."""
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.33 + label * 0.618034) % 1, 0.6, 1))


@lru_cache(maxsize=16)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@lru_cache(maxsize=1)
def _font_files() -> list[str]:
    """matplotlib's own DejaVu Sans, which covers far more scripts than Pillow's font, and then the system's fonts."""
    from matplotlib import font_manager, get_data_path

    upright = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    fonts = sorted(upright, key=lambda font: (font.weight not in (400, "normal"), font.fname))
    files = [font.fname for font in fonts if not font.fname.startswith(get_data_path()) and "Resort" not in font.name]
    return [f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", *dict.fromkeys(files)]


@lru_cache(maxsize=1024)
def _characters(file: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(file).get_charmap())
    except (OSError, RuntimeError):  # matplotlib's list of fonts outlives them
        return frozenset()
