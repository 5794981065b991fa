"""`advsieve calibrate`: a guard with a new threshold, from clean pictures."""

import shutil
from argparse import Namespace

from advsieve.cli.numbers import number
from advsieve.cli.pictures import find_files, open_guard
from advsieve.files import set_aside
from advsieve.guard.calibration import check_calibration_size
from advsieve.guard.manifest import MANIFEST


def run(options: Namespace) -> int:
    rate, paths = number(options.false_alarm, "--false-alarm"), list(find_files(options.paths))
    check_calibration_size(len(paths), rate)
    before = (guard := open_guard(options)).threshold
    guard.calibrate(paths, rate)
    if (options.output / MANIFEST).is_file():
        kept = set_aside(options.output, ())
        for path in (options.output / MANIFEST, *options.output.glob("weights-*.safetensors")):
            shutil.copy2(path, kept)
        print(f"The guard that was there is kept in {kept}")
    guard.save(options.output)
    count = guard.calibration.scores.shape[1] if guard.calibration else 0
    print(
        f"The threshold went from {before:.3f} to {guard.threshold:.3f}, for at most {100 * rate:g}% "
        f"false alarms on pictures like these {count:,}.\nGuard: {options.output}"
    )
    return 0
