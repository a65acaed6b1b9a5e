"""Triton kernels and their launchers. Arguments arrive checked from `tridet.ops`."""
