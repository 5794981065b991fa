"""The same as `advsieve evaluate`. Add --help to see the settings."""

import sys

from advsieve.cli.main import launch

if __name__ == "__main__":
    launch("evaluate", sys.argv[1:])
