"""Runs Metal kernels, unchanged, on the CPU and under a sanitizer."""
