import gzip
import io
import os
import pickle
import shutil
import tarfile
from dataclasses import replace
from urllib.error import URLError

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from advsieve import InputError, read_image
from advsieve.data import locate
from advsieve.data.locate import open_public_set
from advsieve.data.splits import Splits, open_splits
from advsieve.training.augment import augment


def pictures(count, *shape):
    return np.random.default_rng(count).integers(256, size=(count, *shape), dtype=np.uint8)


def png(pixels):
    Image.fromarray(pixels.transpose(1, 2, 0).squeeze()).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def pack(folder, name, kind):
    shutil.make_archive(folder.with_name(name), kind, folder.parent, folder.name)
    shutil.rmtree(folder)


def holds(source, images, labels):
    loaded = source.load()
    return np.array_equal(loaded.images, images) and loaded.labels.tolist() == list(labels)


def write_mnist(folder, images, labels, packed=False):
    for split in ("train", "t10k"):
        for kind, array in (("images-idx3", images), ("labels-idx1", np.array(labels, np.uint8))):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.tobytes()
            write(
                folder / f"{split}-{kind}-ubyte{'.gz' * packed}",
                gzip.compress(content) if packed else content,
            )


@pytest.mark.parametrize("inner", ["", "MNIST/raw", "mnist"])
@pytest.mark.parametrize("packed", [False, True])
def test_mnist_layouts(tmp_path, inner, packed):
    write_mnist(tmp_path / "FashionMNIST/raw", pictures(2, 28, 28), [0, 0])
    write_mnist(tmp_path / inner, images := pictures(3, 28, 28), [4, 0, 9], packed)
    assert all(holds(source, images[:, None], [4, 0, 9]) for source in open_public_set("mnist", tmp_path))


@pytest.mark.parametrize("kind", ["python", "binary"])
@pytest.mark.parametrize("packed", [False, True])
def test_cifar_layouts(tmp_path, kind, packed):
    images, folder = (
        pictures(6, 3, 32, 32),
        tmp_path / f"cifar-10-batches-{'py' if kind == 'python' else 'bin'}",
    )
    for index, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        if kind == "python":
            write(folder / name, pickle.dumps({b"data": images[index].reshape(1, -1), b"labels": [index]}, 2))
        else:
            write(folder / f"{name}.bin", bytes([index]) + images[index].tobytes())
    if packed:
        pack(folder, f"cifar-10-{kind}", "gztar")
    train, test = open_public_set("cifar10", tmp_path)
    assert holds(train, images[:5], range(5)) and holds(test, images[5:], [5])


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        write(tmp_path / name, pickle.dumps(MakesFolder()))
    with pytest.raises(InputError, match="mkdir"):
        open_public_set("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "shape", "column", "folder", "test_split"),
    [
        ("mnist", (1, 28, 28), "image", "mnist/mnist", "test"),
        ("cifar10", (3, 32, 32), "img", "plain_text", "test"),
        ("tiny_imagenet", (3, 64, 64), "image", "tiny-imagenet/data", "valid"),
    ],
)
def test_parquet(tmp_path, name, shape, column, folder, test_split):
    images = pictures(3, *shape)
    (tmp_path / folder).mkdir(parents=True)
    for index, file in enumerate(
        ["train-00000-of-00002", "train-00001-of-00002", f"{test_split}-00000-of-00001"]
    ):
        table = pa.table({column: [{"bytes": png(images[index]), "path": None}], "label": [index + 3]})
        parquet.write_table(table, tmp_path / folder / f"{file}.parquet")
    train, test = open_public_set(name, tmp_path)
    assert holds(train, images[:2], [3, 4]) and holds(test, images[2:], [5])


@pytest.mark.parametrize("form", ["folder", "zip", "gztar", "sorted val"])
def test_tiny_imagenet_labels_follow_sorted_wnids(tmp_path, form):
    images, root = pictures(3, 3, 64, 64), tmp_path / "tiny-imagenet-200"
    write(root / "wnids.txt", "\ufeffn02\r\nn01\r\n\r\n".encode())
    write(root / "train/n01/images/a.JPEG", png(images[0]))
    write(root / "train/n02/images/b.JPEG", png(images[1]))
    write(root / "train/n02/images/._b.JPEG", b"resource fork")
    if form == "sorted val":
        write(root / "val/n02/val_0.JPEG", png(images[2, :1]))
    else:
        write(root / "val/images/val_0.JPEG", png(images[2, :1]))
        write(root / "val/val_annotations.txt", b"val_0.JPEG\tn02\t0\t0\t9\t9\n")
    if form in ("zip", "gztar"):
        pack(root, root.name, form)
    train, test = open_public_set("tiny_imagenet", tmp_path)
    assert holds(train, images[:2], [0, 1]) and holds(test, images[2:, :1].repeat(3, 1), [1])


def test_imagenet_labels_are_the_classifiers_own(tmp_path):
    images = pictures(3, 3, 224, 224)
    write(tmp_path / "n01443537/fish.PNG", png(images[0]))
    write(tmp_path / "n01443537/.DS_Store", b"")
    write(tmp_path / "more/n15075141/paper.png", png(images[1]))
    shutil.make_archive(tmp_path / "more", "tar", tmp_path, "more")
    write(tmp_path / "loose/cat.png", png(images[2]))
    with tarfile.open(tmp_path / "n02123045.tar", "w") as tar:
        tar.add(tmp_path / "loose/cat.png", "./cat.png")
    _, loaded, labels = open_splits("imagenet", tmp_path, 0, 0).test.load()
    assert labels.sort().values.tolist() == [1, 281, 999]
    assert np.array_equal(loaded[labels.argsort()], images[[0, 2, 1]])


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mnist", (60000, 10000)),
        ("cifar10", (49000, 10000)),
        ("tiny_imagenet", (14000, 4000)),
        ("imagenet", (40, 260)),
    ],
)
def test_real_data_sets(real_data, name, sizes):
    splits = open_splits(name, real_data, 20, 20)
    assert (len(splits.train) + len(splits.defence) + len(splits.calibration), len(splits.test)) == sizes
    _, images, labels = splits.test.load(30)
    assert len(labels.unique()) >= 8 and 20 < images.float().mean() < 150


def test_splits_are_disjoint(digit_splits):
    assert len({name for split in vars(digit_splits).values() for name in split.names}) == 5000
    assert digit_splits.test.labels.bincount().min() > 70
    assert open_splits("mnist5k", None, 10, 20).test.names == digit_splits.test.names
    with pytest.raises(InputError, match="both the defence and the test"):
        Splits(digit_splits.train, digit_splits.test.select([3]), digit_splits.calibration, digit_splits.test)
    photos = open_splits("photos", None, 12, 12)
    assert len(photos.calibration.load().images.flatten(1).unique(dim=0)) == 12


def test_downloading(tmp_path, monkeypatch):
    def serve(download):
        monkeypatch.setitem(
            locate.PUBLIC_SETS, "mnist", replace(locate.PUBLIC_SETS["mnist"], download=download)
        )

    def break_off(folder):
        write(folder / "MNIST/raw/train-images-idx3-ubyte.gz", b"half")
        raise URLError("no route")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    serve(break_off)
    with pytest.raises(InputError, match=f"t10k-labels-idx1-ubyte.gz.* in {tmp_path}.*data_dir="):
        open_public_set("mnist", None)
    serve(lambda folder: write_mnist(folder / "MNIST/raw", pictures(2, 28, 28), [1, 2]))
    assert open_public_set("mnist", None)[0].labels.tolist() == [1, 2]
    serve(break_off)
    assert open_public_set("mnist", None)[0].labels.tolist() == [1, 2]


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"no cifar10 in .*cifar-10-python\.tar\.gz"):
        open_public_set("cifar10", tmp_path)
    write_mnist(tmp_path, pictures(3, 28, 28), [1, 2, 3], packed=True)
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(InputError, match=r"Cannot read mnist .* again"):
        open_public_set("mnist", tmp_path)


def test_augmentation_only_shifts_and_mirrors():
    images = torch.zeros(400, 1, 11, 21)
    images[:, :, 5, 5] = 1
    places = {tuple(place) for place in torch.nonzero(augment(images, 1, True)[:, 0])[:, 1:].tolist()}
    assert places == {(y, x) for y in (4, 5, 6) for x in (4, 5, 6, 14, 15, 16)}


def test_pictures_come_upright_at_the_right_brightness(tmp_path):
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png").flatten().tolist() == pytest.approx([0, 0.5, 1], abs=1e-4)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "turned.png", exif=exif)
    assert read_image(tmp_path / "turned.png").tolist() == [[[0], [1]]]
    Image.new("RGB", (1, 1), "red").convert("P").save(tmp_path / "palette.png")
    assert read_image(tmp_path / "palette.png").flatten().tolist() == [1, 0, 0]
    (tmp_path / "text.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"text\.png"):
        read_image(tmp_path / "text.png")


def test_real_picture_files(real_data):
    turned = [read_image(path) for path in sorted((real_data / "formats/exif-orientation").glob("*.jpg"))]
    assert len(turned) == 8 and all((image - turned[0]).abs().mean() < 0.08 for image in turned)
    suite = {path.stem: read_image(path) for path in (real_data / "formats/pngsuite").glob("*.png")}
    assert len(suite) == 161 and all(0 <= image.min() <= image.max() <= 1 for image in suite.values())
    assert all(
        torch.equal(image, suite[name.replace("basi", "basn")])
        for name, image in suite.items()
        if "basi" in name
    )
