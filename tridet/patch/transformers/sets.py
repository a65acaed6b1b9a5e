"""What the losses of transformers' detectors share: their targets and their sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tridet.patch.made_up import MadeUp

Config = Any  # a `PreTrainedConfig`
Labels = Sequence[Mapping[str, Tensor]]  # for each image, `class_labels` and `boxes`
Losses = tuple[Tensor, dict[str, Tensor], list[dict[str, Tensor]] | None]  # the total, the dict, the auxiliary outputs
Arguments = dict[str, Any]  # of a loss function

MADE_UP_COUNTS = (3, 0, 2)  # boxes in each image


def as_targets(labels: Labels) -> list[dict[str, Tensor]]:
    return [{"boxes": image["boxes"], "labels": image["class_labels"]} for image in labels]


def with_final_set(
    stacks: tuple[Tensor, Tensor], finals: tuple[Tensor, Tensor]
) -> tuple[list[Tensor], list[Tensor], int]:
    """Logits and boxes as lists of sets, and the final set's index. Stacks are [S, B, Q, ·].

    Slicing a stack would cost launches in the backward pass. So it stays whole, and the final set follows it unless
    it is a view of the stack's last.
    """
    count = stacks[0].shape[0]
    if all(map(_is_last_of, finals, stacks)):
        return [stacks[0]], [stacks[1]], count - 1
    return [stacks[0], finals[0]], [stacks[1], finals[1]], count


def _is_last_of(final: Tensor, stack: Tensor) -> bool:
    address = stack.data_ptr() + (stack.shape[0] - 1) * stack.stride(0) * stack.element_size()
    same_layout = final.shape == stack.shape[1:] and final.stride() == stack.stride()[1:]
    return same_layout and final.data_ptr() == address and final.requires_grad == stack.requires_grad


def auxiliary_outputs(**stacks: Tensor) -> list[dict[str, Tensor]]:
    """A dict for each set of the shortest stack."""
    return [dict(zip(stacks, tensors)) for tensors in zip(*[stack.unbind() for stack in stacks.values()])]


def made_up_labels(made_up: MadeUp, counts: Sequence[int], classes: int) -> Labels:
    return [{"class_labels": made_up.classes(n, classes), "boxes": made_up.boxes(n).detach()} for n in counts]
