"""The experiments behind docs/results, other than benchmarks and paper reproductions."""
