"""Filtered copies as PNG, with the original's frames, depth, alpha and colour profile, and nothing else."""

import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from torch import Tensor

from advsieve.errors import InputError
from advsieve.pictures.decode import alpha_of, colours_of, decoding, frames, is_deep, open_file

_MARK = b"Software\0advsieve"
# The signature and the IHDR chunk.
_HEADER_BYTES = 33
_LONGEST_FRAME = 65_535
# For each EXIF orientation: whether to swap the axes, and then which to reverse.
_TURNS = {2: (0, [1]), 3: (0, [0, 1]), 4: (0, [0]), 5: (1, []), 6: (1, [1]), 7: (1, [0, 1]), 8: (1, [0])}


class Frame(NamedTuple):
    """H×W×C whole numbers of 8 or 16 bits, which are 0 wherever the H×W×1 `alpha` hides them."""

    pixels: np.ndarray
    alpha: np.ndarray | None
    milliseconds: float

    def image(self) -> Tensor:
        planes = torch.from_numpy(np.ascontiguousarray(self.pixels.transpose(2, 0, 1), np.float32))
        return planes.div_(np.iinfo(self.pixels.dtype).max)

    def showing(self, image: Tensor) -> Frame:
        """With other colours, from C×H×W floats that it may change."""
        levels = image.clamp_(0, 1).mul_(np.iinfo(self.pixels.dtype).max).round_()
        return _frame(
            levels.permute(1, 2, 0).numpy().astype(self.pixels.dtype, "C"), self.alpha, self.milliseconds
        )


class Original(NamedTuple):
    frames: list[Frame]
    format: str
    info: dict[Any, Any]


def read_original(path: Path) -> Original:
    found: list[Frame] = []
    kind, info = "", {}
    for frame in frames(path, str(path)):
        with decoding(str(path)):
            if not found:
                with open_file(path) as file, Image.open(file) as header:
                    kind, deep = header.format or "", _has_deep_colour(header)
                    orientation = header.getexif().get(ExifTags.Base.Orientation, 1) if deep else 1
                info = dict(frame.info)
            if frame.mode in ("CMYK", "LAB") and (profile := info.pop("icc_profile", None)):
                # A PNG cannot hold these, or their profile.
                frame = ImageCms.profileToProfile(
                    frame, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
                )  # type: ignore[assignment]
            pixels, alpha = (
                _deep_colour(path, frame, orientation) if deep and not found else _as_pillow_reads(frame)
            )
            found.append(_frame(pixels, alpha, frame.info.get("duration", 0)))
        if kind == "MPO":
            break  # the rest are a camera's previews and gain maps
    if found[1:] and any(
        each.pixels.shape[:2] != found[0].pixels.shape[:2] or each.pixels.itemsize > 1 for each in found
    ):
        raise InputError(
            f"Cannot purify {path}: a PNG holds several frames only at one size and in 8 bits. Save each "
            "frame as a file of its own."
        )
    return Original(found, kind, info)


def encode_copy(frames: Sequence[Frame], info: dict[Any, Any]) -> bytes:
    arrays = [
        each.pixels if each.alpha is None else np.concatenate([each.pixels, each.alpha], 2) for each in frames
    ]
    if arrays[0].itemsize > 1:
        from imagecodecs import png_encode  # Pillow has no 16-bit colour

        content = bytes(png_encode(arrays[0]))
    else:
        first, *others = (Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in arrays)
        options: dict[str, Any] = {}
        if others:
            first, *others = (each.convert("RGBA") for each in (first, *others))
            durations = [min(round(each.milliseconds), _LONGEST_FRAME) for each in frames]
            options = {
                "save_all": True,
                "append_images": others,
                "duration": durations,
                "loop": info.get("loop", 1),
            }
        first.save(file := BytesIO(), "PNG", **options)
        content = file.getvalue()
    chunks = BytesIO()
    for kind, data in {b"tEXt": _MARK, **_colour_chunks(info)}.items():
        PngImagePlugin.putchunk(chunks, kind, data)
    return content[:_HEADER_BYTES] + chunks.getvalue() + content[_HEADER_BYTES:]


def is_copy(path: Path) -> bool:
    """Whether `encode_copy` made this file."""
    with suppress(OSError), open_file(path) as file:
        return file.read(_HEADER_BYTES + 8 + len(_MARK)).endswith(b"tEXt" + _MARK)
    return False


def _frame(pixels: np.ndarray, alpha: np.ndarray | None, milliseconds: float) -> Frame:
    return Frame(pixels if alpha is None else pixels * (alpha > 0), alpha, milliseconds)


def _as_pillow_reads(frame: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    pixels, mask = np.atleast_3d(np.asarray(colours_of(frame))), alpha_of(frame)
    alpha = None if mask is None else np.asarray(mask)[..., None]
    if not is_deep(frame):
        return pixels, alpha
    return (pixels.clip(0, 1) * 65535).round().astype(
        np.uint16
    ), None if alpha is None else alpha * np.uint16(257)


def _has_deep_colour(header: Any) -> bool:
    """Whether Pillow would drop half of its bits."""
    if header.mode not in ("RGB", "RGBA"):
        return False
    if header.format == "TIFF":
        return header.tag_v2[ExifTags.Base.BitsPerSample][0] == 16
    return header.format == "PNG" and ";16" in header.tile[0].args


def _deep_colour(path: Path, frame: Image.Image, orientation: int) -> tuple[np.ndarray, np.ndarray | None]:
    from imagecodecs import imread

    samples = np.asarray(imread(path.read_bytes(), ["png", "tiff"]))
    if samples.shape[2] > 4 or samples.size // samples.shape[2] != frame.width * frame.height:
        samples = samples.transpose(1, 2, 0)  # a TIFF that stores a plane at a time
    swap, reverse = _TURNS.get(orientation, (0, []))
    samples, colours = np.flip(samples.swapaxes(0, swap), tuple(reverse)), 3 if samples.shape[2] > 2 else 1
    return samples[..., :colours], samples[..., colours:] if frame.has_transparency_data else None


def _colour_chunks(info: dict[Any, Any]) -> dict[bytes, bytes]:
    def fixed_point(*values: float) -> bytes:
        return struct.pack(f">{len(values)}I", *(round(each * 100_000) for each in values))

    if profile := info.get("icc_profile"):
        return {b"iCCP": b"ICC\0\0" + zlib.compress(profile)}
    chunks = {b"gAMA": fixed_point(info["gamma"])} if "gamma" in info else {}
    return chunks | ({b"cHRM": fixed_point(*info["chromaticity"])} if "chromaticity" in info else {})
