"""A picture is passed only if all of it was judged."""

import json
import os
import tarfile
import zipfile
from contextlib import chdir
from io import BytesIO
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from commands import advsieve, rows_of, save
from hypothesis import given, settings, strategies as st
from PIL import Image, ImageSequence

from advsieve import Guard, InputError, Preprocessing
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.data.folder import PictureFolder
from advsieve.images import to_pillow, to_uint8
from advsieve.pictures.decode import alpha_of, main_frame

pillow_heif.register_heif_opener()
LOSSLESS = {"WEBP": {"lossless": True}, "HEIF": {"quality": -1}, "AVIF": {"quality": 100}}
ANIMATED = ["GIF", "TIFF", "PNG", "WEBP", "HEIF", "AVIF", "MPO"]


def encoded(kind, first, *others, **options):
    options |= {"save_all": True, "append_images": others} if others else {}
    first.save(
        content := BytesIO(),
        kind,
        **LOSSLESS.get(kind, {"quality": 100} if kind in ("JPEG", "MPO") else {}) | options,
    )
    return content.getvalue()


@pytest.fixture(scope="module")
def pair(fused_guard, digits):
    """A digit that passes and its attacked copy that does not."""
    attacked = run_attack(
        Pgd(Budget("linf", 0.3), 10), fused_guard.classifier, digits[0][:1], digits[1][:1], 0
    )
    pictures = to_pillow(digits[0][0]), to_pillow(attacked.images[0])
    assert fused_guard(pictures).flagged.tolist() == [False, True]
    return pictures


def scanned(*paths):
    status = advsieve("scan", *paths, "--guard", "guard", "--output", "v.csv")
    return status, {Path(row["file"]).name: row for row in rows_of("v.csv")}


def test_paths_bytes_and_pillow_images_get_one_verdict(fused_guard, digits, tmp_path):
    save(path := tmp_path / "a.png", digits[0][0])
    with path.open("rb") as file:
        verdict = fused_guard([path, str(path), path.read_bytes(), Image.open(path), file, digits[0][0]])
    assert verdict.score.tolist() == pytest.approx([float(fused_guard(digits[0][:1]).score)] * 6, abs=1e-5)
    assert verdict.label.tolist() == [digits[1][0]] * 6 and not fused_guard.flag([path])
    assert [len(column) for column in fused_guard([])] == [0, 0, 0]
    for wrong, message in [(path, "as a list"), ([b"text"], r"pictures\[0\]"), (np.zeros(3), "as_tensor")]:
        with pytest.raises(InputError, match=message):
            fused_guard(wrong)


@pytest.mark.parametrize("kind", ANIMATED)
def test_every_frame_is_judged(fused_guard, pair, digits, kind):
    clean, attacked = (each.convert("RGB") for each in pair)
    other = to_pillow(digits[0][1]).convert("RGB")
    spoilt, whole = encoded(kind, clean, other, attacked), encoded(kind, clean, other)
    opened = Image.open(BytesIO(spoilt))
    verdict = fused_guard([spoilt, whole, opened])
    assert verdict.flagged.tolist() == [True, False, True] and opened.tell() == 0
    assert verdict.label.tolist() == [digits[1][0]] * 3 and verdict.score[0] > fused_guard.threshold


@pytest.mark.parametrize("kind", ["GIF", "TIFF"])
def test_too_many_frames_are_refused(fused_guard, kind):
    dots = [Image.new("L", (2, 2), index % 2 * 255) for index in range(1001)]
    with pytest.raises(InputError, match="more than 1,000 frames"):
        fused_guard([encoded(kind, *dots)])


def test_what_a_person_sees_is_judged_too(saved_guard, pair):
    clean, attacked = pair
    black, white = Image.new("L", clean.size, 0), Image.new("L", clean.size, 255)
    pictures = {
        "black_ink.png": Image.merge("RGBA", [black, black, black, clean]),
        "white_ink.png": Image.merge("LA", [white, clean]),
        "attack_in_alpha.png": Image.merge("LA", [white, attacked]),
        "hidden_attack.png": Image.merge("LA", [attacked, black]),
        "opaque.png": clean.convert("RGBA"),
    }
    for name, picture in pictures.items():
        picture.save(name)
    clean.save("colour_key.png", transparency=0)
    status, rows = scanned(*pictures, "colour_key.png")
    assert status == 1 and [row["flagged"] for row in rows.values()] == list("111101")
    assert "transparency" in rows["colour_key.png"]["reason"]


def test_transparency_is_that_of_libpng(real_data):
    from imagecodecs import png_decode

    paths = sorted((real_data / "formats/pngsuite").glob("t[bm]*.png"))
    for path in paths:
        assert np.array_equal(
            np.asarray(alpha_of(main_frame(path))) == 0, png_decode(path.read_bytes())[..., -1] == 0
        )
    assert len(paths) == 10


def test_pictures_are_found_by_content_and_every_other_file_gets_a_row(saved_guard, pair):
    hidden = ["upload_8f3a", "a.png.tmp", ".b.png", ".DS_Store", "._c", ".cache/d.txt", "__MACOSX/e.png"]
    for name in hidden:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        pair[1].save(Path("in", name), "PNG")
    Path("in/phone.heic").write_bytes(encoded("HEIF", pair[1]))
    Path("in/Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    status, rows = scanned("in")
    assert status == 1 and [row["flagged"] for row in rows.values()] == ["1"] * 8

    os.mkfifo("in/pipe.png")
    Path("in/loop.png").symlink_to("loop.png")
    Path("in/notes.txt").write_text("hello")
    Path("in/empty.jpg").touch()
    pair[0].save("in/icon.ico")
    pair[0].save("in/script.eps")
    status, rows = scanned("in")
    unread = {name for name, row in rows.items() if row["error"] and not row["flagged"]}
    assert status == 3 and unread == {
        "pipe.png",
        "loop.png",
        "notes.txt",
        "empty.jpg",
        "icon.ico",
        "script.eps",
    }


def test_folders_that_link_to_each_other_are_scanned_once(saved_guard, digits):
    for name, other in ("ab", "ba"):
        save(f"{name}/{name}.png", digits[0][0])
        Path(name, "link").symlink_to(f"../{other}")
    advsieve("scan", "a", "--guard", "guard", "--output", "a/v.csv")
    assert advsieve("scan", "a", "--guard", "guard", "--output", "a/v.csv") == 0
    assert [row["file"] for row in rows_of("a/v.csv")] == ["a/a.png", "a/link/b.png"]


def test_values_on_another_scale_get_a_reason(saved_guard, pair):
    levels = np.asarray(pair[1])
    tiffs = {
        "unit": np.float32(levels) / 255,
        "deep": np.uint16(levels) * 257,
        "float_255": np.float32(levels),
        "nan": np.full(levels.shape, np.nan, np.float32),
        "negative": np.float32(levels) / 127 - 1,
        "int32": np.int32(levels),
        "int16": np.int16(levels),
        "cast": np.uint16(levels),
        "twelve_bits": np.uint16(levels) * 16,
    }
    for name, values in tiffs.items():
        tifffile.imwrite(name, values)
    pair[1].save("png", "PNG")
    status, rows = scanned("png", *tiffs)
    assert status == 3 and rows["png"]["score"] == rows["unit"]["score"] == rows["deep"]["score"]
    assert all("values" in row["error"] for row in list(rows.values())[3:])


def test_a_sliver_that_would_be_enlarged_past_the_limit_is_refused():
    with pytest.raises(InputError, match="so narrow"):
        Preprocessing((3, 224, 224), 256)(Image.new("L", (1, 60_000)))


@pytest.mark.parametrize("name", ["bomb.zip", "bomb.tar.gz"])
def test_an_archive_that_swells_is_refused_before_it_is_read(name, tmp_path, monkeypatch):
    monkeypatch.setattr("advsieve.data.tree._FREE_BYTES", 2**20)
    (tmp_path / "a.png").write_bytes(bytes(2**22))
    if name.endswith("zip"):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(tmp_path / "a.png", "a.png")
    else:
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            archive.add(tmp_path / "a.png", "a.png")
    with pytest.raises(InputError, match="100 times its size"):
        PictureFolder(tmp_path / name)


def test_a_fault_in_the_users_code_is_never_exit_1(digit_net, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("fussy.py").write_text(
        "from advsieve.nets.convnet import ConvNet\n"
        "class Net(ConvNet):\n"
        "    def __init__(self): super().__init__(1, 10, (8, 16, 32))\n"
        "    def forward(self, x):\n"
        "        assert x.flatten(1).any(1).all(), 'blank'\n"
        "        return super().forward(x)\n"
        "def broken(): return 1 / 0\n"
    )
    network = __import__("fussy").Net().eval()
    Guard.fit(
        network, digits[0][:70], network(digits[0][:70]).argmax(1), detector="margin", repair=False
    ).save("guard")
    save("in/a.png", digits[0][0])
    save("in/b.png", digits[0][0] * 0)
    assert advsieve("scan", "in", "--guard", "guard", "--classifier", "fussy:broken") == 2
    status, rows = scanned("in", "--classifier", "fussy:Net")
    assert status == 3 and rows["a.png"]["label"] and "blank" in rows["b.png"]["error"]


@st.composite
def damaged(draw, originals):
    content = bytearray(draw(st.sampled_from(originals)))
    place = st.integers(0, len(content) - 1) | st.integers(0, 200)
    for at, value in draw(st.lists(st.tuples(place, st.integers(0, 255)), max_size=3)):
        content[at % len(content)] = value
    return bytes(content[: draw(st.none() | place)]) + draw(st.binary(max_size=8))


@st.composite
def odd(draw):
    kind = draw(st.sampled_from(["PNG", "TIFF", "GIF", "BMP", "WEBP", "JPEG", "PPM"]))
    mode = draw(st.sampled_from(["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "I;16", "I", "F", "LAB"]))
    size, noise = draw(st.tuples(*[st.integers(1, 40)] * 2)), np.random.default_rng(draw(st.integers(0, 9)))
    (exif := Image.Exif())[0x0112] = draw(st.integers(0, 9))
    try:
        return encoded(kind, Image.frombytes(mode, size, noise.bytes(4 * size[0] * size[1])), exif=exif)
    except OSError, ValueError:
        return b""


@pytest.mark.filterwarnings("ignore")
def test_damaged_and_odd_files_never_pass_unjudged_or_end_the_run(saved_guard, fused_guard, pair, tmp_path):
    clean, attacked = (each.convert("RGB") for each in pair)
    originals = [encoded(kind, clean, attacked) for kind in ANIMATED]
    originals += [
        encoded(kind, attacked) for kind in ("PNG", "JPEG", "BMP", "AVIF", "WEBP", "PPM", "JPEG2000")
    ]
    outcomes = []

    @settings(max_examples=60)
    @given(st.lists(damaged(originals) | odd(), min_size=10, max_size=10))
    def scan(contents):
        with chdir(tmp_path):
            for at, content in enumerate(contents):
                Path(str(at)).write_bytes(content)
            status = advsieve("scan", *range(10), "--guard", "guard", "--output", "v.jsonl")
            rows = [json.loads(line) for line in Path("v.jsonl").read_text().splitlines()]
        assert status == (3 if any(row["error"] for row in rows) else any(row["flagged"] for row in rows))
        for content, row in zip(contents, rows, strict=True):
            outcomes.append(row["flagged"])
            assert bool(row["error"]) == (row["flagged"] is None)
            if row["flagged"] is False:
                # Whatever Pillow alone can get out of the file must pass too.
                frames = [each.copy() for each in ImageSequence.Iterator(Image.open(BytesIO(content)))]
                assert row["score"] <= fused_guard.threshold and not fused_guard(frames).flagged.any()

    scan()
    assert min(map(outcomes.count, (None, True, False))) > 5


def test_a_png_with_a_damaged_pixel_or_end_is_not_judged(fused_guard, pair):
    content = encoded("PNG", pair[0], compress_level=0)
    for broken in (content[:-12], content[:-20] + b"\1" + content[-19:], content[:200]):
        with pytest.raises(InputError, match="Cannot read"):
            fused_guard([broken])
    assert torch.equal(to_uint8(fused_guard.preprocess([content]))[0, 0], torch.tensor(np.asarray(pair[0])))
