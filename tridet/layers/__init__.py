"""Fused forms of the layers between the convolutions, for tridet's own models and accelerated ones alike."""

from tridet.layers.backbone import fuse
from tridet.layers.precision import compute_dtype
from tridet.layers.sequence import run_levels

__all__ = ["compute_dtype", "fuse", "run_levels"]
