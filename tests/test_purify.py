"""`purify` loses nothing and reveals nothing."""

import re
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from commands import advsieve, save
from PIL import Image, ImageCms, ImageSequence

from advsieve import denoise, read_image
from advsieve.cli import purify
from advsieve.images import to_pillow, to_uint8


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def purified(name, sigma="4/255"):
    assert advsieve("purify", name, "--output", "out", "--sigma", sigma, "--overwrite") == 0
    return Path("out", name).with_suffix(".png")


@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.tiff", {}), ("a.webp", {"lossless": True, "exact": True})]
)
def test_alpha_is_kept_and_what_it_hides_is_not(crops, name, options):
    alpha, results = np.full((32, 32), 255, np.uint8), []
    alpha[8:20, 8:20], alpha[:4] = 0, 100
    for secret in crops[:2]:
        image = crops[5].clone()
        image[:, 8:20, 8:20] = secret[:, 8:20, 8:20]
        (picture := to_pillow(image)).putalpha(Image.fromarray(alpha))
        picture.save(name, **options)
        results.append(np.array(Image.open(purified(name))))
    assert np.array_equal(*results) and np.array_equal(results[0][..., 3], alpha)
    assert not results[0][8:20, 8:20].any()
    assert np.abs(results[0][24:, :, :3] - np.float32(to_pillow(crops[5]))[24:]).mean() < 4


@pytest.mark.parametrize(
    "form", ["grey tiff", "colour tiff", "planar tiff", "colour png", "alpha png", "grey alpha png"]
)
def test_sixteen_bits_are_kept(form):
    channels = {"grey tiff": 1, "alpha png": 4, "grey alpha png": 2}.get(form, 3)
    samples = np.random.default_rng(0).integers(1, 4096, (20, 30, channels), np.uint16)
    if form.endswith("png"):
        Path("a").write_bytes(imagecodecs.png_encode(samples))
    elif form == "planar tiff":
        tifffile.imwrite("a", samples.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    else:
        tifffile.imwrite("a", samples.squeeze(), compression="lzw")
    assert np.array_equal(imagecodecs.imread(purified("a", "0")), samples.squeeze())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_comes_out_upright(orientation):
    samples = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint16) * 257
    tifffile.imwrite("a.tif", samples, extratags=[(274, "H", 1, orientation)])
    assert torch.equal(read_image(purified("a.tif", "0")), read_image("a.tif"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_the_profile_is_kept_and_the_place_is_not(crops, name):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif[0x010E] = "taken at home"
    to_pillow(crops[5]).save(name, icc_profile=profile, exif=exif)
    copy = purified(name)
    assert Image.open(copy).info["icc_profile"] == profile and b"at home" not in copy.read_bytes()


def test_every_frame_is_purified(crops, capsys):
    first, *others = (to_pillow(each) for each in crops[4:7])
    first.save("a.webp", save_all=True, append_images=others, lossless=True, duration=[40, 80, 120])
    copy, wanted = Image.open(purified("a.webp")), to_uint8(denoise(to_uint8(crops[4:7]), sigma=4 / 255))
    found = [
        (to_uint8(read_image(each.copy())), each.info["duration"]) for each in ImageSequence.Iterator(copy)
    ]
    assert torch.equal(torch.stack([each[0] for each in found]), wanted)
    assert [each[1] for each in found] == [40, 80, 120]
    first.save("b.tif", save_all=True, append_images=[first.resize((9, 9))])
    assert advsieve("purify", "b.tif", "--output", "out") == 3 and "several frames" in capsys.readouterr().err


def test_an_original_in_the_output_folder_is_purified_and_kept(crops):
    save("a/x.png", crops[0])
    save("a/best/x.png", crops[1])
    before = Path("a/best/x.png").read_bytes()
    for _ in range(2):
        assert advsieve("purify", "a", "--output", "a/best", "--overwrite", "--sigma", "0") == 0
        assert Path("a/best/x.png").read_bytes() == before
        assert sorted(map(str, Path("a/best").rglob("*.png"))) == [
            "a/best/best/x.png",
            "a/best/x-2.png",
            "a/best/x.png",
        ]
    assert torch.equal(read_image("a/best/x-2.png"), read_image("a/x.png"))
    assert torch.equal(read_image("a/best/best/x.png"), read_image("a/best/x.png"))


def test_the_estimate_is_shown(capsys):
    noisy = to_pillow(0.5 + torch.randn(3, 96, 96) * 10 / 255)
    noisy.save("a.png")
    noisy.save("b.jpg", quality=60)
    assert advsieve("purify", "a.png", "b.jpg", "--output", "out") == 0
    printed = capsys.readouterr()
    lossless, lossy = map(float, re.findall(r"sigma +([\d.]+)/255", printed.out))
    assert 9 < lossless < 11 and lossy < 5 and "1 were in a lossy format" in printed.err


def test_naming_many_namesakes_takes_linear_work(monkeypatch):
    looked = []
    monkeypatch.setattr(purify, "_real", lambda path: looked.append(path) or path)
    copies = purify._copies({Path(f"{at}/image.png"): Path("image.png") for at in range(500)}, Path("out"))
    assert len(set(copies.values())) == 500 and len(looked) <= 3 * 500
