"""Numba kernels: the default on a CPU."""
