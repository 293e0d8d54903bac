"""`python -m sim` is the `cachecast` command."""

import sys

from sim.cli import main

if __name__ == "__main__":
    sys.exit(main())
