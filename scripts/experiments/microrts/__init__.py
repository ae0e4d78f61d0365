"""The µRTS experiments that scripts/microrts.py runs."""
