"""`advsieve cache`."""

import shutil
from argparse import Namespace

from advsieve.files import cache_folder


def run(options: Namespace) -> int:
    stages = cache_folder() / "stages"
    sizes = {
        each.name: sum(file.stat().st_size for file in each.iterdir()) for each in sorted(stages.glob("*/"))
    }
    for name, size in (sizes | {"total": sum(sizes.values())}).items():
        print(f"{size / 1e6:10,.1f} MB  {name}")
    if options.clear and sizes:
        for name in sizes:
            shutil.rmtree(stages / name)
    print(f"Cleared {stages}" if options.clear else f"In {stages}. Add --clear to empty it.")
    return 0
