"""The kernels of the backward pass, each below its launcher. backend.py gives their order."""
