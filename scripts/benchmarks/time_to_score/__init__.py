"""The time-to-score benchmark: how long rlx and a baseline take to reach a target return."""
