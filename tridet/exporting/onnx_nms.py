"""NMS within each class or level, in ONNX. Importing this needs the extra `export`."""

from __future__ import annotations

from onnx import TensorProto
from onnxscript import FLOAT, INT64
from onnxscript import opset18 as onnx


def grouped_nms(boxes: FLOAT, groups: INT64, threshold: float, limit: int | INT64) -> INT64:
    """The indices of the first `limit` of the sorted [N, 4] boxes that survive. `groups` are not negative.

    Each group is one row of the batch of `NonMaxSuppression`. Moving the groups apart instead would round their
    coordinates away in float16, and on the op's class axis every class would need a score for every box.
    """
    limit = onnx.Reshape(onnx.Cast(limit, to=TensorProto.INT64), [1])
    # One more box, in a group of its own, keeps every tensor from being empty. It survives last, and is dropped.
    boxes = onnx.Pad(boxes, [0, 0, 1, 0])
    groups = onnx.Pad(onnx.Add(groups, [1]), [0, 1])
    count = onnx.Shape(groups)
    keys = _ascending(onnx.Add(onnx.Mul(groups, count), _range(count)))
    groups, indices = onnx.Div(keys, count), onnx.Mod(keys, count)  # by group, and best first within it

    previous = onnx.Pad(onnx.Slice(groups, [0], [-1]), [1, 0], -1)
    starts = onnx.Transpose(onnx.NonZero(onnx.Greater(groups, previous)))  # [groups, 1]
    ends = onnx.Concat(onnx.Slice(starts, [1], count), onnx.Unsqueeze(count, [0]), axis=0)
    ranks = _range(onnx.ReduceMax(onnx.Sub(ends, starts)))  # [the largest group's size]
    places = onnx.Add(starts, ranks)
    members = onnx.Gather(indices, onnx.Min(places, onnx.Sub(ends, [1])))  # [groups, ranks]

    # These scores only give the order. Padding scores 0, which fails the score threshold.
    priorities = onnx.Reciprocal(onnx.Cast(onnx.Add(ranks, [1]), to=TensorProto.FLOAT))
    scores = onnx.Unsqueeze(onnx.Mul(onnx.Cast(onnx.Less(places, ends), to=TensorProto.FLOAT), priorities), [1])
    selected = onnx.NonMaxSuppression(onnx.Gather(boxes, members), scores, limit, [threshold], [0.0])
    survivors = onnx.GatherND(members, onnx.Gather(selected, [0, 2], axis=1))  # a row is group, class 0, rank
    return onnx.Slice(onnx.Slice(_ascending(survivors), [0], [-1]), [0], limit)


def _range(count: INT64) -> INT64:
    return onnx.Range(0, onnx.Squeeze(count), 1)


def _ascending(values: INT64) -> INT64:
    return onnx.TopK(values, onnx.Shape(values), largest=False)[0]
