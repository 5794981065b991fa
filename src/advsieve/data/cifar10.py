"""CIFAR-10's official Python and binary batches, packed or unpacked."""

import pickle
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from advsieve.data.source import Source
from advsieve.data.tree import FileTree, is_archive

SHAPE = (3, 32, 32)
_BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def read_official(folder: Path) -> tuple[Source, Source] | None:
    unpacked = [folder] if any(folder.glob("test_batch*")) else []
    packed = [
        path
        for kind in ("binary", "python")
        for path in folder.glob(f"cifar-10-{kind}.*")
        if is_archive(path)
    ]
    if not unpacked + packed:
        return None
    tree = FileTree((unpacked + packed)[0])
    by_batch = {PurePosixPath(name).name.removesuffix(".bin"): name for name in tree.names}
    if missing := [batch for batch in _BATCHES if batch not in by_batch]:
        raise ValueError(f"{missing[0]} is missing")
    names = [by_batch[batch] for batch in _BATCHES]
    *train, test = map(_batch, names, tree.contents(names), strict=True)
    images, labels = (np.concatenate(column) for column in zip(*train, strict=True))
    return Source.from_arrays("train", images, labels), Source.from_arrays("test", *test)


def _batch(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + np.prod(SHAPE))
        return rows[:, 1:].reshape(-1, *SHAPE), rows[:, 0]
    try:
        batch = _ArrayUnpickler(BytesIO(content), encoding="bytes").load()
        columns = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        return columns["data"].reshape(-1, *SHAPE), np.array(columns["labels"])
    except (pickle.UnpicklingError, KeyError) as error:
        raise ValueError(f"{name}: {error}") from error


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and nothing else, so that a batch file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        arrays = ("numpy.ndarray", "numpy.dtype", "numpy._core.multiarray._reconstruct")
        if f"{module}.{name}" not in (*arrays, "numpy._core.numeric._frombuffer", "_codecs.encode"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no CIFAR-10 batch does")
        return super().find_class(module, name)


def download(folder: Path) -> None:
    from torchvision.datasets import CIFAR10
    from torchvision.datasets.utils import download_url

    download_url(CIFAR10.url, folder, CIFAR10.filename, CIFAR10.tgz_md5)
