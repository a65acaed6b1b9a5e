"""Drop-ins for `torchvision.ops`, and the fused ops that detectors are built from."""

from tridet.fcos_config import FCOSConfig
from tridet.ops.fcos_assign import FCOSAssignment, fcos_assign
from tridet.ops.fcos_loss import fcos_loss
from tridet.ops.normalize_images import normalize_images

__all__ = [
    "FCOSAssignment",
    "FCOSConfig",
    "fcos_assign",
    "fcos_loss",
    "normalize_images",
]
