"""Benchmarks of the training loop: its throughput, its phases and its optimizations."""
