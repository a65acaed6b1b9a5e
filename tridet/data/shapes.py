"""A synthetic data set of coloured shapes, which a small detector learns in a few hundred steps."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tridet.data.errors import StrPath

_COLOURS = {"circle": (215, 65, 60), "square": (60, 190, 90), "triangle": (70, 110, 230)}
_MOST_SHAPES = 3


def make_shapes(
    folder: StrPath, train: int = 256, val: int = 48, size: tuple[int, int] = (96, 128), seed: int = 0
) -> Path:
    """Write `train` and `val` images of this height and width in COCO's layout, and return the folder."""
    if min(size) < 16 or train < 1 or val < 0:
        raise ValueError(f"shapes need a training image and 16 pixels a side, got train={train}, val={val}, {size=}")
    root = Path(folder)
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(_COLOURS)]
    for split, ids in (("train", range(1, train + 1)), ("val", range(train + 1, train + val + 1))):
        if not ids:
            continue
        (root / split).mkdir(exist_ok=True)
        images, annotations = [], list[dict[str, object]]()
        for image_id in ids:
            picture, objects = _scene(np.random.default_rng([seed % 2**64, image_id]), size)
            name = f"{image_id:06d}.jpg"
            picture.save(root / split / name, quality=92)
            images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
            for label, bbox in objects:
                annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
                annotations.append(annotation | {"bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": 0})
        content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content), encoding="utf-8")
    return root


def _scene(random: np.random.Generator, size: tuple[int, int]) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """Shapes that do not touch, on grey noise, and their labels and xywh boxes."""
    background = random.uniform(30, 110) + random.normal(0, 6, (*size, 3))
    picture = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    objects: list[tuple[int, list[int]]] = []
    wanted = random.integers(1, _MOST_SHAPES + 1)
    for _ in range(20):
        width, height = (min(size) * random.uniform(0.25, 0.5) * random.uniform(0.9, 1.1, 2)).astype(int).tolist()
        x, y = int(random.integers(size[1] - width + 1)), int(random.integers(size[0] - height + 1))
        if any(x <= u + w and u <= x + width and y <= v + h and v <= y + height for _, (u, v, w, h) in objects):
            continue
        label = int(random.integers(len(_COLOURS)))
        name = list(_COLOURS)[label]
        colour = tuple((_COLOURS[name] + random.integers(-25, 26, 3)).tolist())
        right, bottom = x + width - 1, y + height - 1
        if name == "circle":
            draw.ellipse((x, y, right, bottom), fill=colour)
        elif name == "square":
            draw.rectangle((x, y, right, bottom), fill=colour)
        else:
            draw.polygon([(x, bottom), (right, bottom), ((x + right) // 2, y)], fill=colour)
        objects.append((label, [x, y, width, height]))
        if len(objects) == wanted:
            break
    return picture, objects
