import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import advsieve, save
from torch import nn

from advsieve import Budget, Guard, InputError, denoise, read_image
from advsieve.attacks.base import run_attack
from advsieve.attacks.pgd import Pgd
from advsieve.images import to_uint8
from advsieve.purifiers import AdaptiveBm3d
from advsieve.purifiers.adaptive_bm3d.candidates import Candidate, candidates_for


def test_the_cnn_filters_an_attack_harder_than_a_clean_image(
    digit_net, digit_splits, digits, monkeypatch, tmp_path
):
    monkeypatch.setattr("advsieve.pipeline.fit.recovery_plan", lambda *_: None)
    # On half as many images, it is chance whether the CNN or the best constant wins.
    taught = digit_splits.calibration.load()[1:]
    Guard.fit(digit_net, *taught, 76 / 255, detector="margin", progress=False).save(tmp_path)
    guard = Guard.load(tmp_path)
    images, labels = (column[:200] for column in digits)
    attacked = run_attack(Pgd(Budget("linf", 0.15), 10), digit_net, images, labels, 0).images / 255
    purifier = guard.purifier
    assert purifier.choices(attacked).median() > purifier.choices(images).median()

    def accuracy(purify):
        return (digit_net(purify(torch.cat([images, attacked]))).argmax(1) == labels.repeat(2)).float().mean()

    constants = [accuracy(lambda x, each=each: each(x, "standard", "auto")) for each in purifier.candidates]
    assert accuracy(guard.purify) >= max(constants) - 0.02 > constants[0]


def test_a_cnn_that_does_worse_gives_way_to_the_best_constant(digit_net, digits, monkeypatch, tmp_path):
    def always_the_first(runtime, learner, *_):
        nn.init.zeros_(learner.network.head[1].weight)
        learner.network.head[1].bias.data = torch.tensor([1.0, 0])

    monkeypatch.setattr("advsieve.purifiers.adaptive_bm3d.fitting.train", always_the_first)
    monkeypatch.setattr("advsieve.pipeline.fit.recovery_plan", lambda *_: None)
    purifier = AdaptiveBm3d(grid=[0, 0.6])
    guard = Guard.fit(
        digit_net, digits[0][:300], digits[1][:300], 0.2, detector="margin", purifier=purifier, progress=False
    )
    guard.save(tmp_path)
    assert guard.about["lambda_chosen"] == "best constant"
    assert torch.equal(Guard.load(tmp_path).purify(digits[0][:4]), denoise(digits[0][:4], 0.6).clamp(0, 1))


def test_the_command_writes_the_guards_picture(saved_guard, digits):
    noisy = to_uint8((digits[0][:1] + 0.2 * torch.randn(28, 28).sign()).clamp(0, 1))
    save("in/a.png", noisy[0])
    assert advsieve("purify", "in", "--output", "out", "--guard", "guard") == 0
    written = to_uint8(read_image("out/a.png"))
    assert torch.equal(written, to_uint8(Guard.load("guard").purify(["in/a.png"]))[0])
    assert not torch.equal(written, noisy[0])


def test_added_noise_is_filtered_out_again_and_repeats(photo):
    image, drowning = photo[..., 100:164, 200:264], candidates_for(8 / 255, False, None, None)[-1]
    purified = drowning(image.repeat(2, 1, 1, 1), "standard", "auto")
    assert drowning.noise == 0.16 and torch.equal(purified[0], purified[1])
    assert (purified[0] - image).std() < 0.05 and not torch.equal(
        purified[:1], Candidate(drowning.lam)(image, "standard", "auto")
    )
    with pytest.raises(InputError, match="noise must list"):
        AdaptiveBm3d(noise=[25])


_FIRST_REQUEST = """
import sys, torch, advsieve
from numba.core import event
guard = advsieve.Guard.load(sys.argv[1])
with event.install_recorder("numba:compiler_lock") as compiled:
    flagged = [guard(torch.rand(count, 1, 28, 28).round()).flagged.all() for count in (1, 40)]
print(all(flagged), len(compiled.buffer))
"""


def test_nothing_compiles_on_the_first_flagged_request(saved_guard):
    command = [sys.executable, "-c", "import torch; torch.set_num_threads(2)" + _FIRST_REQUEST, Path("guard")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["True", "0"], done.stderr
