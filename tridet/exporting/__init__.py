"""Writing a detector as a file that runs without tridet."""

from tridet.exporting.writing import export

__all__ = ["export"]
