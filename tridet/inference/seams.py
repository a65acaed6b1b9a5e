"""From the detections in an image's tiles to the image's own, in which no seam shows.

1. A tile answers for the boxes whose centres lie in its core. An object that fits in an overlap is whole in that tile,
   and the pieces of it that other tiles see are dropped.
2. A wider object is cut in every tile. Each piece grows to hold the box that continues it in the next tile or, if there
   is none, on the next level.
3. NMS removes the copies that this leaves.

Time and memory grow linearly with the tiles, but for NMS, which gets only the boxes near seams.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tridet.inference.tiles import OVERLAP_DIVISOR, Tiles
from tridet.models.config import ModelConfig
from tridet.ops.detections.candidates import Candidates
from tridet.ops.detections.nms import batched_nms
from tridet.runtime.torch_internals import is_exporting

_CENTRE_SLACK = 0.1  # of a box's size, by which two tiles may disagree on its centre without both dropping it
_CUT_MARGIN = 0.03  # of a tile's span: a box that ends this near an inner edge may go on beyond it
_SAME_OBJECT = 0.5  # the IoU of two boxes, within the part of the image that both of their tiles show
_THINNEST = 4  # network pixels: a coarse level's thinner box is too rough for NMS to know its copy
_GROWTH_ROUNDS = 8  # how many seams a piece can grow across
_PAIRS_AT_ONCE = 2**20


def merge_tiles(detections: Candidates, tiles: Tiles, config: ModelConfig) -> Candidates:
    """[T, K] detections in the resized tiles' pixels, padded with label -1, as [N] in the image's, best first."""
    boxes, scores, labels = detections
    is_resolved = (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= _THINNEST
    windows = tiles.windows.float()[:, None]
    shapes = (windows[..., 2:] - windows[..., :2]).repeat(1, 1, 2)
    boxes = boxes * (shapes / tiles.sizes.flip(1).repeat(1, 2)[:, None])
    boxes = boxes.clamp(min=0).minimum(shapes) + windows[..., :2].repeat(1, 1, 2)
    is_real = (labels >= 0) & scores.isfinite() & boxes.isfinite().all(2)
    detections = Candidates(boxes, scores.where(is_real, 0), labels.where(is_real, -1))

    # An object of up to half a finer tile is mostly in view in one of those, which see it in more detail.
    is_large = (2 * _longer_sides(boxes) >= tiles.finer_spans[:, None]) & is_resolved
    is_kept = is_real & (is_large | (tiles.finer_spans == 0)[:, None]) & _is_centred_in(boxes, tiles.cores[:, None])
    boxes = _joined(detections, is_kept, tiles, config.agnostic_nms)

    # A box inside its core can have a copy only on another level, where all are large.
    leaves_core = (_outwards(boxes) > _outwards(tiles.cores[:, None])).any(2)
    may_have_copy = leaves_core | (_longer_sides(boxes) > config.tile_size / OVERLAP_DIVISOR)
    boxes, scores, labels = boxes.flatten(0, 1), scores.flatten(), labels.flatten()
    contested = _indices(is_kept & may_have_copy)
    groups = torch.zeros_like(labels) if config.agnostic_nms else labels
    survivors = _survivors(boxes[contested], scores[contested], groups[contested], config.nms_threshold)
    rows = torch.cat([_indices(is_kept & ~may_have_copy), contested[survivors]])
    rows = rows[scores[rows].argsort(descending=True, stable=True)]
    return Candidates(boxes[rows], scores[rows], labels[rows])


def _joined(detections: Candidates, is_kept: Tensor, tiles: Tiles, any_class: bool) -> Tensor:
    """The [T, K] boxes, of which each kept one that a seam cuts has grown to hold the other pieces of its object."""
    edges = _outwards(detections.boxes)
    gaps = _outwards(tiles.windows.float())[:, None] - edges
    is_cut = is_kept[..., None] & (tiles.neighbours[:, None] >= 0) & (gaps < _CUT_MARGIN * tiles.spans[:, None, None])
    slots = edges.shape[1]
    edges = edges.flatten(0, 1)
    # For each side of each box, the box that continues it: at first itself.
    partners = torch.arange(4 * edges.shape[0], device=edges.device) // 4
    cuts = _indices(is_cut)
    for sides in [cuts] if is_exporting() else cuts.split(max(1, _PAIRS_AT_ONCE // slots)):
        pieces = sides // 4
        homes = pieces // slots
        chosen = pieces
        for others in (tiles.parents[homes], tiles.neighbours[homes, sides % 4]):  # the later is preferred
            fits = _fits(detections, pieces, homes, others, tiles, any_class)
            chosen = (others * slots + fits.argmax(1)).where(fits.amax(1) > 0, chosen)
        partners = partners.scatter(0, sides, chosen)
    for _ in range(_GROWTH_ROUNDS):
        edges = edges.maximum(edges[partners.view(-1, 4)].amax(1))
    return _outwards(edges).view(-1, slots, 4)


def _fits(
    detections: Candidates, pieces: Tensor, homes: Tensor, others: Tensor, tiles: Tiles, any_class: bool
) -> Tensor:
    """[P, K]: how well each box in a piece's other tile continues it, or 0 if it does not."""
    boxes, scores, labels = detections
    windows = _outwards(tiles.windows.float())
    in_both = windows[homes].minimum(windows[others])
    piece = _outwards(boxes.flatten(0, 1)[pieces]).minimum(in_both)[:, None]
    other = _outwards(boxes[others]).minimum(in_both[:, None])
    intersection = _area(piece.minimum(other))
    iou = intersection / (_area(piece) + _area(other) - intersection)
    is_same_object = iou > _SAME_OBJECT
    if not any_class:
        is_same_object = is_same_object & (labels[others] == labels.flatten()[pieces][:, None])
    return (iou * scores[others]).where(is_same_object, 0)


def _survivors(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """The indices that NMS keeps. One more box, in a group of its own, keeps an exported graph's from being none."""
    count = boxes.shape[0]
    boxes, scores = torch.cat([boxes, boxes.new_zeros(1, 4)]), torch.cat([scores, scores.new_zeros(1)])
    kept = batched_nms(boxes, scores, torch.cat([groups + 1, groups.new_zeros(1)]), threshold)
    return kept[kept < count]


def _is_centred_in(boxes: Tensor, cores: Tensor) -> Tensor:
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    slack = _CENTRE_SLACK * (boxes[..., 2:] - boxes[..., :2])
    return ((centres + slack >= cores[..., :2]) & (centres - slack <= cores[..., 2:])).all(-1)


def _outwards(boxes: Tensor) -> Tensor:
    """Between xyxy and (-x1, -y1, x2, y2), in which the hull of boxes is a maximum and their intersection a minimum."""
    return torch.cat([-boxes[..., :2], boxes[..., 2:]], -1)


def _area(edges: Tensor) -> Tensor:
    sides = (edges[..., :2] + edges[..., 2:]).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def _longer_sides(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amax(-1)


def _indices(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero()[:, 0]
