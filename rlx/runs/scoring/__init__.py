"""Scoring agents, independently of any run directory."""
