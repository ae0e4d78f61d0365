"""Evaluating the policies of a run: statistics, replays, comparisons and ratings."""
