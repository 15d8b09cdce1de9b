"""Benchmarks. `python -m bench --help` lists the cases; docs/benchmarks.md gives the method."""
