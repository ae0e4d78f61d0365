"""Reproductions of the masking paper and the shaping paper."""
