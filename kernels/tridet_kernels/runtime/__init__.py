"""Declaring, compiling, tuning and launching kernels."""
