"""The public name of `tridet.core.structures`' marker for locations that no loss counts."""

from tridet.core.structures import IGNORED

__all__ = ["IGNORED"]
