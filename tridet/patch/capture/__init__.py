"""Replaying a model's forward and backward passes as CUDA graphs, inside someone else's loop, for any library."""

from tridet.patch.capture.replayer import Replayer

__all__ = ["Replayer"]
