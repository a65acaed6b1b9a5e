"""The former place of `Reporter`."""

from tridet.runtime.reporter import Reporter

__all__ = ["Reporter"]
