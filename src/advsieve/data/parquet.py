"""Hugging Face's Parquet form of an image data set."""

from pathlib import Path

from torch import Tensor

from advsieve.data.pictures import Shape, decode
from advsieve.data.source import Source


def read_parquet(folder: Path, shape: Shape) -> tuple[Source, Source] | None:
    """The train and test sets of files such as `train-00000-of-00001.parquet`, if the folder has them."""

    def files(split: str) -> list[Path]:
        return sorted({*folder.glob(f"{split}*.parquet"), *folder.glob(f"{split}*/*.parquet")})

    # Tiny-ImageNet's labelled test images are its validation split.
    train, test = files("train"), files("val") or files("test")
    return (_source("train", train, shape), _source("test", test, shape)) if train and test else None


def _source(prefix: str, files: list[Path], shape: Shape) -> Source:
    from pyarrow import parquet  # slow to import

    table = parquet.read_table(files, partitioning=None)
    column = next((name for name in ("img", "image") if name in table.column_names), None)
    if column is None or "label" not in table.column_names:
        raise ValueError(
            f"{files[0].name} needs the columns img (or image) and label, not {table.column_names}"
        )

    def read(positions: list[int]) -> Tensor:
        cells = ((at, table[column][at]["bytes"].as_py()) for at in positions)
        named = ((row, f"{files[0]}, row {at},", content) for row, (at, content) in enumerate(cells))
        return decode(named, len(positions), shape)

    return Source.numbered(prefix, table["label"].to_numpy(), read)
