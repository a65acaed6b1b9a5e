"""The feature pyramid."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelP6P7

from tridet.layers.convolution import Convolution, fold_together
from tridet.layers.layout import is_batch, laid_out_like
from tridet.layers.sequence import read_steps
from tridet.layers.swap import Swapped, can_bypass


def _linear_steps(modules: list[nn.Module]) -> list[Convolution] | None:
    """One step for each module, if each is a convolution with at most a bias or a frozen batch norm."""
    found = []
    for module in modules:
        steps, convolutions = read_steps([module])
        step = steps[0] if len(steps) == len(convolutions) == 1 else None
        if not isinstance(step, Convolution) or step.relu or step.group_norm is not None:
            return None
        found.append(step)
    return found


class FusedFeaturePyramidNetwork(Swapped, FeaturePyramidNetwork):
    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        names, inputs, extra = list(x), list(x.values()), self.extra_blocks
        count = len(inputs)
        p6_p7 = [extra.p6, extra.p7] if extra is not None and can_bypass(extra, LastLevelP6P7) else []
        usual = count == len(self.inner_blocks) and all(is_batch(level) for level in inputs)
        steps = _linear_steps([*self.inner_blocks, *self.layer_blocks, *p6_p7]) if usual else None
        if steps is None:
            return super().forward(x)
        fold_together(steps)
        outputs: list[Tensor] = []
        merged = None
        for index in range(count - 1, -1, -1):
            [merged] = steps[index]([inputs[index]], residual=merged)
            outputs = steps[count + index]([merged]) + outputs
        if p6_p7:
            [p6] = steps[-2]([outputs[-1] if extra.use_P5 else inputs[-1]])
            outputs, names = [*outputs, p6, *steps[-1]([p6.relu()])], [*names, "p6", "p7"]
        elif extra is not None:
            outputs, names = extra([laid_out_like(inputs[0], level) for level in outputs], inputs, names)
        return OrderedDict(zip(names, [laid_out_like(inputs[0], level) for level in outputs]))
