"""Exporting a policy as a program that runs without rlx."""
