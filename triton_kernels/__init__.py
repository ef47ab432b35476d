"""Triton kernels for the Student loss, and their launchers."""
