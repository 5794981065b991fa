"""A picture's frames, upright and within the limits."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from advsieve.errors import InputError
from advsieve.images import RANGE_TOLERANCE, as_images, to_pillow

MAX_PIXELS, MAX_FRAMES, MAX_PIXELS_IN_ALL = 100_000_000, 1000, 500_000_000
MAX_BYTES = 2**29
# Pillow knows more, but reads only part of an icon or a layered file, and hands PostScript to an interpreter.
FORMATS = ("PNG", "JPEG", "MPO", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
# Pillow brings these PNGs' pixels to 8 bits, but not always the value that stands for transparent.
_KEY_DEPTHS = {"L;2": 2, "L;4": 4, "RGB;16B": 16}

Picture = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Tensor


class NotAPicture(InputError):
    """A file whose content is of no known picture format."""


def name_of(picture: Picture, otherwise: str = "that was given") -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else otherwise


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    """Opening a pipe or a device could wait for ever."""
    if stat.S_ISDIR(mode := Path(path).stat().st_mode):
        raise OSError(f"{os.fspath(path)} is a folder whose files cannot be listed here")
    if not stat.S_ISREG(mode):
        raise OSError(f"{os.fspath(path)} is not an ordinary file")
    return Path(path).open("rb")


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """On a damaged file, a decoder can raise any exception at all."""
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise NotAPicture(
            f"Cannot read the image {name}: cannot identify it as a picture. Replace or remove it."
        ) from error
    except Exception as error:
        cause = str(error).strip().rstrip(".") or type(error).__name__
        raise InputError(f"Cannot read the image {name}: {cause}. Replace or remove it.") from error


def frames(picture: Picture, name: str) -> Iterator[Image.Image]:
    """The main frame and then the others. Each is valid only until the next is asked for."""
    with decoding(name), ExitStack() as stack:
        if isinstance(picture, Tensor):
            picture = to_pillow(as_images(picture[None])[0])
        opened = picture if isinstance(picture, Image.Image) else _open(picture, stack)
        main = opened.tell()
        yield _loaded(opened)
        pixels = opened.width * opened.height
        try:
            for index in range(_frame_count(opened)):
                if index != main:
                    opened.seek(index)
                    if (pixels := pixels + opened.width * opened.height) > MAX_PIXELS_IN_ALL:
                        raise ValueError(f"its frames have more than {MAX_PIXELS_IN_ALL:,} pixels in all")
                    yield _loaded(opened)
        finally:
            if opened is picture:
                opened.seek(main)


def main_frame(picture: Picture, name: str | None = None) -> Image.Image:
    return next(frames(picture, name or name_of(picture)))


def is_picture(path: Path) -> bool:
    """By its content. A damaged one counts."""
    try:
        main_frame(path)
    except InputError as error:
        return not isinstance(error, NotAPicture)
    return True


def shape_of(frame: Image.Image) -> tuple[int, int, int]:
    return 1 if Image.getmodebase(frame.mode) == "L" else 3, frame.height, frame.width


def read_image(path: Picture, name: str | None = None) -> Tensor:
    """Read a picture upright, as C×H×W float in [0, 1] with C = 1 or 3. Alpha is dropped.

    `name` is what errors call a picture that is not given by its path.
    """
    return floats_of(colours_of(main_frame(path, name)))


def is_deep(frame: Image.Image) -> bool:
    return frame.mode.startswith(("I", "F"))


def colours_of(frame: Image.Image) -> Image.Image:
    """Without alpha, in mode RGB or L, or for a deep grey frame in mode F on the [0, 1] scale."""
    if frame.mode.startswith("I"):
        # Pillow's own conversion would clip them instead of scaling them.
        return Image.fromarray(np.asarray(frame, dtype=np.float32) / 65535)
    if frame.mode in ("RGB", "L", "F"):
        return frame
    if frame.mode == "P" and frame.has_transparency_data:
        frame = frame.convert("RGBA")
    return frame.convert("L" if shape_of(frame)[0] == 1 else "RGB")


def floats_of(colours: Image.Image) -> Tensor:
    """C×H×W in [0, 1]."""
    values = torch.from_numpy(np.atleast_3d(np.array(colours))).permute(2, 0, 1).contiguous()
    return values.clamp_(0, 1) if colours.mode == "F" else values / 255


def in_eight_bits(colours: Image.Image) -> Image.Image:
    return to_pillow(floats_of(colours)) if colours.mode == "F" else colours


def alpha_of(frame: Image.Image) -> Image.Image | None:
    """None for a frame that is opaque all over."""
    if not frame.has_transparency_data:
        return None
    if is_deep(frame):
        alpha = Image.fromarray(np.asarray(frame) != frame.info["transparency"]).convert("L")
    else:
        alpha = (frame if frame.mode.endswith("A") else frame.convert("RGBA")).getchannel("A")
    return None if alpha.getextrema()[0] == 255 else alpha


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _open(picture: Picture, stack: ExitStack) -> Image.Image:
    file: IO[bytes]
    if isinstance(picture, str | os.PathLike):
        file = stack.enter_context(open_file(picture))
    elif isinstance(picture, bytes | bytearray | memoryview):
        file = BytesIO(picture)
    elif hasattr(picture, "read"):
        file = picture if picture.seekable() else BytesIO(picture.read(MAX_BYTES + 1))  # type: ignore[union-attr, assignment]
    else:
        raise InputError(f"A picture must be a path, bytes or a PIL image, not {type(picture).__name__}.")
    if file.seek(0, os.SEEK_END) > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
    _register_heif()
    opened = Image.open(file)
    if opened.format not in FORMATS:
        raise ValueError(f"{opened.format} files are not read")
    _check_size(opened)
    if opened.format == "PNG":
        # Decoding alone does not look at the checksums of the pixels.
        opened.verify()
        opened = Image.open(file)
        depth, key = _KEY_DEPTHS.get(str(opened.tile[0].args)), opened.info.get("transparency")
        if depth == 16 and key:
            opened.info["transparency"] = tuple(each >> 8 for each in key)
        # A shallow key that Pillow has scaled already is 0, or too large for its depth.
        elif depth and key and key < 2**depth:
            opened.info["transparency"] = key * 255 // (2**depth - 1)
    return opened


def _frame_count(opened: Image.Image) -> int:
    if opened.format == "TIFF":
        # Pillow's own count takes quadratic time, so stop at the limit.
        with suppress(EOFError):
            for count in range(1, MAX_FRAMES + 2):
                opened.seek(count)
    else:
        count = getattr(opened, "n_frames", 1)
    if count > MAX_FRAMES:
        raise ValueError(f"it has more than {MAX_FRAMES:,} frames")
    return count


def _check_size(frame: Image.Image) -> None:
    if frame.width * frame.height > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
    if 0 in frame.size:
        raise ValueError("it has no pixels")


def _loaded(frame: Image.Image) -> Image.Image:
    _check_size(frame)
    frame.load()
    if frame.mode == "I" and frame.format != "PPM":
        raise ValueError("its values are signed or 32-bit integers, in which white is not defined")
    if frame.mode == "F":
        low, high = (bound(np.asarray(frame)) for bound in (np.min, np.max))
        if not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
            raise ValueError(f"its float values span {low:g} to {high:g}, and must lie in [0, 1]")
    upright = frame.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return frame if upright else ImageOps.exif_transpose(frame)
