"""transformers' deformable attention, on `ops.deformable_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tridet.ops.attention.deformable_attention import deformable_attention
from tridet.patch.box_attention import attend_around_boxes
from tridet.patch.derived import Override, made_up

Shapes = Sequence[Sequence[int]]
RELEASE = "transformers 5"


def _made_up_levels(count: int) -> tuple[Shapes, int]:
    shapes = [(2 + level % 2, 4 - level % 3) for level in range(count)]
    return shapes, sum(height * width for height, width in shapes)


class Sampling(Override):
    """The module that only samples, which Deformable DETR, RT-DETR and RF-DETR keep as their attention's `attn`."""

    release = RELEASE

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Shapes,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return deformable_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)

    def made_up_arguments(self, generator: torch.Generator) -> dict[str, Any]:
        shapes, cells = _made_up_levels(2)
        return {
            "value": made_up(generator, 2, cells, 2, 4),
            "value_spatial_shapes": torch.tensor(shapes),
            "value_spatial_shapes_list": shapes,
            "level_start_index": torch.tensor([0, shapes[0][0] * shapes[0][1]]),
            "sampling_locations": made_up(generator, 2, 5, 2, 2, 3, 2),
            "attention_weights": made_up(generator, 2, 5, 2, 2, 3),
            "im2col_step": 64,
        }


class _AroundBoxes(Override):
    """Attention whose points lie around a box, and may vary by level. The stock `forward` reads the device."""

    release = RELEASE
    offset_scale: float
    sampling_offsets: Any

    def attend(self, queries: Tensor, value: Tensor, boxes: Tensor, shapes: Shapes) -> tuple[Tensor, Tensor]:
        """The result and the weights, for `boxes` [B, Q, 1, 4]."""
        _, points, point_scales = self.sampling()
        return attend_around_boxes(self, queries, value, boxes, shapes, points, self.offset_scale, point_scales)

    def sampling(self) -> tuple[str, Sequence[int], Tensor]:
        """The method of sampling, the number of points on each level, and a factor for each point's offset."""
        raise NotImplementedError

    def obstacle(self) -> str | None:
        method = self.sampling()[0]
        return None if method == "default" else f"its sampling is {method}, not bilinear"

    def serves(self, arguments: Sequence[object], named: dict[str, Any]) -> bool:
        """Whether the call is like the decoder's: by keyword, with boxes, and without a mask."""
        is_usual = not arguments and named.get("attention_mask") is None and named["reference_points"].shape[-1] == 4
        return is_usual and self.obstacle() is None

    def made_up_arguments(self, generator: torch.Generator) -> dict[str, Any]:
        shapes, cells = _made_up_levels(len(self.sampling()[1]))
        width = self.sampling_offsets.in_features
        return {
            "hidden_states": made_up(generator, 2, 3, width),
            "encoder_hidden_states": made_up(generator, 2, cells, width),
            "position_embeddings": made_up(generator, 2, 3, width),
            "reference_points": made_up(generator, 2, 3, 1, 4),
            "spatial_shapes": torch.tensor(shapes),
            "spatial_shapes_list": shapes,
        }


class RTDetrV2Attention(_AroundBoxes):
    method: str
    n_points_list: list[int]
    n_points_scale: Tensor
    value_proj: Any
    output_proj: Any

    def sampling(self) -> tuple[str, Sequence[int], Tensor]:
        return self.method, self.n_points_list, self.n_points_scale

    def forward(self, hidden_states: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        if not self.serves(arguments, named):
            return super().forward(hidden_states, *arguments, **named)
        positions = named.get("position_embeddings")
        queries = hidden_states if positions is None else hidden_states + positions
        value = self.value_proj(named["encoder_hidden_states"])
        attended, weights = self.attend(queries, value, named["reference_points"], named["spatial_shapes_list"])
        return self.output_proj(attended), weights


class DFineAttention(_AroundBoxes):
    """It has no projections, and its caller adds the positions."""

    decoder_method: str
    num_points_list: list[int]
    num_points_scale: Tensor

    def sampling(self) -> tuple[str, Sequence[int], Tensor]:
        return self.decoder_method, self.num_points_list, self.num_points_scale

    def forward(self, hidden_states: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        if not self.serves(arguments, named):
            return super().forward(hidden_states, *arguments, **named)
        value = named["encoder_hidden_states"]
        return self.attend(hidden_states, value, named["reference_points"], named["spatial_shapes_list"])


OVERRIDES: dict[str, type[Override]] = {
    "MultiScaleDeformableAttention": Sampling,
    "RTDetrV2MultiscaleDeformableAttention": RTDetrV2Attention,
    "DFineMultiscaleDeformableAttention": DFineAttention,
}
