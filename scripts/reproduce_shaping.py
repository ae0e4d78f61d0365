"""Reproduce the shaping paper. `--help` lists the options."""

import tyro

from papers.shaping import Study, main

if __name__ == "__main__":
    main(tyro.cli(Study))
