"""Compute the exact exploitability of a Kuhn or Leduc poker policy."""

import tyro

from experiments.poker import main

if __name__ == "__main__":
    tyro.cli(main)
