"""The trainer behind `student-ext train`, `predict`, `grid` and `demo`.

Its modules need the `train` extra; this one, `cli` and `settings` do not.
"""
