"""What the GPU kernels' compiled code shows without a GPU: `python -m bench.compiled`."""
