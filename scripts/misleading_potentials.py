"""Train with misleading potentials, and compare the returns with unshaped training."""

import tyro

from experiments.misleading_potentials import main

if __name__ == "__main__":
    tyro.cli(main)
