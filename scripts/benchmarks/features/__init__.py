"""Benchmarks of the commands, the adapters and individual features."""
