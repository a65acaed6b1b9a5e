"""How `export` writes some of PyTorch's ops in ONNX. Importing this needs the extra `export`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import torch
import torchvision  # noqa: F401 (registers its ops)
from onnx import TensorProto, numpy_helper
from onnxscript import BOOL, FLOAT, INT64, UINT8
from onnxscript import opset18 as onnx
from onnxscript.onnx_types import TensorType

from tridet.exporting.onnx_nms import grouped_nms
from tridet.runtime.torch_internals import ANTIALIASED_RESIZE

Translations = dict[Callable[..., object], Callable[..., object]]  # for each op, the function that writes it
_BLOCK = 8  # resized rows that one matrix product computes
_PEAK = 2**15  # the resizing triangle's height, as an integer that float16 holds
_FEW_FILTERS = 16  # onnxruntime pads a convolution's filters to a multiple of 8 or 16
_TILE = 4  # output rows that Winograd's algorithm computes together
_POINTS = (0, 1, -1, 0.5, -2)  # where it evaluates its polynomials, besides infinity; chosen for small errors
_FEWEST_CHANNELS = 128  # with fewer, its transforms cost about as much as it saves


def translations(winograd: bool = False) -> Translations:
    """The ops that PyTorch's exporter lacks, and those whose usual form is slow or does not convert to float16."""
    table: Translations = {
        torch.ops.tridet.onnx_nms.default: grouped_nms,
        torch.ops.torchvision.roi_pool.default: _roi_pool,
        torch.ops.aten.sort.stable: _stable_sort,
        torch.ops.aten.isfinite.default: _is_finite,
        torch.ops.aten.addcmul.default: _addcmul,
        torch.ops.aten.group_norm.default: _group_norm,
    }
    if ANTIALIASED_RESIZE is not None:
        table[ANTIALIASED_RESIZE] = _resize
    if winograd:
        table[torch.ops.aten.conv2d.default] = _convolve
    return table


def merge_narrow_convolutions(graph: ir.Graph) -> None:
    """Predictors of a few filters that read the same maps, such as distances and center-ness, become one."""
    by_input = defaultdict(list)
    for node in graph:
        if node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1:
            maps, weight, *bias = node.inputs
            if weight.is_initializer() and not any(bias):
                by_input[maps, weight.shape[1:], str(dict(node.attributes))].append(node)
    for (maps, *_), nodes in by_input.items():
        weights = [node.inputs[1] for node in nodes]
        counts = [weight.shape[0] for weight in weights]
        if len(nodes) == 1 or sum(counts) > _FEW_FILTERS:
            continue
        tape = ir.tape.Tape()
        merged = tape.op("Conv", [maps, tape.op("Concat", weights, {"axis": 0})], nodes[0].attributes)
        sizes = tape.op("Constant", [], {"value_ints": counts})
        parts = tape.op_multi_out("Split", [merged, sizes], {"axis": 1}, num_outputs=len(nodes))
        outputs = [node.outputs[0] for node in nodes]
        ir.convenience.replace_nodes_and_values(graph, nodes[0], nodes, tape.nodes, outputs, parts)


def _roi_pool(level: FLOAT, rois: FLOAT, scale: float, height: int, width: int) -> tuple[FLOAT, FLOAT]:
    maxima = onnx.MaxRoiPool(level, rois, pooled_shape=(height, width), spatial_scale=scale)
    return maxima, maxima  # nothing reads the second, which is the argmax


def _stable_sort(values: TensorType, stable: bool, dim: int = -1, descending: bool = False) -> tuple[TensorType, INT64]:
    return onnx.TopK(values, onnx.Gather(onnx.Shape(values), [dim]), axis=dim, largest=descending)


def _is_finite(values: FLOAT) -> BOOL:
    """In opset 18, `IsInf` does not take float16, so a converted file would not load."""
    return onnx.Less(onnx.Abs(values), math.inf)


def _addcmul(shift: FLOAT, values: FLOAT, scale: FLOAT) -> FLOAT:
    """Multiply and then add, the order that onnxruntime folds into a convolution."""
    return onnx.Add(onnx.Mul(values, scale), shift)


def _group_norm(
    maps: FLOAT,
    groups: int,
    weight: FLOAT | None = None,
    bias: FLOAT | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> FLOAT:
    """Its scale and shift are a depthwise convolution, which onnxruntime runs in one pass with the ReLU after it."""
    ones, zeros = _constant(np.ones(groups)), _constant(np.zeros(groups))
    normalised = onnx.InstanceNormalization(onnx.Reshape(maps, [0, groups, -1]), ones, zeros, epsilon=eps)
    if weight is None:
        weight = _constant(np.ones(maps.shape[1]))
    filters = onnx.Reshape(weight, [-1] + [1] * (len(maps.shape) - 1))
    return onnx.Conv(onnx.Reshape(normalised, onnx.Shape(maps)), filters, bias, group=maps.shape[1])


def _convolve(
    maps: FLOAT,
    weight: FLOAT,
    bias: FLOAT | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> FLOAT:
    stride, padding, dilation = (np.broadcast_to(sides, 2).tolist() for sides in (stride, padding, dilation))
    outputs, inputs, *kernel = weight.shape
    is_usual = kernel == [3, 3] and stride == padding == dilation == [1, 1] and groups == 1
    if not (is_usual and maps.shape[0] == 1 and min(inputs, outputs) >= _FEWEST_CHANNELS):
        return onnx.Conv(maps, weight, bias, strides=stride, pads=padding * 2, dilations=dilation, group=groups)
    convolved = _winograd(maps, weight)
    return convolved if bias is None else onnx.Add(convolved, onnx.Unsqueeze(bias, [1, 2]))


def _winograd(level: FLOAT, weight: FLOAT) -> FLOAT:
    """A padded 3x3 convolution of [1, C, H, W] with half the multiplications: F(4, 3) of Lavin and Gray, CVPR 2016.

    Down each column, six rows d and a filter's three rows g give four rows, A^T [(G g) * (B^T d)].
    Along the rows, each of those six products stays a convolution.
    """
    outputs, inputs, _, _ = weight.shape
    span = _TILE + 2
    a_t, g, b_t = map(_constant, (_powers(_TILE).T, _powers(3), np.linalg.inv(_powers(span)).T))
    filters = onnx.MatMul(g, weight)  # [outputs, inputs, span, 3], which a runtime computes once, as it loads the file
    filters = onnx.Reshape(onnx.Transpose(filters, perm=[2, 0, 1, 3]), [span * outputs, inputs, 1, 3])

    height, width = onnx.Shape(level, start=2, end=3), onnx.Shape(level, start=3)
    padded = onnx.Pad(level, [1, _TILE], axes=[2])
    rows = onnx.Flatten(padded, axis=3)  # of one channel after another
    channel_starts = onnx.Mul(np.arange(inputs).tolist(), onnx.Shape(padded, start=2, end=3))
    tile_starts = onnx.Unsqueeze(channel_starts, [1]) + onnx.Range(0, onnx.Squeeze(height), _TILE)
    tiles = onnx.Gather(rows, tile_starts + onnx.Unsqueeze(list(range(span)), [1, 2]))  # [span, inputs, tiles, W]

    tiles = _reshaped(onnx.MatMul(b_t, onnx.Flatten(tiles)), 1, span * inputs, -1, width)
    products = onnx.Conv(tiles, filters, pads=[0, 1, 0, 1], group=span)  # [1, span * outputs, tiles, W]
    rows = _reshaped(onnx.MatMul(a_t, onnx.Reshape(products, [span, -1])), _TILE, -1, width)
    rows = _reshaped(onnx.Transpose(rows, perm=[1, 0, 2]), 1, outputs, -1, width)
    return onnx.Slice(rows, [0], height, [2])


def _powers(count: int) -> np.ndarray:
    """The matrix from a polynomial's `count` coefficients to its values at `_POINTS` and at infinity."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _constant(matrix: np.ndarray) -> FLOAT:
    return onnx.Constant(value=numpy_helper.from_array(matrix.astype(np.float32)))


def _resize(image: UINT8, size: Sequence[INT64], align_corners: bool) -> UINT8:
    """One uint8 [1, 3, H, W] image, bilinearly with antialiasing: first its width and then its height, as in PyTorch.

    ONNX's own `Resize` can do this too, but onnxruntime computes it one value at a time.
    """
    height, width = size
    rows = onnx.Flatten(onnx.Transpose(image, perm=[0, 2, 3, 1]), axis=2)  # [H, W * 3]
    columns = _reshaped(onnx.Transpose(rows), onnx.Shape(image, start=3), -1)  # [W, 3 * H]
    columns = _resize_rows(columns, width)
    rows = onnx.Transpose(_reshaped(columns, -1, onnx.Shape(rows, end=1)))  # [H, width * 3]
    rows = _resize_rows(rows, height)
    return onnx.Transpose(_reshaped(rows, 1, height, width, 3), perm=[0, 3, 1, 2])


def _reshaped(values: TensorType, *sides: int | INT64) -> TensorType:
    vectors = [onnx.Reshape(onnx.Cast(side, to=TensorProto.INT64), [1]) for side in sides]
    return onnx.Reshape(values, onnx.Concat(*vectors, axis=0))


def _resize_rows(rows: UINT8, count: INT64) -> UINT8:
    """uint8 [N, M] to [count, M]. A new row is a mean of old ones, weighted by a triangle around its centre.

    Positions are integers, which stay exact when the file is converted to float16. Their unit is the `2 * count`th
    part of an old row, and the first old row's centre is at 0.
    """
    old, new = onnx.Shape(rows, end=1), _reshaped(count, 1)
    zero, one, two, block, peak = (onnx.Constant(value_int=value) for value in (0, 1, 2, _BLOCK, _PEAK))
    pitch = two * new  # from one old row to the next
    radius = two * onnx.Max(old, new)
    targets = _reshaped(onnx.Range(zero, onnx.Squeeze(_divide_up(new, block) * block), one), -1, _BLOCK, 1)
    centres = (two * onnx.Min(targets, new - one) + one) * old - new  # [blocks, _BLOCK, 1]

    # Each block reads a window of the old rows, which is shifted where it would pass an end.
    window = onnx.Min(_divide_up(radius + (block - one) * two * old + radius, pitch), old)
    starts = onnx.Min(_divide_up(onnx.Max(onnx.ReduceMin(centres, [1]) - radius, zero), pitch), old - window)
    sources = starts + onnx.Range(zero, onnx.Squeeze(window), one)  # [blocks, 1, window]
    heights = onnx.Max(radius - onnx.Abs(sources * pitch - centres), zero) * peak / radius
    weights = onnx.Cast(heights, to=TensorProto.FLOAT) * onnx.Constant(value_float=1 / _PEAK)
    weights = weights / onnx.ReduceSum(weights, [2])  # [blocks, _BLOCK, window]

    windows = onnx.Gather(rows, onnx.Squeeze(sources, [1]))  # [blocks, window, M]
    means = onnx.MatMul(weights, onnx.Cast(windows, to=TensorProto.FLOAT))
    half, white = (onnx.Constant(value_float=value) for value in (0.5, 255.0))
    rounded = onnx.Cast(onnx.Clip(means + half, None, white), to=TensorProto.UINT8)  # bfloat16 rounds 255.5 to 256
    return onnx.Slice(onnx.Flatten(rounded, axis=2), [0], new)


def _divide_up(values: INT64, divisor: INT64) -> INT64:
    return onnx.Div(onnx.Sub(onnx.Add(values, divisor), 1), divisor)
