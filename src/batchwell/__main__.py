"""`python -m batchwell`."""

import sys

from batchwell.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
