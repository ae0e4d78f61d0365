"""Benchmarks of the default preset and of `rlx tune`, on tasks without a preset."""
