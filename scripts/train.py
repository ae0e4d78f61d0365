"""Launch a training run. It takes the same arguments as `rlx train`:

python scripts/train.py Mining-10x10 --seeds 8
"""

import sys

from rlx.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
