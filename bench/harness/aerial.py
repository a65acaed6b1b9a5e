"""Generated 4000x4000 images with objects of 12 to 24 px: `python -m bench.harness.aerial FOLDER`."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE, OBJECTS = 4000, 100
IMAGES = {"train": 12, "val": 2}
COLOURS = {"disc": (215, 65, 60), "block": (70, 110, 230)}


def scene(random, height=SIDE, width=SIDE, objects=OBJECTS):
    """Shapes on blotchy ground, and each one's label and xywh box."""
    blotches = random.integers(60, 140, (height // 40, width // 40, 3), dtype=np.uint8)
    picture = Image.fromarray(blotches).resize((width, height), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(picture)
    boxes = []
    for label in random.integers(len(COLOURS), size=objects).tolist():
        w, h = random.integers(12, 25, 2).tolist()
        x, y = random.integers([width - w, height - h]).tolist()
        colour = tuple((list(COLOURS.values())[label] + random.integers(-25, 26, 3)).tolist())
        (draw.rectangle if label else draw.ellipse)((x, y, x + w - 1, y + h - 1), fill=colour)
        boxes.append((label, [x, y, w, h]))
    return picture, boxes


def write_dataset(root):
    random = np.random.default_rng(0)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(COLOURS)]
    (root / "annotations").mkdir(parents=True)
    for split, count in IMAGES.items():
        (root / split).mkdir()
        images, annotations = [], []
        for number in range(1, count + 1):
            picture, boxes = scene(random)
            picture.save(root / split / f"{split}{number}.jpg", quality=90)
            images.append({"id": number, "file_name": f"{split}{number}.jpg", "height": SIDE, "width": SIDE})
            for label, box in boxes:
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1, "bbox": box}
                )
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))


if __name__ == "__main__":
    write_dataset(Path(sys.argv[1]))
