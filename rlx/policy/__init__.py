"""Policies: acting, evaluation and search, independent of the training algorithm."""
