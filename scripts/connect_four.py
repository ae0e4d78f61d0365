"""Measure the error rate of a Connect Four policy on solved positions."""

import tyro

from experiments.connect_four import main

if __name__ == "__main__":
    tyro.cli(main)
