"""The environment checker, `rlx.check`: it traces an environment, then plays it at random."""
