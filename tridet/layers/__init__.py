"""Fused forms of the layers between the convolutions, for tridet's own models and accelerated ones alike."""

from tridet.layers.backbone import fuse
from tridet.layers.heads import run_levels
from tridet.layers.precision import compute_dtype

__all__ = ["compute_dtype", "fuse", "run_levels"]
