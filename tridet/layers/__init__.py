"""Fused forms of the layers between the convolutions, for tridet's own models and accelerated ones alike."""
