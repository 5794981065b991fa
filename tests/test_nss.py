import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from sklearn.svm import SVC

from advsieve import InputError, NssDetector, nss_features
from advsieve.nets.svm import KernelSvm
from advsieve.ops import nss, nss_kernel


def test_mscn_equals_scipy(photo):
    luminance = np.tensordot([0.299, 0.587, 0.114], photo[0].double().numpy(), 1) * 255
    mean, square = (ndimage.gaussian_filter(luminance**k, 7 / 6, mode="nearest", radius=3) for k in (1, 2))
    assert np.allclose(
        nss.mscn(photo)[0], (luminance - mean) / (np.sqrt(np.abs(square - mean**2)) + 1), atol=1e-5
    )


@pytest.mark.parametrize("shape", [0.6, 1.0, 2.0, 4.0])
def test_fits_recover_known_distributions(shape):
    samples = stats.gennorm.rvs(shape, size=400_000, random_state=0)
    variance = stats.gennorm.var(shape)
    assert nss.fit_ggd(nss.sample_moments(torch.tensor(samples)[None]))[0].tolist() == pytest.approx(
        [shape, variance], rel=0.03
    )
    # The right side is twice as wide, and so holds two thirds of the mass.
    skewed = np.abs(samples) * np.resize([-1, 2, 2], len(samples))
    wanted = [skewed.mean(), shape, variance, 4 * variance]
    assert nss.fit_aggd(nss.sample_moments(torch.tensor(skewed)[None]))[0].tolist() == pytest.approx(
        wanted, rel=0.04
    )


def test_features_come_in_the_papers_order():
    y, x = torch.meshgrid(torch.arange(48.0), torch.arange(48.0), indexing="ij")
    # Stripes that run along a direction make its neighbour products the most positive.
    stripes = torch.stack([y, x, x - y, x + y])[:, None].mul(1.3).sin() * 0.4 + 0.5
    assert nss_features(stripes)[:, 2::4].argmax(1).tolist() == [0, 1, 2, 3]


def test_kernel_equals_the_definition(photo, digits):
    for images in (photo[..., :300, :77], digits[0][:20], torch.rand(2, 3, 2, 2), torch.ones(1, 3, 9, 9)):
        assert torch.allclose(nss_kernel.moments(images), nss.moments(images), rtol=1e-4, atol=1e-7)


def test_flat_images_have_finite_features_and_gradients():
    images = torch.zeros(4, 3, 16, 16)
    images[1], images[2, :, 8, 8], images[3, :, :8] = 1, 1, torch.rand(3, 8, 16)
    features = nss_features(images.requires_grad_())
    assert features.isfinite().all() and torch.autograd.grad(features.sum(), images)[0].isfinite().all()
    assert torch.allclose(features[0], features[1])


def test_gradient_predicts_a_small_change(crops):
    images = (crops[:4] * 0.8 + 0.1 + torch.randn(4, 3, 32, 32) * 0.01).requires_grad_()
    gradient = torch.autograd.grad(nss_features(images)[:, 0].sum(), images)[0]
    step = gradient / gradient.flatten(1).norm(dim=1)[:, None, None, None] * 2e-4
    change = (nss_features(images.detach() + step) - nss_features(images.detach() - step))[:, 0] / 2
    assert torch.allclose(change, (gradient * step).sum((1, 2, 3)), rtol=0.05) and (change > 0).all()


@pytest.mark.parametrize("kernel", ["sigmoid", "rbf"])
def test_svm_equals_scikit_learn(kernel, monkeypatch):
    monkeypatch.setattr("advsieve.nets.svm._PENALTIES", (10.0,))
    scale = torch.logspace(-2, 2, 18)
    rows = torch.cat([torch.randn(60, 18), torch.randn(60, 18) + 0.7]) * scale
    svm = KernelSvm(kernel)
    svm.fit(rows[:60], rows[60:])
    standard = (rows.double() - rows.double().mean(0)) / rows.double().std(0, correction=0)
    reference = SVC(kernel=kernel, C=10, gamma=float(svm.gamma), coef0=float(svm.offset)).fit(
        standard, [0] * 60 + [1] * 60
    )
    assert np.allclose(svm(rows), reference.decision_function(standard), atol=1e-3)


def test_a_score_does_not_depend_on_the_batch(digit_guard, digits):
    alone = torch.cat([digit_guard.detector.score(image[None]) for image in digits[0][:5]])
    assert torch.allclose(digit_guard.detector.score(digits[0][:200])[:5], alone, atol=1e-6)


def test_an_unfitted_detector_says_so(crops):
    with pytest.raises(InputError, match="not been fitted"):
        NssDetector().score(crops)
