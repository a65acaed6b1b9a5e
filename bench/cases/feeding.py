"""Whether loading keeps up with a GPU, for `fcos_tiny` at 240 pixels, with flips and jitter.

On a GPU, the case trains from JPEG files. Without one, `python -m bench.cases.feeding` gives the images that one core
loads in a second of its time. For "the host's share", the kernel is launched on a GPU that does nothing, so pinning
and the driver's copies are left out. With no arguments, it also writes bench/results/CPU_NAME/feeding.md.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections import deque

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from bench import idle_gpu, report
from bench.case import Case
from bench.cases.loader import BATCH, COCO_SIZES, JITTER, generated, torchvision_transforms
from tridet import models
from tridet.data import TrainLoader, load_dataset
from tridet.runtime.devices import default_workers
from tridet.training import TrainStep, make_optimizer

SIZES = {"min_size": 240, "max_size": 320}
TRAINING_TARGET = 1500  # images a second, on a GPU
KEPT_TARGET = 3000  # images a second of one core
DECODING_TARGET = 2  # times torchvision's
HOST_LOADER = "decoding and augmenting on the host"
TIMED_IMAGES = 160
ROUNDS = 3
COLUMNS = ["One core", "Images a second", "Target"]


def build(contender, s, min_size, max_size):
    """The call trains on `s.images` images, in steps that a GPU replays as graphs."""
    on_gpu = s.device.type == "cuda"
    split = load_dataset(generated(COCO_SIZES).name).split()
    model = models.build("fcos_tiny", len(split.classes)).to(s.device, memory_format=torch.channels_last)
    step = TrainStep(model.train(), make_optimizer(model), clip_norm=10, capture=on_gpu)
    options = {"cache_gib": 0, "pin_memory": on_gpu} if contender == HOST_LOADER else {"device": s.device}
    sizes = {"batch_size": BATCH, "min_size": min_size, "max_size": max_size}
    loader = TrainLoader(split, **sizes, workers=default_workers(s.device), **JITTER, **options)
    return lambda: [step(loaded.batch) for loaded in loader.batches(0, math.ceil(s.images / BATCH))][-1]


CASES = [
    Case(
        "fcos_tiny training from files, which should take under a second",
        build,
        {"images": TRAINING_TARGET, **SIZES},
        gpu={HOST_LOADER: None},
        stage="loader",
        graphs=True,
        seconds=90,
    )
]


def tridet_loading(split, **options):
    loader = TrainLoader(split, batch_size=BATCH, **SIZES, **JITTER, **options)
    return lambda: deque(loader.batches(0, TIMED_IMAGES // BATCH), maxlen=0)


def torchvision_loading(split):
    """What `CocoDetection` does for each image, without the cost of a worker process or of padding a batch."""
    transforms = torchvision_transforms(**SIZES, jitter=True)
    indices = np.resize(np.random.default_rng(0).permutation(len(split)), TIMED_IMAGES)

    def load():
        for index in indices:
            image = Image.open(split.files[index]).convert("RGB")
            boxes, labels = split.objects(index)
            boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(image.height, image.width))
            transforms(image, {"boxes": boxes, "labels": torch.from_numpy(labels)})

    return load


def rates(calls):
    """Each call's median images a second. They take turns, after a round that fills the caches."""
    seconds = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            start = time.process_time()
            call()
            seconds[name].append(time.process_time() - start)
    return {name: TIMED_IMAGES / statistics.median(times[1:]) for name, times in seconds.items()}


def measure(split, folder):
    measured = rates(
        {
            "torchvision, decoding": torchvision_loading(split),
            "without a GPU, decoding": tridet_loading(split, cache_gib=0),
            "without a GPU, kept": tridet_loading(split, cache_gib=math.inf),
        }
    )
    idle_gpu.install(folder)
    measured |= rates(
        {
            "the host's share, decoding": tridet_loading(split, device="cpu", cache_gib=0),
            "the host's share, kept": tridet_loading(split, device="cpu", cache_gib=math.inf),
            "the host's share with mosaics, kept": tridet_loading(split, device="cpu", cache_gib=math.inf, mosaic=1),
        }
    )
    return measured


def main():
    parser = argparse.ArgumentParser("python -m bench.cases.feeding", description=__doc__)
    parser.add_argument("--data", help="a data set, in place of generated photographs of COCO's sizes")
    parser.add_argument("--copies", type=int, default=1, help="list each image this many times")
    arguments = parser.parse_args()
    if idle_gpu.has_driver():
        parser.error("this machine has NVIDIA's driver, which the stand-in cannot replace: use python -m bench.run")
    torch.set_num_threads(1)
    split = load_dataset(arguments.data or generated(COCO_SIZES).name).first
    split = split.subset(np.tile(np.arange(len(split)), arguments.copies * math.ceil(TIMED_IMAGES / len(split))))
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(split, folder)
    peer = measured["torchvision, decoding"]
    targets = dict.fromkeys(["without a GPU, decoding", "the host's share, decoding"], DECODING_TARGET * peer)
    targets |= dict.fromkeys(["the host's share, kept", "the host's share with mosaics, kept"], KEPT_TARGET)
    verdicts = {name: f"{target:.0f} {report.verdict(measured[name] / target)}" for name, target in targets.items()}
    text = report.table(COLUMNS, [[name, f"{rate:.0f}", verdicts.get(name, "")] for name, rate in measured.items()])
    print(text)
    if arguments.data is None and arguments.copies == 1:
        report.write("feeding", text)


if __name__ == "__main__":
    main()
