"""Cython kernels, and their dispatch by instruction set."""
