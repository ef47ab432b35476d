"""Benchmarks. `python -m bench --help` starts here; docs/benchmarks.md has the figures."""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler logs each start and stop
