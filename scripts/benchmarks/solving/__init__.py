"""Benchmarks of `rlx solve`."""
