"""Train tic-tac-toe by self-play, and compute the exact probability of losing to optimal play."""

import tyro

from experiments.tic_tac_toe import main

if __name__ == "__main__":
    tyro.cli(main)
