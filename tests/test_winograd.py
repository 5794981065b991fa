from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from advsieve import Guard
from advsieve.attacks.pgd import gradient_of
from advsieve.detectors import MarginDetector
from advsieve.nets.adapter import logits_of
from advsieve.nets.convnet import ConvNet
from advsieve.ops import winograd
from advsieve.ops.winograd import QuickConvolutions, convolve
from advsieve.training.fit import seeded


def assert_near(ours, exact):
    assert (ours - exact).abs().max() < 1e-4 * exact.std()


@pytest.fixture
def calls(monkeypatch):
    seen = []
    monkeypatch.setattr(winograd, "convolve", lambda *each: seen.append(each) or convolve(*each))
    return seen


@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (3, 5, 4, 4), (2, 33, 7, 10), (70, 8, 9, 5)])
def test_values_and_gradients_are_those_of_a_convolution(shape):
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(each, generator=generator).requires_grad_() for each in (shape, (6, shape[1], 3, 3))]
    results = []
    for outputs in (convolve(*given), F.conv2d(*(each.double() for each in given), padding=1)):
        first = torch.autograd.grad(outputs.square().sum(), given, create_graph=True)
        results.append([outputs, *first, *torch.autograd.grad(first[0].square().sum(), given)])
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact)


@pytest.mark.parametrize(
    ("settings", "quick"),
    [
        ({}, True),
        ({"stride": 2}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"padding": 0}, False),
        ({"padding": "same"}, False),
        ({"padding_mode": "reflect"}, False),
    ],
)
def test_any_layer_keeps_its_meaning_and_layout(calls, settings, quick):
    layer = seeded(lambda: nn.Conv2d(64, 64, 3, **{"padding": 1} | settings), 0)
    images = torch.randn(8, 64, 16, 16, generator=torch.Generator().manual_seed(0))
    with QuickConvolutions():
        ours = layer(images)
    assert_near(ours, exact := layer(images))
    assert (ours.stride(), bool(calls)) == (exact.stride(), quick)


def test_an_attack_gets_the_networks_gradient_and_pays_for_no_other(calls, monkeypatch):
    network = seeded(lambda: ConvNet(3, 10, [32, 32], activation="silu"), 0).eval()
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    Guard(network, MarginDetector(network), -1.0)(images)
    assert not calls  # a verdict keeps torch's own arithmetic
    monkeypatch.setattr(winograd._FilterGradient, "backward", None)
    ours = gradient_of(lambda each: logits_of(network, each)[:, 0], images)[1]
    assert calls
    assert_near(ours, torch.autograd.grad(network(images)[:, 0].sum(), images)[0])


def test_threads_and_the_default_dtype_change_nothing(request):
    images, filters = torch.randn(5, 8, 9, 9), torch.randn(4, 8, 3, 3)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(partial(torch.set_default_dtype, torch.float32))
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    assert_near(convolve(images, filters), F.conv2d(images, filters, padding=1))


def test_a_network_may_change_the_result_in_place():
    images, filters = torch.randn(2, 4, 5, 5, requires_grad=True), torch.randn(4, 4, 3, 3)
    filters = filters.contiguous(memory_format=torch.channels_last)
    results = convolve(images, filters), F.conv2d(images, filters, padding=1)
    assert_near(*(torch.autograd.grad(each.relu_().sum(), images)[0] for each in results))
