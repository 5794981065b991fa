import copy
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from skimage import data

# Triton reads this when it is first imported, which Lightning brings about.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Some tests load a model past advsieve, which would limit this. A far longer one overflows.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

from commands import QUIET, SMALL, convnet

from advsieve.cli.main import keep_freed_memory, launch
from advsieve.data.splits import open_splits
from advsieve.nets.checkpoints import load_weights

keep_freed_memory()
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's stage cache, but let them share downloaded weights."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(home / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # ART makes a folder in the home directory when it is imported.
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("WANDB_MODE", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("ADVSIEVE_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the real data sets: set ADVSIEVE_TEST_DATA to their folder")
    return folder.resolve()


@pytest.fixture(scope="session")
def photo():
    return torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255


@pytest.fixture(scope="session")
def crops(photo):
    """Sixteen 32×32 colour images."""
    return (
        photo[0, :, ::2, ::2].unfold(1, 32, 64).unfold(2, 32, 64).permute(1, 2, 0, 3, 4).flatten(0, 1).clone()
    )


@pytest.fixture(scope="session")
def digit_splits():
    return open_splits("mnist5k", None, 500, 1000)


@pytest.fixture(scope="session")
def digits(digit_splits):
    """Float test images and their labels."""
    _, images, labels = digit_splits.test.load()
    return images / 255, labels


@pytest.fixture(scope="session")
def digit_net():
    """Four epochs on mnist5k. It is kept, as each version of torch would train a slightly different one."""
    load_weights(network := convnet((8, 16, 32)), ROOT / "tests/digit_net.safetensors")
    return network


@pytest.fixture(scope="session")
def digit_guard(digit_net, digit_splits):
    import advsieve

    _, images, labels = digit_splits.calibration.load(500)
    return advsieve.Guard.fit(
        digit_net, images, labels, eps=76 / 255, false_alarm=0.02, detector="nss", progress=False
    )


@pytest.fixture(scope="session")
def fused_guard(digit_net, digit_splits, digit_guard):
    import advsieve

    _, images, labels = digit_splits.calibration.load()
    detector = advsieve.FusedDetector(digit_net, lessons=600)
    guard = advsieve.Guard.fit(
        digit_net, images, labels, 76 / 255, resize="stretch", detector=detector, repair=False, progress=False
    )
    guard.purifier, guard.recovery = digit_guard.purifier, digit_guard.recovery
    return guard


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder in which train.py has made a small guard."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        launch("train", [*QUIET, *SMALL, "output_dir=trained", "logger=wandb"])
    return folder


@pytest.fixture
def project(trained, monkeypatch):
    monkeypatch.chdir(trained)
    return trained


@pytest.fixture
def saved_guard(fused_guard, tmp_path, monkeypatch):
    """An empty working directory but for `guard`."""
    monkeypatch.chdir(tmp_path)
    guard = copy.deepcopy(fused_guard)
    guard.provenance.class_names = [f"={digit}" for digit in range(10)]
    guard.save("guard")
