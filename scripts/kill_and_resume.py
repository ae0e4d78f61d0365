"""Check that a run that is killed and resumed equals an uninterrupted run."""

import tyro

from experiments.kill_and_resume import main

if __name__ == "__main__":
    tyro.cli(main)
