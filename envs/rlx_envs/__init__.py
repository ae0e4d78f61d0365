"""The built-in environments, which `rlx.make` discovers through entry points."""
