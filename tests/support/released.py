"""Checkpoints as the released versions wrote them, from their headers and their tensors' shapes."""

import json
import math
import zlib

import numpy as np
import torch
from safetensors.torch import save_file


def stand_in(name, shape):
    """Values that follow from a tensor's name alone, in place of those that would take megabytes."""
    values = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)).float()
    if name.endswith(("running_var", "exp_avg_sq", ".step")) or (name.endswith("weight") and len(shape) == 1):
        return 1 + values / 4
    return values * (2 / math.prod(shape[1:])) ** 0.5 if len(shape) > 1 else values / 10


def write_released(fixture, path):
    tensors = {name: stand_in(name, shape) for name, shape in fixture["shapes"].items()}
    save_file(tensors, path, {"tridet": json.dumps(fixture["header"])})
