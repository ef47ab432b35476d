"""Device functions that several kernels share. csrc/math has the same algebra."""
