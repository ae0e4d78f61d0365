"""Searching for the best plan for one instance of a deterministic problem, within a time limit."""
