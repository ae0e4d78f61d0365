"""A common benchmark interface to rlx and to each baseline library."""
