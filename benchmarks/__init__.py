"""Benchmarks. `python -m benchmarks --list` lists them."""
