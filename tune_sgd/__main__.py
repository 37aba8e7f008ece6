"""`python -m tune_sgd` is the tune-sgd command."""

import sys

from tune_sgd.cli import main

if __name__ == "__main__":
    sys.exit(main())
