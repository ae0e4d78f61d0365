"""Environments that are used only by benchmarks."""
