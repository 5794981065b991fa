"""The same as `advsieve train`. Add --help to see the settings."""

import sys

from advsieve.cli.main import launch

if __name__ == "__main__":
    launch("train", sys.argv[1:])
