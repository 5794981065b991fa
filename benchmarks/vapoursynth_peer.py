"""Times vapoursynth-bm3dcpu. It needs Python 3.12, so it runs in an environment of its own.

Each line of standard input is a JSON job: `source` and `target` .npy paths, `sigma` on the plug-in's
scale, `step`, `radius` and `threads`. The answer is a line with the seconds taken. Filling and reading
the frames, and the colour transform, are left out of the time.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import vapoursynth as vs


def run(source: str, target: str, sigma: float, step: int, radius: int, threads: int) -> float:
    planes, core = np.load(source), vs.core
    count, channels, height, width = planes.shape
    core.num_threads = threads

    def fill(n: int, f: Any) -> Any:
        frame = f.copy()
        for channel in range(channels):
            np.asarray(frame[channel])[:] = planes[n, channel]
        return frame

    blank = core.std.BlankClip(
        width=width, height=height, length=count, format=vs.YUV444PS if channels == 3 else vs.GRAYS
    )
    clip = core.std.ModifyFrame(blank, blank, fill)
    core.std.SetVideoCache(clip, mode=1, fixedsize=1, maxsize=count)
    for index in range(count):
        clip.get_frame(index)

    settings = {"sigma": sigma, "block_step": step, "bm_range": radius, "chroma": channels == 3}
    final = core.bm3dcpu.BM3D(clip, ref=core.bm3dcpu.BM3D(clip, **settings), **settings)
    start = time.perf_counter()
    frames = [pending.result() for pending in [final.get_frame_async(index) for index in range(count)]]
    seconds = time.perf_counter() - start
    np.save(
        target, np.array([[np.asarray(frame[channel]) for channel in range(channels)] for frame in frames])
    )
    return seconds


if __name__ == "__main__":
    for line in sys.stdin:
        print(run(**json.loads(line)), flush=True)
