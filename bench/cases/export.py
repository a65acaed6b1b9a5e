"""One image, from an RGB array to boxes: through `detect`, and through the ONNX files of tridet and of torchvision.

All have the same weights and thresholds. onnxruntime gets as many threads as PyTorch has.
"""

import functools
import tempfile
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch

import tridet
from bench.case import Case
from bench.cases.loader import photograph
from bench.detectors import score_as_if_trained
from tridet import models
from tridet.runtime.settings import replaced

PEER = "torchvision's ONNX file"
CANDIDATES = 500


@functools.lru_cache(1)
def both_models(name, size):
    """tridet's and torchvision's, and an image."""
    image = np.array(photograph(np.random.default_rng(0), *size))
    if name.startswith("fcos"):
        config = models.configure(name, 80, preset="torchvision")
    else:
        config = replaced(models.configure(name, 80), {"rpn": {"locations": "anchor"}, "roi": {"aligned": False}})
    ours = models.from_config(replaced(config, {"frozen_norm": True})).eval()
    theirs = models.to_torchvision(ours)
    score_as_if_trained(theirs, torch.from_numpy(image).permute(2, 0, 1) / 255, CANDIDATES)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, image


def build(name, contender, s):
    ours, theirs, image = both_models(name, s.image_size)
    if contender == "detect":
        return lambda: itemgetter("boxes", "scores", "labels")(tridet.detect(ours, image)[0])
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.onnx"
        if contender == PEER:  # its models do not pass through `torch.export`
            example = ([torch.from_numpy(image).permute(2, 0, 1) / 255],)
            torch.onnx.export(
                theirs, example, file, dynamo=False, input_names=["image"], dynamic_axes={"image": [1, 2]}
            )
        else:
            tridet.export(ours, file)
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def call():
        pixels = image.transpose(2, 0, 1).astype(np.float32, order="C") / 255 if contender == PEER else image
        return [torch.from_numpy(output) for output in session.run(None, {"image": pixels})]

    return call


CASES = [
    Case(
        f"{name}, one image",
        functools.partial(build, name),
        {"size": (480, 640)},
        cpu={PEER: 1},
        variants=("ONNX file", "detect"),
        without_target=("detect",),
        stage="export",
        seconds=120,
    )
    for name in ("fcos_tiny", "faster_rcnn_tiny", "fcos_resnet50", "faster_rcnn_resnet50")
]
