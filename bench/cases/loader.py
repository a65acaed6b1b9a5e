"""One loader worker against one of torchvision's `CocoDetection`, from JPEG files to resized, flipped uint8 images.

tridet's worker is a thread, and the peer's a process, as in `DataLoader`. Neither keeps any image.
With jitter, both also zoom, crop and recolour them.
The peer does less: it neither pads its images into a batch nor converts them to floats, as its models need.
"""

import contextlib
import functools
import io
import json
import math
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from bench.case import Case
from tridet.data import TrainLoader, load_dataset
from tridet.training import TrainConfig

FILES = 8
BATCH = 4
JITTER = {"scale_jitter": TrainConfig.scale_jitter, "color_jitter": TrainConfig.color_jitter}
BOXES = 7  # COCO's mean
COCO_SIZES = ((480, 640), (427, 640), (480, 640), (640, 480), (426, 640), (375, 500), (640, 427), (428, 640))
CAMERA_SIZES = ((1728, 2304),)


def photograph(random, height, width):
    """Noise at three scales, which at quality 90 takes about as many bytes per pixel as a photograph."""
    pixels = np.full((height, width, 3), 128.0, dtype=np.float32)
    for cell, strength in ((64, 1.0), (8, 0.25), (2, 0.12)):
        noise = random.integers(0, 256, (height // cell + 1, width // cell + 1, 3), dtype=np.uint8)
        pixels += strength * (np.asarray(Image.fromarray(noise).resize((width, height)), dtype=np.float32) - 128)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@functools.cache
def generated(sizes):
    """A COCO data set, in a folder that goes when the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="tridet-bench-")
    random = np.random.default_rng(0)
    images, annotations = [], []
    for index in range(FILES):
        height, width = sizes[index % len(sizes)]
        photograph(random, height, width).save(Path(folder.name) / f"{index}.jpg", quality=90)
        images.append({"id": index, "file_name": f"{index}.jpg", "height": height, "width": width})
        for box in random.uniform(4, min(height, width) / 2, (BOXES, 4)).tolist():
            annotations.append({"id": len(annotations), "image_id": index, "category_id": 1, "bbox": box})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "object"}]}
    (Path(folder.name) / "labels.json").write_text(json.dumps(content))
    return folder


def as_lists(samples):
    return tuple(zip(*samples))


def torchvision_transforms(min_size, max_size, jitter):
    steps = [v2.Resize(min_size, max_size=max_size)]
    if jitter:
        zoom, colours = ((1 / (1 + amount), 1 + amount) for amount in JITTER.values())
        frame = min_size, min(max_size, min_size * 4 // 3)
        steps = [v2.ScaleJitter(frame[::-1], zoom), v2.RandomCrop(frame, pad_if_needed=True)]
        steps += [v2.ColorJitter(colours, colours, colours), v2.SanitizeBoundingBoxes()]
    return v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), *steps])


def torchvision_batches(folder, images, min_size, max_size, jitter):
    transforms = torchvision_transforms(min_size, max_size, jitter)
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = CocoDetection(folder, Path(folder) / "labels.json", transforms=transforms)
    dataset = wrap_dataset_for_transforms_v2(dataset, target_keys=("boxes", "labels"))
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=images, generator=torch.Generator().manual_seed(0))
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, sampler=sampler, num_workers=1, collate_fn=as_lists, persistent_workers=True
    )
    return lambda: loader


def tridet_batches(folder, images, min_size, max_size, jitter):
    split = load_dataset(folder).split()
    sizes = {"batch_size": BATCH, "min_size": min_size, "max_size": max_size}
    loader = TrainLoader(split, **sizes, workers=1, cache_gib=0, **(JITTER if jitter else {}))
    return lambda: loader.batches(0, math.ceil(images / BATCH))


def build(sizes, contender, s, min_size, max_size, jitter):
    prepare = tridet_batches if contender == "tridet" else torchvision_batches
    batches = prepare(generated(sizes).name, s.images, min_size, max_size, jitter)
    return lambda: deque(batches(), maxlen=1).pop()  # drops each batch as the next arrives


CASES = [
    Case(
        f"one loader worker on {name}",
        functools.partial(build, sizes),
        {"images": 64, "min_size": min_size, "max_size": max_size, "jitter": jitter},
        cpu={"torchvision": 2},
        stage="loader",
    )
    for name, sizes, min_size, max_size in (
        ("COCO's sizes", COCO_SIZES, 800, 1333),
        ("COCO's sizes", COCO_SIZES, 240, 320),
        ("4 megapixels", CAMERA_SIZES, 800, 1333),
    )
    for jitter in (False, True)
]
