"""Triton kernels, which work on a whole batch at once."""
