"""The benchmarks that scripts/benchmark.py runs, and their shared helpers."""
