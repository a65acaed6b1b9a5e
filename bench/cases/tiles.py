"""One large image in tiles: through `detect`, and through SAHI with the same model, tiles and batch size.

SAHI is a peer only where it is installed. It merges by NMS, which is its most accurate way on weak boxes.
"""

import functools
import importlib.util

import numpy as np
import torch

import tridet
from bench.case import Case
from bench.cases.export import both_models
from bench.cases.loader import photograph

HAS_SAHI = importlib.util.find_spec("sahi") is not None


def build(name, contender, s, tile_size):
    model = both_models(name, (480, 640))[0].to(s.device)
    image = np.array(photograph(np.random.default_rng(0), *s.image_size))
    if contender == "tridet":
        return lambda: tridet.detect(model, image, tile_size=tile_size)[0]["boxes"]
    from bench.harness.sahi import sahi_detect

    merging = {"postprocess_type": "NMS", "postprocess_match_metric": "IOU"}
    return lambda: torch.from_numpy(sahi_detect(model, image, tile_size, **merging))


CASES = [
    Case(
        "fcos_tiny, a large image in tiles",
        functools.partial(build, "fcos_tiny"),
        {"size": (2400, 3200), "tile_size": 640},
        gpu={"SAHI": 2},
        cpu={"SAHI": 1},
        stage="export",
        seconds=30,
    )
] * HAS_SAHI
