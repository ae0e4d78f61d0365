"""Reproduce the masking paper. `--help` lists the options."""

import sys

import tyro

from papers.masking import Study, main

if __name__ == "__main__":
    try:
        main(tyro.cli(Study))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
