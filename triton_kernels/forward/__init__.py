"""The kernels of the forward pass, each below its launcher. backend.py gives their order."""
