import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import advsieve, rows_of, save
from PIL import Image

from advsieve import denoise, read_image
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.cli.main import main
from advsieve.images import encode_image, to_uint8


def test_scan_gives_the_guards_verdicts_and_goes_on_past_bad_files(saved_guard, fused_guard, digits, capsys):
    attacked = run_attack(
        Pgd(Budget("linf", 0.3), 10), fused_guard.classifier, digits[0][:2], digits[1][:2], 0
    ).images
    images = torch.cat([to_uint8(digits[0][:2]), attacked])
    names = ["=cmd|é, x.png", "in/A b.PNG", "in/b\x1b[2J.png", "in/deep/c.png"]
    for name, image in zip(names, images, strict=True):
        save(Path(name), image)
    for stray in (".DS_Store", "._A b.PNG", "notes.txt", "z.jpg"):
        Path("in", stray).write_text("not a picture")
    Path("in/deep/up").symlink_to("..")

    assert advsieve("scan", names[0], "in", "missing.png", "--guard", "guard", "--output", "out/v.csv") == 3
    rows, verdict = rows_of(Path("out/v.csv")), fused_guard(images)
    assert [row["file"] for row in rows] == [
        "./" + names[0],
        *names[1:],
        "in/notes.txt",
        "in/z.jpg",
        "missing.png",
    ]
    assert [float(row["score"]) for row in rows[:4]] == pytest.approx(verdict.score.tolist())
    assert [row["flagged"] for row in rows] == ["0", "0", "1", "1", "", "", ""]
    assert [row["class_name"] for row in rows[:4]] == [f"'={label}" for label in verdict.label.tolist()]
    assert "cannot identify" in rows[5]["error"] and "No such file" in rows[6]["error"]
    assert (printed := capsys.readouterr().out).count("FLAGGED") == 2 and "\x1b" not in printed

    assert advsieve("scan", names[3], "--guard", "guard", "--output", "v.jsonl") == 1
    assert json.loads(Path("v.jsonl").read_text())["label"] == verdict.label[3]
    assert advsieve("scan", names[0], "--guard", "guard") == 0
    assert advsieve("scan", "in", "--guard", "guard", "--output", names[0]) == 2


def test_every_form_of_a_picture_gets_its_label(saved_guard, digits):
    pixels = to_uint8(digits[0][0, 0]).numpy()
    grey, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6
    Path("in").mkdir()
    grey.rotate(90).save("in/turned.JPG", exif=exif, quality=98)
    grey.convert("CMYK").save("in/cmyk.jpeg", quality=98)
    grey.convert("RGBA").save("in/alpha.WebP", lossless=True)
    grey.convert("P").save("in/palette.bmp")
    grey.convert("LA").save("in/alpha.png")
    for name in ("in/deep.TIFF", "in/deep.png"):
        Image.fromarray(pixels.astype(np.uint16) * 257).save(name)
    assert all((read_image(path) - digits[0][0]).abs().max() < 0.04 for path in Path("in").iterdir())
    grey.resize((90, 70)).save("in/large.tif")
    advsieve("scan", "in", "--guard", "guard", "--output", "v.csv")
    rows = rows_of(Path("v.csv"))
    assert [int(row["label"]) for row in rows] == [digits[1][0]] * 8
    assert [row["file"] for row in rows if row["resized"] == "1"] == ["in/large.tif"]


def test_real_picture_files_all_get_a_verdict(saved_guard, real_data):
    assert advsieve("scan", real_data / "formats", "--guard", "guard", "--output", "v.csv") == 3
    rows = rows_of(Path("v.csv"))
    assert [Path(row["file"]).name for row in rows if row["error"]] == ["LICENSE"] * 2
    assert len(rows) == 161 + 8 + 2


def test_a_huge_picture_is_refused_from_its_header(saved_guard):
    header = b"IHDR" + struct.pack(">IIBBBBB", 11_000, 11_000, 8, 0, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in (header, b"IDAT")
    )
    Path("huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert advsieve("scan", "huge.png", "--guard", "guard", "--output", "v.csv") == 3
    assert "more than 100,000,000 pixels" in rows_of(Path("v.csv"))[0]["error"]


def test_purify_never_overwrites_and_never_collides(saved_guard, crops, fused_guard, digits):
    for index, name in enumerate(["a/x.png", "a/x.bmp", "b/X.png"]):
        save(Path(name), crops[index])
    before = Path("a/x.png").read_bytes()
    assert advsieve("purify", "a", "b", "--output", "a", "--sigma", "10/255") == 0
    assert Path("a/x.png").read_bytes() == before
    for name, index in {"a/x-2.png": 1, "a/x-3.png": 0, "a/X-4.png": 2}.items():
        wanted = denoise(to_uint8(crops[index : index + 1]), sigma=10 / 255)[0]
        assert torch.equal(to_uint8(read_image(name)), to_uint8(wanted))

    save(Path("b/digit.png"), digits[0][0])
    for status, more in [(0, []), (2, []), (0, ["--overwrite"])]:
        assert advsieve("purify", "b", "--output", "b/clean", "--guard", "guard", *more) == status
    assert sorted(path.name for path in Path("b/clean").iterdir()) == ["X.png", "digit.png"]
    assert torch.equal(
        to_uint8(read_image("b/clean/digit.png")),
        to_uint8(fused_guard.purify(digits[0][:1])[0]),
    )
    assert advsieve("purify", "b", "--output", "c", "--sigma", "25") == 2 and not Path("c").exists()


def test_the_cache_can_be_seen_and_cleared(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("stages/attacks/a", "data/mnist/b"):
        (path := tmp_path / "advsieve" / name).parent.mkdir(parents=True)
        path.write_bytes(bytes(2_500_000))
    assert advsieve("cache") == 0 and "2.5 MB  attacks" in capsys.readouterr().out
    assert advsieve("cache", "--clear") == 0
    assert [name for _, _, names in os.walk(tmp_path) for name in names] == ["b"]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("advsieve.cli.main as m; m.parser()", {"torch"}),
        ("advsieve.cli.scan", {"hydra", "pytorch_lightning", "wandb", "art", "timm", "sklearn"}),
    ],
)
def test_commands_load_only_what_they_need(code, absent):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {code}; print(*sys.modules)"], text=True
    )
    assert "advsieve.cli" in loaded and not absent & set(loaded.split())


def test_purify_batches_by_shape_and_passes_over_a_bad_picture(crops, tmp_path, capsys):
    pictures = {"a": crops[5], "b": crops[6, :1], "c": crops[7]}
    for name, image in pictures.items():
        (tmp_path / f"{name}.png").write_bytes(encode_image(image, "PNG"))
    Image.new("F", (32, 32), float("nan")).save(tmp_path / "bad.tiff")
    with pytest.raises(SystemExit) as stopped:
        main(["purify", str(tmp_path), "--output", str(tmp_path / "out"), "--sigma", "0.05"])
    assert stopped.value.code == 3 and "bad.tiff" in capsys.readouterr().err
    for name, image in pictures.items():
        wanted = denoise(image[None], sigma=0.05)[0].clamp(0, 1)
        assert torch.allclose(read_image(tmp_path / f"out/{name}.png"), wanted, atol=0.6 / 255)
