"""Fused Triton kernels for FCOS and Faster R-CNN."""

from tridet import ops
from tridet.ops.backend import backend
from tridet.structures import Batch, Detections, Targets
from tridet.version import __version__

__all__ = ["Batch", "Detections", "Targets", "__version__", "backend", "ops"]
