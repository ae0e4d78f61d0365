"""Turns options into trainers: the config schema, import paths, extensions and sweeps."""
