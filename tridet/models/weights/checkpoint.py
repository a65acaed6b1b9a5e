"""One safetensors file: weights, config and class names and, while a run is unfinished, all that resuming needs.

The header's metadata has one entry, "tridet", a JSON object. Reading a checkpoint runs none of its content.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tridet.data.errors import StrPath
from tridet.data.identity import ContentKeys
from tridet.data.split import Id
from tridet.models.building import from_config
from tridet.models.config import ModelConfig, config_from_dict
from tridet.models.detector import Detector, RunRecord
from tridet.runtime.files import replacing
from tridet.version import __version__

FORMAT_VERSION = 3  # version 2 does not list its training images, and version 1 also has no checksum of its header
FILE_NAME = "model.safetensors"
_STATE = "training/"  # the prefix of the tensors that only resuming needs
_TRAINED_ON = "history/trained_on"  # a tensor's name


class CheckpointError(ValueError):
    """A file that cannot be used as a checkpoint. The message names it and the cause."""


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    weights: dict[str, Tensor]
    class_names: list[str] | None
    category_ids: list[Id] | None = None  # the training data's own id of each class
    run: RunRecord | None = None  # the run that wrote it: settings, data and progress
    state: dict[str, Tensor] = field(default_factory=dict)
    threshold: float | None = None  # the minimum score that gave these weights their best F1 in validation
    trained_on: ContentKeys | None = None  # the images that it and its ancestors trained on, if that is recorded
    is_assumed: bool = False  # the weights are a bare state dict's, so the config is an assumption

    def __post_init__(self) -> None:
        check_threshold(self.threshold)

    @classmethod
    def of(cls, model: Detector, weights: dict[str, Tensor], state: dict[str, Tensor]) -> Checkpoint:
        """These tensors, with all that `model` knows about itself."""
        names = None if model.class_names is None else list(model.class_names)
        ids = None if model.category_ids is None else list(model.category_ids)
        _check_classes(model.config.num_classes, names, ids)
        return cls(model.config, weights, names, ids, model.run, state, model.threshold, model.trained_on)

    def model(self) -> Detector:
        """The detector, on the CPU."""
        with torch.random.fork_rng([]), torch.device("cpu"):
            model = from_config(self.config)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise CheckpointError(f"the checkpoint's weights do not fit its {self.config.name}: {cause}") from None
        model.class_names = None if self.class_names is None else tuple(self.class_names)
        model.category_ids = None if self.category_ids is None else tuple(self.category_ids)
        model.threshold = self.threshold
        model.trained_on = self.trained_on
        model.run = self.run
        return model

    def write(self, path: StrPath) -> None:
        """Replace `path` at one stroke: whenever the process or the machine stops, the file is the old or the new."""
        weights, state = _packed(self.weights), _packed(self.state)
        if self.trained_on is not None:  # under the weights' checksum
            weights[_TRAINED_ON] = torch.tensor(self.trained_on, device="cpu")
        header = {
            "format_version": FORMAT_VERSION,
            "written_by": f"tridet {__version__}",
            "config": self.config.to_dict(),
            "class_names": self.class_names,
            "category_ids": self.category_ids,
            "threshold": self.threshold,
            "run": self.run,
            "crc32": {"weights": _checksum(weights), "state": _checksum(state)},
        }
        tensors = weights | {_STATE + name: tensor for name, tensor in state.items()}
        header["header_crc32"] = _header_checksum(header, tensors)
        with replacing(Path(path)) as partial:
            try:
                save_file(tensors, partial, {"tridet": json.dumps(header)})
            except SafetensorError as error:
                raise OSError(f"cannot write {path}: {error}") from None

    @classmethod
    def read(cls, path: StrPath, with_state: bool = False) -> Checkpoint:
        """Read a checkpoint file, or the one in a run's folder."""
        path = Path(path).expanduser()
        path = path / FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise CheckpointError(f"there is no checkpoint at {path}")
        open(path, "rb").close()  # safetensors would report a lack of permission as a missing file
        try:
            with safe_open(path, "pt") as file:
                header = _header(path, file.metadata() or {}, file.keys())
                names = [name for name in file.keys() if with_state or not name.startswith(_STATE)]  # noqa: SIM118
                # Copies, since the tensors are views of the mapped file, and Windows cannot replace a mapped file.
                weights = {name: file.get_tensor(name).clone() for name in names}
            state = {name.removeprefix(_STATE): weights.pop(name) for name in names if name.startswith(_STATE)}
            for part, tensors in {"weights": weights, **({"state": state} if with_state else {})}.items():
                if _checksum(tensors) != header["crc32"][part]:
                    raise ValueError(f"the checksum of its {part} is wrong")
            config = config_from_dict(header["config"])
            _check_classes(config.num_classes, header["class_names"], header["category_ids"])
            threshold = header.get("threshold")  # which older files lack
            trained_on = weights.pop(_TRAINED_ON).numpy() if _TRAINED_ON in weights else None
            names, ids = header["class_names"], header["category_ids"]
            return cls(config, weights, names, ids, header["run"], state, threshold, trained_on)
        except CheckpointError:
            raise
        except SafetensorError as error:
            raise CheckpointError(f"{path} is damaged, or is not a safetensors file: {error}") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"its header lacks {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(f"{path} is damaged: {cause}") from None


def save(model: Detector, path: StrPath) -> None:
    """Write one of `tridet.models`' detectors as a checkpoint, with its labels' meaning and its training history."""
    if not isinstance(model, Detector):
        raise TypeError(f"save takes a detector from tridet.models, got {type(model).__name__}")
    run = None if model.run is None else model.run | {"saved_again": True}  # and so without the optimiser's state
    replace(Checkpoint.of(model, model.state_dict(), {}), run=run).write(Path(path).expanduser())


def check_threshold(threshold: object) -> None:
    if threshold is not None and not (isinstance(threshold, int | float) and 0 <= threshold <= 1):
        raise ValueError(f"the model's threshold must be None or a Python number from 0 to 1, got {threshold!r}")


def _header(path: Path, metadata: Mapping[str, str], tensor_names: Iterable[str]) -> dict[str, Any]:
    if "tridet" not in metadata:
        raise CheckpointError(
            f"{path} is damaged, or is a safetensors file that is not a tridet checkpoint; "
            "for torchvision's weights, see tridet.models.from_torchvision"
        )
    header = json.loads(metadata["tridet"])
    if header["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {header['format_version']}, and tridet {__version__} reads up to "
            f"{FORMAT_VERSION}: upgrade tridet. If it is up to date, the file is damaged"
        )
    stated = header.pop("header_crc32", None)
    unsigned = stated is None and header["format_version"] == 1
    if not unsigned and stated != _header_checksum(header, tensor_names):
        raise ValueError("the checksum of its header is wrong")
    return header


def _header_checksum(header: Mapping[str, Any], tensor_names: Iterable[str]) -> int:
    return zlib.crc32(json.dumps([header, sorted(tensor_names)]).encode())


def _check_classes(count: int, *lists: list[Any] | None) -> None:
    for names in lists:
        if names is not None and (len(names) != count or len(set(names)) != count):
            raise ValueError(f"the model has {count} classes, but {len(set(names))} distinct names or ids for them")


def _packed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    """safetensors notices a file that was cut short, but not one whose values were changed."""
    checksum = 0
    for name in sorted(name for name, tensor in tensors.items() if tensor.numel()):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
