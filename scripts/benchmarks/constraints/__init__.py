"""Benchmarks of hard constraints, cost limits and continuous bounds."""
