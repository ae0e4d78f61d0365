"""Measure the effect of each difference between the masking paper's code and standard PPO."""

import tyro

from papers.masking_differences import main

if __name__ == "__main__":
    tyro.cli(main)
