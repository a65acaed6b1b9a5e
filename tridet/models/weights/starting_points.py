"""What can be loaded or fine-tuned: a checkpoint, or one of torchvision's detectors, by name or as a file."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torchvision.models import detection, get_model, get_model_weights, list_models

from tridet.data.errors import StrPath
from tridet.models.detector import Detector
from tridet.models.state_dicts import UNREADABLE, read_state_dict
from tridet.models.weights.checkpoint import Checkpoint, CheckpointError
from tridet.models.weights.exchange import check_expressible, from_torchvision
from tridet.runtime.devices import choose_device

# torchvision's name of each COCO detector that tridet can express, and tridet's
TORCHVISION = {"fcos_resnet50_fpn": "fcos_resnet50", "fasterrcnn_resnet50_fpn": "faster_rcnn_resnet50"}
_NO_CLASS = ("__background__", "N/A")  # torchvision's labels are COCO's ids, which have gaps
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # of the files of `torch.save`, since and before PyTorch 1.6


def load(path: StrPath, device: str | torch.device = "cpu") -> Detector:
    """The detector in a checkpoint file or a run's folder, in eval mode, with its `class_names` and `threshold`.

    "fcos_resnet50_fpn" and "fasterrcnn_resnet50_fpn" download torchvision's detectors of COCO's 80 classes.
    """
    return read_checkpoint(path).model().to(choose_device(device)).eval()


def read_checkpoint(source: StrPath) -> Checkpoint:
    """A checkpoint or a run's folder or, if there is none of that name, one of torchvision's COCO detectors."""
    if isinstance(source, str) and not Path(source).exists() and source in list_models(detection):
        return read_starting_point(source)
    return Checkpoint.read(source)


def read_starting_point(source: str) -> Checkpoint:
    """A checkpoint or a run's folder, the name of a torchvision detector, or the file of such a one's state dict."""
    if source in TORCHVISION:
        return _converted(_download(source), source, published=True)
    if source in list_models(detection):
        with torch.device("meta"):
            check_expressible(get_model(source, weights=None, weights_backbone=None).state_dict(), source)
    path = Path(source).expanduser()
    if not path.exists():
        raise CheckpointError(
            f"there is no checkpoint at {path}, and torchvision's detectors are {' and '.join(TORCHVISION)}"
        )
    if path.is_file() and _is_state_dict(path):
        return replace(_converted(read_state_dict(path), str(path), published=False), is_assumed=True)
    return Checkpoint.read(path)


def class_rows(model: Detector, weight: Tensor) -> Tensor:
    """A view of one of the model's `class_keys` as [background rows + classes, rows of each, ...]."""
    return weight.unflatten(0, (model.background_rows + model.config.num_classes, -1))


def _is_state_dict(path: Path) -> bool:
    """Whether another library wrote the file. One that is too damaged to tell counts as a checkpoint."""
    with path.open("rb") as file:
        if file.read(4) in _PYTORCH_STARTS and path.suffix != ".safetensors":
            return True
    try:
        with safe_open(path, "pt") as file:
            return "tridet" not in (file.metadata() or {})
    except SafetensorError:
        return False


def _download(name: str) -> Mapping[str, Tensor]:
    weights = get_model_weights(name).COCO_V1
    cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is for results
            return weights.get_state_dict(
                progress=sys.stderr.isatty(), check_hash=True, map_location="cpu", weights_only=True
            )
    except (OSError, *UNREADABLE) as error:
        if cached.exists():
            raise OSError(f"cannot read {cached}, torchvision's copy of {name}: delete it to fetch it again") from error
        raise OSError(
            f"could not download {name} from {weights.url} ({error}). Fetch it elsewhere, and save it as {cached}"
        ) from error


def _converted(weights: Mapping[str, Tensor], source: str, published: bool) -> Checkpoint:
    """With frozen batch norm, as torchvision fine-tunes. It has COCO's 80 classes if it has torchvision's 91 labels."""
    check_expressible(weights, source)
    frozen = {key: value for key, value in weights.items() if not key.endswith("num_batches_tracked")}
    with torch.random.fork_rng([]), torch.device("cpu"):
        model = from_torchvision(frozen)
    config = model.config
    converted = dict(model.state_dict())  # under today's names, which the published files do not have
    labels = detection.FCOS_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    if model.background_rows + config.num_classes != len(labels):
        return Checkpoint(config, converted, None)
    classes = [label for label, name in enumerate(labels) if name not in _NO_CLASS]
    for key in model.class_keys:
        converted[key] = class_rows(model, converted[key])[[*range(model.background_rows), *classes]].flatten(0, 1)
    if config.family == "faster_rcnn" and (published or len(frozen) == len(weights)):
        config = replace(config, norm_eps=0.0)  # torchvision trained these weights before its frozen norm had one
    names = [labels[label] for label in classes]
    return Checkpoint(replace(config, num_classes=len(classes)), converted, names, category_ids=list(classes))
