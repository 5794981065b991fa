"""The benchmarks are too slow for CI, but their shared inputs must keep up with the package."""

import subprocess
import sys
from pathlib import Path

_DISTINCT_CROPS = """
from benchmarks import __main__, detection, uploads
from benchmarks.measure import photo_crops
crops = photo_crops(12, 32)
print(len(crops.unique(dim=0)), 0 <= crops.min() < 0.1 and 0.9 < crops.max().item() < 1.001)
"""


def test_the_benchmarks_import_and_get_distinct_photo_crops():
    command, root = [sys.executable, "-c", _DISTINCT_CROPS], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["12", "True"], done.stderr
