import itertools

import pytest
import torch
from skimage.metrics import structural_similarity

from advsieve import InputError, denoise, search_lambda
from advsieve.bm3d.search import PAPER_GRID, search
from advsieve.ops.ssim import ssim


class Smoothness(torch.nn.Module):
    """Says class 1 when neighbouring pixels differ by less than the limit."""

    def __init__(self, limit):
        super().__init__()
        self.limit, self.seen = limit, 0

    def forward(self, images):
        self.seen += len(images)
        roughness = images.diff(dim=3).abs().mean((1, 2, 3))
        return torch.stack([roughness, torch.full_like(roughness, self.limit)], dim=1)


def attacked_copy(images):
    return (images + torch.randn(images.shape).sign() * 0.06).clamp(0, 1)


def test_ssim_equals_scikit_image(crops):
    other = attacked_copy(crops)
    options = {
        "gaussian_weights": True,
        "sigma": 1.5,
        "use_sample_covariance": False,
        "data_range": 1,
        "channel_axis": 0,
    }
    wanted = [
        structural_similarity(a.numpy(), b.numpy(), **options) for a, b in zip(crops, other, strict=True)
    ]
    assert torch.allclose(ssim(crops, other), torch.tensor(wanted), atol=1e-4)


@pytest.mark.parametrize(
    ("channels", "grid", "backend"), [(3, None, "auto"), (1, None, "auto"), (3, [0.5, 0, 0.2], "torch")]
)
def test_search_equals_trying_every_candidate(crops, channels, grid, backend):
    clean = crops[[0, 3, 5, 9, 14], :channels, :, :27]
    attacked, classifier = attacked_copy(clean), Smoothness(0.025)
    found = search(classifier, clean, attacked, torch.ones(5, dtype=torch.long), grid, backend=backend)

    lam = torch.tensor(list(itertools.product(sorted(grid or PAPER_GRID), repeat=channels)))
    constrained = 0
    for index in range(5):
        candidates = denoise(attacked[index].expand(len(lam), -1, -1, -1), lam, backend=backend).clamp(0, 1)
        scores, correct = ssim(clean[index], candidates), classifier(candidates).argmax(1) == 1
        best = (scores + 2 * correct).argmax()
        assert torch.equal(found.lam[index], lam[best])
        assert found.repaired[index] == correct.any()
        assert float(found.ssim[index]) == pytest.approx(float(scores[best]), abs=1e-4)
        constrained += best != scores.argmax()
    assert constrained and not found.repaired.all()


def test_ties_go_to_the_smaller_lambda(crops):
    clean = crops[:2, :1].expand(-1, 3, -1, -1)
    attacked = attacked_copy(crops[:2, :1]).expand(-1, 3, -1, -1)
    lam = search_lambda(Smoothness(9), clean, attacked, torch.ones(2, dtype=torch.long))
    assert (lam[:, 0] > 0).all() and (lam[:, 1:] == 0).all()


def test_classifying_stops_at_the_first_correct_candidate(crops):
    classifier = Smoothness(9)
    assert (search_lambda(classifier, crops, crops, torch.ones(16, dtype=torch.long)) == 0).all()
    assert classifier.seen == 16


@pytest.mark.parametrize(
    ("grid", "message"), [([], "must list"), ([-1, 0], "must list"), (list(range(40)), "coarser")]
)
def test_bad_grids(crops, grid, message):
    with pytest.raises(InputError, match=message):
        search_lambda(Smoothness(1), crops, crops, torch.ones(16, dtype=torch.long), grid)
