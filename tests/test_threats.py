from io import BytesIO

import pytest
import torch
from commands import convnet
from PIL import Image
from torch import nn

from advsieve import (
    Budget,
    Guard,
    InputError,
    Patch,
    Preprocessing,
    Sparse,
    Subspace,
    Upload,
    audit,
    evaluate,
)
from advsieve.attacks.base import run_attack, sent_through
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.rays import RayS
from advsieve.detectors import MarginDetector
from advsieve.images import encode_image, to_uint8
from advsieve.training.transfer import Transfer

GREY = torch.full((1, 3, 16, 16), 128 / 255)
CROPPING = Preprocessing((3, 16, 16), 20, "bicubic")


def linear(direction, bias=-1e3):
    """Class 1 gains along the direction."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(direction.numel(), 2))
    model[1].weight.data = torch.stack([0 * direction.flatten(), direction.flatten()])
    model[1].bias.data = torch.tensor([0, bias - float((direction * GREY).sum())])
    return model


def levels_moved(attack, direction):
    made = run_attack(attack, linear(direction), GREY, [0], 0)
    assert not made.out_of_budget.any()
    return made.images[0].long() - 128


def test_a_patch_fills_one_square_along_the_gradient():
    direction = torch.randn(3, 16, 16)
    change = levels_moved(Pgd(Patch("linf", 0.4, share=0.1), 10, 5), direction)
    rows, columns = torch.nonzero(change.any(0)).unbind(1)
    assert len(rows) == 25 and rows.max() - rows.min() == columns.max() - columns.min() == 4
    assert torch.equal(change[:, rows, columns], 102 * direction[:, rows, columns].sign().long())


def test_sparse_changes_take_the_pixels_that_matter():
    direction = 0.01 * torch.randn(3, 16, 16)
    direction[:, [1, 7, 12], [3, 9, 0]] = torch.tensor([1.0, -2, 3])
    change = levels_moved(Pgd(Sparse("linf", 0.4, share=3 / 256), 5, 5, False), direction)
    assert torch.equal(change, 102 * direction.round().sign().long())


def test_each_subspace_holds_its_changes():
    direction = torch.randn(3, 16, 16)
    bright, colour, flat = (
        levels_moved(Pgd(Subspace("linf", 8 / 255, **each), 5), direction)
        for each in ({"only": "brightness"}, {"only": "colour"}, {"share": 1 / 16})
    )
    assert torch.equal(bright, 8 * direction.sum(0).sign().long().expand(3, -1, -1))
    assert not colour.sum(0).any() and colour.abs().max() == 8
    assert torch.equal(flat, 8 * direction.sum((1, 2), keepdim=True).sign().long().expand(3, 16, 16))


@pytest.mark.parametrize(
    "threat", [Patch("linf", 1), Sparse("linf", 1), Subspace("linf", 0.3, share=0.2)], ids=str
)
def test_the_wrapper_holds_any_attack_to_the_threat_model(threat):
    class Everywhere(Pgd):
        def __call__(self, target, images, *_):
            return images + 0.2 * torch.randn_like(images).sign()

    made = run_attack(Everywhere(threat), linear(torch.randn(3, 16, 16)), GREY, [0], 0)
    change = made.images / 255 - GREY
    assert (
        made.out_of_budget.all() and change.any() and (threat.project(change) - change).abs().max() < 1 / 255
    )
    with pytest.raises(InputError, match="needs the norm linf"):
        type(threat)("l2", 1)


def test_an_upload_is_a_real_file_of_the_whole_picture(photo):
    sent, whole = [], photo[..., 100:150, 100:170]

    class Watched(Pgd):
        def __call__(self, *arguments):
            sent.append(super().__call__(*arguments))
            return sent[-1]

    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2))
    attack = sent_through(
        Watched(Budget("linf", 8 / 255, upload=Upload(quality=70)), 3, random_start=False), CROPPING
    )
    made = run_attack(attack, network, whole, [0], 0)
    Image.fromarray(to_uint8(sent[0])[0].permute(1, 2, 0).numpy()).save(file := BytesIO(), "JPEG", quality=70)
    assert torch.equal(made.images[0], CROPPING(file.getvalue()))
    # What the crop cuts off has no gradient.
    change = (sent[0] - whole).abs()
    assert change.max() == pytest.approx(8 / 255, abs=1e-6) and not change[..., :8].any()


def test_an_image_is_made_a_picture_that_comes_back_as_itself(photo):
    image = CROPPING(encode_image(photo[0, :, :60, :60], "PNG"))[None]
    upload = Upload("PNG", scale=2).through(CROPPING)
    assert upload.pictures(image).shape[2:] == (40, 40)
    error = (upload.delivered(upload.pictures(image)).float() - image).abs().mean()
    assert error < image.float().diff().abs().mean() / 5
    assert Upload(scale=2).through(Preprocessing((3, 16, 16))).scale == 1


def test_an_attack_that_sees_the_file_survives_it_more_often(digit_net, digits):
    saved, proof = (
        run_attack(
            Pgd(Budget("linf", 0.15, upload=Upload(quality=10, survive=each)), 10),
            digit_net,
            digits[0][:200],
            digits[1][:200],
            0,
        ).succeeded.sum()
        for each in (False, True)
    )
    lossless = run_attack(Pgd(Budget("linf", 0.15), 10), digit_net, digits[0][:200], digits[1][:200], 0)
    assert 0 < saved <= proof < lossless.succeeded.sum()


def test_rays_reach_a_linear_boundary_from_labels_alone():
    class Labels(nn.Module):
        def forward(self, images):
            return nn.functional.one_hot(model(images).argmax(1), 2) * 3.0

    direction = torch.randn(3, 4, 1).sign().repeat_interleave(4, 1).expand(3, 16, 16)
    direction = direction * direction.sum().add(0.5).sign()
    model = linear(direction, -7.5 / 255 * direction.numel())
    found = [
        run_attack(RayS(Budget("linf", each / 255), 1500), Labels(), GREY, [0], 0).succeeded
        for each in (7, 10)
    ]
    assert [bool(each) for each in found] == [False, True]


def test_transfer_never_takes_the_classifiers_gradient(digit_net, digits):
    class Sealed(nn.Module):
        def forward(self, images):
            return digit_net(images).detach()

    attacks = {
        "learnt": Transfer(Budget("linf", 0.3), 10),
        "random": Transfer(Budget("linf", 0.3), 10, source=convnet((4, 8))),
    }
    found = evaluate(Sealed(), digits[0][:200], digits[1][:200], attacks, progress=False).metrics["attacks"]
    assert found["learnt"]["success_rate"] > found["random"]["success_rate"] + 0.2


@pytest.mark.parametrize(
    "threat", [Patch("linf", 1, share=0.1), Budget("linf", 0.3, upload=Upload(scale=2))], ids=str
)
def test_the_audit_shares_the_threat_models(threat, digit_net, digits):
    guard = Guard(
        digit_net, MarginDetector(digit_net), -0.2, preprocessing=Preprocessing((1, 28, 28), "stretch")
    )
    images, labels = (column[:12] for column in digits)
    result = audit(
        guard, images, labels, threat, attacks=("joint", "pgd", "transfer"), steps=20, study=2, progress=False
    )
    assert result.undetected_error_rate > 0.7 and torch.equal(
        guard(result.images).label, result.verdict.label
    )
    touched = (to_uint8(result.images) != to_uint8(images)).sum((1, 2, 3))
    assert touched.max() > 300 if threat.upload else 0 < touched.max() <= 81
