"""Benchmarks. `python -m bench --help` starts here; docs/benchmarks.md has the figures."""
