"""Writing a detector as a file that runs without tridet, and checking that file against it."""

from __future__ import annotations

import copy
import glob
import importlib.util
import json
import logging
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tridet.data.errors import StrPath
from tridet.data.images import checked_header, decode, pixels_of
from tridet.data.loading.frames import Images, each_image, one_or_many
from tridet.data.loading.sampling import resized
from tridet.exporting.deployed import OUTPUTS, AnySize, FixedSize, Tiled
from tridet.inference.running import class_names
from tridet.inference.step import adjusted
from tridet.inference.tiles import check_tile_size
from tridet.models.backbones.catalog import BACKBONES
from tridet.models.config import ModelConfig
from tridet.models.detector import Detector
from tridet.models.weights.checkpoint import check_threshold
from tridet.ops.detections.candidates import Candidates
from tridet.runtime.backend import backend
from tridet.runtime.files import OutputFolder

Runner = Callable[[Tensor], Sequence[Tensor]]  # runs a written file on pixels
Dims = list[dict[int, Dim]] | None
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
ANY_SIZE_NEEDS = "2.14"  # older PyTorch cannot trace a convolution whose input size is read from a tensor
_COMPARED = 300  # how many of an image's best detections are checked


def export(
    model: Detector,
    path: StrPath,
    *,
    fixed_shape: Sequence[int] | None = None,
    check_images: Images = (),
    winograd: bool = False,
    **adjustments: Any,
) -> int:
    """Write the model as ONNX or as a `torch.export` program, with its resizing, decoding, NMS and class names.

    The file takes `image`, uint8 RGB [H, W, 3] of any size, and gives `boxes`, `scores` and `labels` as `detect` does.
    Its metadata has the model's `class_names`, `threshold` and `pixel_range`, as JSON. The file applies none of them.
    It is run, and is kept only if it agrees with the model. It replaces no file but one that tridet wrote.

    Args:
        path: Ends in `.onnx` or `.pt2`.
        fixed_shape: Batch size, height and width. The file then takes `images` [B, H, W, 3], does not resize them,
            and gives the [B, N] candidates of the last NMS.
        check_images: Your own images to check the file on, beside generated ones, in any form that `detect` takes.
        winograd: In an ONNX file for any size, write wide 3x3 convolutions by Winograd's algorithm. In onnxruntime on a
            CPU, that is faster on one or two threads and slower on many.
        adjustments: `min_size`, `max_size`, `max_detections`, `score_threshold`, `nms_threshold`,
            `agnostic_nms` or `tile_size`.

    Returns:
        The number of the model's detections that the file was checked on.
    """
    path = Path(path).expanduser()
    _check_arguments(model, path, fixed_shape, winograd)
    outputs = OutputFolder(path.parent)
    outputs.check(glob.escape(path.name))
    model = adjusted(model, adjustments)
    model = copy.deepcopy(model).to("cpu", torch.float32).requires_grad_(False)
    check_tile_size(model.config.tile_size)
    for_any_size = Tiled if model.config.tile_size else AnySize
    module = (for_any_size if fixed_shape is None else FixedSize)(model).eval()
    write = partial(_write_onnx, winograd=winograd) if path.suffix == ".onnx" else _write_program
    entries = {"class_names": class_names(model), "threshold": model.threshold, "pixel_range": model.config.pixel_range}
    metadata = {name: json.dumps(value) for name, value in entries.items()}
    images = [
        *_generated_images(model.config.tile_size),
        *each_image(one_or_many(check_images), model.config.pixel_range),
    ]
    for image in images:
        if isinstance(image, Path):
            checked_header(image)  # raises now, not after the work
    with outputs.writing() as scratch, torch.no_grad(), torch.autocast("cpu", enabled=False):
        example = _as_input(images[0], model.config, fixed_shape)
        sizes = [{0: Dim("height", min=1), 1: Dim("width", min=1)}] if fixed_shape is None else None
        with backend("reference"), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # from inside PyTorch and torchvision
            try:
                run = write(module, example, sizes, metadata, scratch / path.name)
            except (GuardOnDataDependentSymNode, torch.onnx.OnnxExporterError) as error:
                if fixed_shape is not None or model.config.backbone in BACKBONES:
                    raise
                raise ValueError(
                    f"PyTorch cannot trace {model.config.backbone} for images of any size: give a fixed shape"
                ) from error
        with backend("torch"):
            return _compare(module, run, (_as_input(image, model.config, fixed_shape) for image in images))


def _check_arguments(model: Detector, path: Path, fixed_shape: Sequence[int] | None, winograd: bool) -> None:
    if not isinstance(model, Detector):
        raise TypeError(f"export takes a detector from tridet.models, got {type(model).__name__}")
    check_threshold(model.threshold)
    if path.suffix not in (".onnx", ".pt2") or path.is_dir():
        raise ValueError(f"the exported model needs the name of a file that ends in .onnx or .pt2, got {path}")
    sides = np.asarray((1, 1, 1) if fixed_shape is None else fixed_shape)
    if sides.shape != (3,) or not np.issubdtype(sides.dtype, np.integer) or sides.min() < 1:
        raise ValueError(f"the fixed shape must be a batch size, a height and a width from 1 up, got {fixed_shape}")
    if winograd and path.suffix != ".onnx":
        raise ValueError(f"Winograd's algorithm is for ONNX files: leave it out for {path.name}")
    if winograd and fixed_shape is not None:
        raise ValueError("Winograd's algorithm is for a file of any image size: leave out either it or the fixed shape")
    if fixed_shape is None and torch.__version__ < ANY_SIZE_NEEDS:
        raise ValueError(f"a file for any image size needs PyTorch {ANY_SIZE_NEEDS}: upgrade it, or give a fixed shape")
    missing = [name for name in _ONNX_PACKAGES if importlib.util.find_spec(name) is None]
    if missing and path.suffix == ".onnx":
        raise ImportError(f"ONNX export needs {', '.join(missing)}: pip install 'tridet[export]'")


def _write_program(module: nn.Module, example: Tensor, sizes: Dims, metadata: dict[str, str], file: Path) -> Runner:
    program = torch.export.export(module, (example,), dynamic_shapes=sizes, strict=False)
    for graph_module in program.graph_module.modules():  # the loop over tiles has a graph of its own
        if isinstance(graph_module, torch.fx.GraphModule):
            _make_portable(graph_module.graph)
    with file.open("wb") as content:
        torch.export.save(program, content, extra_files=metadata)
    return torch.export.load(file).module()


def _make_portable(graph: torch.fx.Graph) -> None:
    for node in list(graph.nodes):
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
        if node.target is torch.sym_sum:  # which PyTorch cannot save
            total, *terms = cast(list[Any], node.args[0])
            for term in terms:
                with graph.inserting_before(node):
                    value = sum(part.meta["val"] if isinstance(part, torch.fx.Node) else part for part in (total, term))
                    total = graph.call_function(operator.add, (total, term))
                    total.meta = node.meta | {"val": value}
            node.replace_all_uses_with(total)
            graph.erase_node(node)


def _write_onnx(
    module: nn.Module, example: Tensor, sizes: Dims, metadata: dict[str, str], file: Path, *, winograd: bool
) -> Runner:
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

    from tridet.exporting.onnx_ops import merge_narrow_convolutions, translations

    for name in ("onnx_ir._convenience", "onnxscript.optimizer"):  # they warn of nothing that a user could change
        logging.getLogger(name).setLevel(logging.ERROR)
    program: Any = torch.onnx.export(
        module,
        (example,),
        dynamic_shapes=sizes,
        output_names=OUTPUTS,
        opset_version=18,
        custom_translation_table=translations(winograd),
        verbose=False,
    )
    merge_narrow_convolutions(program.model.graph)
    RemoveUnusedNodesPass()(program.model)  # the loop over tiles leaves constants, of which onnxruntime would warn
    ClearMetadataAndDocStringPass()(program.model)  # they hold this machine's paths
    program.model.metadata_props.update(metadata)
    program.save(file, external_data=False)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda pixels: [torch.from_numpy(output) for output in session.run(None, {name: pixels.numpy()})]


def _generated_images(tile_size: int) -> Iterator[Image.Image]:
    """A wide, a tall and a square image of coloured blots. With tiles, each is large enough to have seams."""
    random = np.random.default_rng(0)
    for shape in ((10, 17, 3), (15, 11, 3), (12, 12, 3)):
        image = Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8))
        yield image.resize((image.width * tile_size // 8, image.height * tile_size // 8)) if tile_size else image


def _as_input(source: Path | Image.Image, config: ModelConfig, fixed_shape: Sequence[int] | None) -> Tensor:
    """The image at twice the model's size, which all runtimes halve alike.

    For tiles it keeps its size, and a fixed shape gets shifted copies of it.
    """
    image = decode(source, pixel_range=config.pixel_range) if isinstance(source, Path) else source
    if fixed_shape is None and config.tile_size:
        return torch.from_numpy(pixels_of(image))
    if fixed_shape is None:
        height, width = 2 * resized(np.array([image.size[::-1]]), config.min_size, config.max_size)[0]
        return torch.from_numpy(np.array(image.resize((width, height))))
    count, height, width = fixed_shape
    pixels = np.array(image.resize((width, height)))
    return torch.from_numpy(np.stack([np.roll(pixels, shift, 1) for shift in range(count)]))


def _compare(module: nn.Module, run: Runner, examples: Iterable[Tensor]) -> int:
    """Count the compared detections. Rounding can tip a threshold or a near tie in NMS, so a few may differ."""
    compared = 0
    unmatched = 0
    for pixels in examples:
        expected, actual = module(pixels), run(pixels)
        pairs = [(expected, actual)] if pixels.dim() == 3 else zip(zip(*expected), zip(*actual))
        for from_model, from_file in pairs:
            is_in_file = _has_counterpart(Candidates(*from_model), Candidates(*from_file))
            is_in_model = _has_counterpart(Candidates(*from_file), Candidates(*from_model))
            compared += len(is_in_file)
            unmatched += max(int((~is_in_file).sum()), int((~is_in_model).sum()))
    if unmatched > 1 + compared / 20:
        raise ValueError(f"the exported file is not kept: it differs in {unmatched} of {compared} detections")
    return compared


def _has_counterpart(detections: Candidates, others: Candidates) -> Tensor:
    """For each of an image's best detections, whether one of the `others` has its label, box and score."""
    best = detections.scores.argsort(descending=True)[:_COMPARED]
    best = best[detections.labels[best] >= 0]
    boxes, scores, labels = (field[best, None] for field in detections)
    tolerance = 0.1 + 0.005 * (boxes[..., 2:] - boxes[..., :2]).amax(2)
    same_box = (boxes - others.boxes).abs().amax(2) <= tolerance
    same_score = (scores - others.scores).abs() <= 0.002
    return (same_box & same_score & (labels == others.labels)).any(1)
