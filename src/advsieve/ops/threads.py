"""Running Numba kernels on as many threads as torch uses."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch


def compiled(**options: Any) -> Callable[[Any], Any]:
    """Numba's `njit`, cached on disk where it finds a folder to write to."""

    def decorate(function: Any) -> Any:
        kernel = numba.njit(nogil=True, **options)(function)
        with suppress(RuntimeError):
            kernel.enable_caching()
        return kernel

    return decorate


# A kernel takes a range of tasks and then its arguments. Its threaded twin takes the bounds of each
# thread's range, and the arguments as one tuple.
threaded = compiled(parallel=True)

# Numba's fallback thread pool aborts the process when two callers use it at once.
_POOL = threading.Lock()


def run_tasks(kernel: Callable[..., None], twin: Callable[..., None], tasks: int, *arguments: Any) -> None:
    """Share the tasks out. With OpenMP, Numba's threads are torch's own, so the two never compete."""
    allowed = torch.get_num_threads()
    threads = min(allowed, numba.config.NUMBA_NUM_THREADS, tasks)  # type: ignore[attr-defined]
    if threads <= 1:
        # Also the only safe way in a forked DataLoader worker, where torch allows one thread.
        kernel(0, tasks, *arguments)
        return
    with _POOL:
        before = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            twin(np.arange(threads + 1) * tasks // threads, arguments)
        finally:
            numba.set_num_threads(before)
    # Starting Numba's pool resets the OpenMP setting that torch reads.
    if torch.get_num_threads() != allowed:
        torch.set_num_threads(allowed)
