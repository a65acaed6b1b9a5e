"""A plain vision transformer (ViT) as a detector's body, for images of any size."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tridet.models.backbones import vit_neck
from tridet.models.backbones.backbone import Backbone, BuildOptions
from tridet.models.backbones.cpu_attention import fastest_attention

PATCH = 16  # pixels on a side, whatever the classifier had
TAPS = 4  # the blocks are cut into this many stages, and the tokens after each are kept


class ViTBody(nn.Module):
    """Gives one map at stride 16: the normalised tokens after each quarter of the blocks, side by side.

    `net` is timm's `VisionTransformer`, whose names the state dict keeps. The first stage is the
    patch embedding, and each of the other four is a quarter of the blocks.
    """

    resampling: Tensor

    def __init__(self, net: Any, frozen_stages: int) -> None:
        super().__init__()
        self.cls_token, self.reg_token, self.pos_embed = net.cls_token, net.reg_token, net.pos_embed
        self.patch_embed = nn.ModuleDict({"proj": net.patch_embed.proj})
        self.norm_pre, self.blocks = net.norm_pre, net.blocks
        self.grid: tuple[int, int] = net.patch_embed.grid_size  # of the position embedding
        self.taps = [-(-len(self.blocks) * stage // TAPS) for stage in range(1, TAPS + 1)]
        self.register_buffer("resampling", _patch_resampling(net.patch_embed.proj.kernel_size[0]), persistent=False)

        if frozen_stages:
            self.requires_grad_(False)
            self.blocks[[0, *self.taps][frozen_stages - 1] :].requires_grad_()
        # The gradient of bicubic interpolation is summed with atomics on a GPU, so it would differ between runs.
        self.pos_embed.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        embedding: Any = self.patch_embed["proj"]
        filters = self.resampling @ embedding.weight @ self.resampling.T
        patches = F.conv2d(images, filters, embedding.bias, stride=PATCH)
        rows, columns = patches.shape[2:]
        tokens = self.norm_pre(self._with_positions(patches))
        extras = tokens.shape[1] - rows * columns  # the class token and the registers come first
        kept = []
        with fastest_attention(patches):
            for done, block in enumerate(self.blocks, 1):
                tokens = block(tokens)
                kept += [_normalised(tokens[:, extras:]).to(patches.dtype) for tap in self.taps if tap == done]
        return torch.cat(kept, dim=2).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    def _with_positions(self, patches: Tensor) -> Tensor:
        """[B, C, H, W] as tokens [B, extras + H W, C], with the position embedding stretched over the map."""
        placed = self.pos_embed.shape[1] - self.grid[0] * self.grid[1]  # some models also give the extras a position
        grid = self.pos_embed[:, placed:].unflatten(1, self.grid).permute(0, 3, 1, 2)
        positions = F.interpolate(grid, patches.shape[2:], mode="bicubic")
        tokens = (patches + positions).flatten(2).mT  # float32 under autocast, and so are the blocks' sums
        learned = [token for token in (self.cls_token, self.reg_token) if token is not None]
        if not learned:
            return tokens
        extras = torch.cat(learned, dim=1)
        if placed:
            extras = extras + self.pos_embed[:, :placed]
        return torch.cat([extras.expand(len(tokens), -1, -1), tokens], dim=1)


def _normalised(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[2:])


def _patch_resampling(side: int) -> Tensor:
    """R [16, side], such that filters R W R^T answer a resized patch as W answers the patch (Beyer et al., 2023)."""
    identity = torch.eye(side, dtype=torch.float32, device="cpu")
    resize = F.interpolate(identity[None, None], (PATCH, side), mode="bicubic", antialias=True)[0, 0]
    return torch.linalg.pinv(resize).T.to(torch.get_default_device(), torch.get_default_dtype()).contiguous()


def vit_backbone(
    create: Callable[[], nn.Module], width: int, weights: str | Callable[[], Mapping[str, Tensor]], **declared: Any
) -> Backbone:
    """The backbone on the transformer that `create` makes, whose tokens have `width` channels."""

    def build(options: BuildOptions, maps: Sequence[int]) -> nn.Module:
        return ViTBody(create(), options.frozen_stages)

    def neck(maps: Sequence[int]) -> nn.Module:
        return vit_neck.ViTNeck(TAPS * width, finest_stride=vit_neck.STRIDES[maps[0]])

    return Backbone(
        build=build,
        neck=neck,
        strides=vit_neck.STRIDES,
        channels=vit_neck.CHANNELS,
        weights=weights,
        size_multiple=PATCH,
        takes_norm_eps=False,
        **declared,
    )
