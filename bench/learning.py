"""Trains a small detector from scratch on generated shapes, and fails unless it finds them in unseen images.

It needs neither pycocotools nor pydantic.
"""

import argparse
import sys
import tempfile

import torch
from torchvision.ops import box_iou

from tridet import models
from tridet.data import TrainLoader, load_dataset, make_shapes
from tridet.inference import InferenceStep
from tridet.training import TrainStep, set_learning_rate

SIZE = (64, 96)
BATCH = 8
STEPS = 150
LEARNING_RATE = 1e-3
VALIDATION_IMAGES = 64
MIN_RECALL = 0.8


def count_true_positives(detections, target):
    """How many of an image's N ground-truth boxes one of its N best detections matches, in class and at IoU 0.5."""
    objects = len(target["boxes"])
    overlaps = box_iou(target["boxes"], detections["boxes"][:objects]) >= 0.5
    same_class = target["labels"][:, None] == detections["labels"][:objects]
    return int((overlaps & same_class).any(1).sum())


def batches(split, count):
    loader = TrainLoader(split, batch_size=BATCH, min_size=SIZE[0], max_size=SIZE[1])
    return (loaded.batch for loaded in loader.batches(0, count))


def train(model, split, steps, capture):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    step = TrainStep(model.train(), optimizer, clip_norm=10, capture=capture)
    for number, batch in enumerate(batches(split, steps)):
        progress = (number + 0.5) / steps
        set_learning_rate(optimizer, LEARNING_RATE * min(10 * progress, 1 - progress))
        step(batch)


def recall_of(model, split, capture):
    step = InferenceStep(model.eval(), capture=capture)
    true_positives = 0
    objects = 0
    for batch in batches(split, len(split) // BATCH):
        for detections, target in zip(step(batch).to("cpu").to_list(), batch.targets.to_list(), strict=True):
            true_positives += count_true_positives(detections, target)
            objects += len(target["boxes"])
    return true_positives / objects


def main(argv=None):
    parser = argparse.ArgumentParser("python -m bench.learning", description=__doc__)
    parser.add_argument("model", choices=models.NAMES)
    parser.add_argument("--steps", type=int, default=STEPS, help="default: %(default)s")
    parser.add_argument("--capture", action="store_true", help="replay the steps as CUDA graphs")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        dataset = load_dataset(make_shapes(folder, val=VALIDATION_IMAGES, size=SIZE))
        model = models.build(arguments.model, len(dataset.split("train").classes))
        model.to(device, memory_format=torch.channels_last)
        train(model, dataset.split("train"), arguments.steps, arguments.capture)
        recall = recall_of(model, dataset.split("val"), arguments.capture)
    print(f"After {arguments.steps} steps it finds {recall:.0%} of unseen objects, and needs {MIN_RECALL:.0%}")
    return int(recall < MIN_RECALL)


if __name__ == "__main__":
    sys.exit(main())
