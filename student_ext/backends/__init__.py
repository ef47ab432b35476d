"""From a checked call to the kernels of a backend. Start at passes.py."""

from student_ext.backends.choice import choose, fastest, kernels, settle, why_missing

__all__ = ["choose", "fastest", "kernels", "settle", "why_missing"]
