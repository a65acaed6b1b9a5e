"""Fused forms of the layers between the convolutions, for tridet's own models and accelerated ones alike."""

from tridet.fusion.backbone import fuse
from tridet.fusion.executor.network import compute_dtype
from tridet.fusion.normed import conv_norm_act, fuse_norms

__all__ = ["compute_dtype", "conv_norm_act", "fuse", "fuse_norms"]
