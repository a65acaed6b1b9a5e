"""Pretrained weights for a detector's backbone."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from torch import Tensor

from tridet.models.backbones.catalog import Backbone, is_backbone_name
from tridet.models.detector import Detector, backbone_body
from tridet.models.state_dicts import read_state_dict

Pretrained = bool | str | PathLike[str]


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        raise OSError(
            f"could not download the backbone {repository} from Hugging Face ({type(error).__name__}). "
            "Give the path of its weights file as the pretrained backbone, or train from scratch"
        ) from error


def _weights(declared: Backbone, source: Pretrained) -> tuple[Mapping[str, Tensor], str]:
    """A classifier's state dict, and what to call it."""
    if not isinstance(source, bool):
        path = Path(source).expanduser()
    elif callable(declared.weights):
        return declared.weights(), "the download"
    else:
        path = _download(declared.weights)
    if not path.is_file():
        advice = f"; to choose that architecture, pass backbone={source!r}" if is_backbone_name(str(source)) else ""
        raise FileNotFoundError(f"there is no backbone weights file {path}{advice}")
    return read_state_dict(path), str(path)


def _spelled_alike(key: str) -> str:
    """timm renames `stages.0` to `stages_0` when it cuts a classifier down to its maps."""
    return key.replace("_", ".")


def load_backbone(model: Detector, source: Pretrained = True) -> None:
    """Load a classifier's weights: from Hugging Face if `source` is True, else from that file.

    Fully connected layers that the backbone declares start the box head too, as in the Faster R-CNN paper.
    """
    name = model.config.backbone
    declared = model.config.body
    weights, origin = _weights(declared, source)
    offered = {_spelled_alike(key): value for key, value in weights.items()}
    body = backbone_body(model)
    loaded = {}
    for key, value in body.state_dict().items():
        if key.endswith("num_batches_tracked"):
            continue
        wanted = declared.classifier_key(key)
        loaded[key] = offered.get(_spelled_alike(wanted))
        if getattr(loaded[key], "shape", None) != value.shape:
            raise ValueError(f"{origin} does not hold {name} weights: it lacks {wanted} of shape {list(value.shape)}")
    body.load_state_dict(loaded, strict=False)
    for layer, aliases in declared.box_head_weights.items():
        for kind, parameter in model.get_submodule(f"roi_heads.box_head.{layer}").named_parameters():
            matches = [weights[key] for alias in aliases if (key := f"{alias}.{kind}") in weights]
            if matches and matches[0].numel() == parameter.numel():
                parameter.detach().copy_(matches[0].view(parameter.shape))
