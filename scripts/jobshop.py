"""Compare the JobShop preset with dispatch rules and random play on instance files."""

import tyro

from experiments.jobshop import Study, main

if __name__ == "__main__":
    main(tyro.cli(Study))
