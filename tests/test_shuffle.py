import numpy as np
import pytest
import torch

from advsieve import InputError, ShuffleDetect
from advsieve.experiments.shuffle_paper.votes import confusion, psi, s_min, t_optimal
from advsieve.ops.shuffle import draw_permutations, shuffle_patches
from advsieve.ops.stopping import replay
from advsieve.ops.table_a3 import table_a3


class BrightestQuarter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, images):
        self.calls.append(len(images))
        return torch.nn.functional.adaptive_avg_pool2d(images.mean(1), 2).flatten(1)


def test_patches_are_numbered_by_row_and_the_remainder_stays():
    image = torch.arange(25.0).view(1, 1, 5, 5)
    assert shuffle_patches(image, torch.tensor([[2, 0, 1, 3]]))[0, 0].tolist() == [
        [10, 11, 0, 1, 4],
        [15, 16, 5, 6, 9],
        [2, 3, 12, 13, 14],
        [7, 8, 17, 18, 19],
        [20, 21, 22, 23, 24],
    ]


def test_permutations_are_distinct_and_never_the_identity():
    drawn = {tuple(order) for order in draw_permutations(np.random.default_rng(0), 2, 23).tolist()}
    assert len(drawn) == 23 and (0, 1, 2, 3) not in drawn
    assert all(sorted(order) == [0, 1, 2, 3] for order in drawn)


def test_score_has_its_known_value():
    images = torch.zeros(2, 1, 8, 8)
    images[0, :, :4, :4] = 1
    # Five of the 23 permutations leave the bright patch in place.
    assert ShuffleDetect(BrightestQuarter(), 23, grid=2).score(images).tolist() == pytest.approx([18 / 23, 0])


@pytest.mark.parametrize(
    ("shuffles", "ratio", "votes"), [(100, 0.51, 51), (100, 0.57, 57), (11, 0.51, 5), (1, 0.51, 1)]
)
def test_the_papers_rule(shuffles, ratio, votes):
    threshold = ShuffleDetect(BrightestQuarter(), shuffles, ratio=ratio).published_threshold()
    assert (votes - 1) / shuffles < threshold < votes / shuffles


def test_stopping_early_gives_the_same_verdict_in_fewer_passes(crops):
    classifier = BrightestQuarter()
    detector, images = ShuffleDetect(classifier, seed=1), torch.cat([crops, torch.zeros_like(crops[:2])])
    scores = detector.score(images)
    assert sum(classifier.calls) == 101 * len(images) and len(classifier.calls) < 20
    for threshold in (-1, 0, 0.505, 0.75, float(scores[3]), 1):
        classifier.calls.clear()
        assert torch.equal(detector.exceeds(images, threshold), scores > threshold)
        assert sum(classifier.calls) < 101 * len(images)
    classifier.calls.clear()
    detector.exceeds(images[-1:], 0.505)
    assert sum(classifier.calls) == 1 + 50


def test_permutations_follow_the_seed_and_image_but_not_the_batch(crops):
    def scores(images, **options):
        return ShuffleDetect(BrightestQuarter(), **options).score(images)

    assert torch.equal(scores(crops, seed=1)[4:6], scores(crops[4:6], seed=1))
    assert not torch.equal(scores(crops, seed=1), scores(crops, seed=2))
    assert not torch.equal(scores(crops), scores(crops))
    dimmed = crops[5] * torch.linspace(0.5, 1, 8)[:, None, None, None]
    assert len(scores(dimmed, seed=1).unique()) > 1 == len(scores(dimmed, seed=1, fixed=True).unique())


def test_a_classifier_in_training_mode_is_not_changed(crops):
    classifier = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Dropout(), BrightestQuarter())
    detector = ShuffleDetect(classifier, 10)
    assert torch.equal(detector.score(crops), detector.score(crops))
    assert classifier[0].training and classifier[0].num_batches_tracked == 0


def test_the_stand_in_follows_the_score(digit_net, digits):
    detector, images = ShuffleDetect(digit_net, 3, grid=2), digits[0][:60].clone().requires_grad_()
    stand_in = detector.surrogate(images)
    assert torch.allclose(stand_in, detector.score(images)) and 0 < stand_in.mean() < 1
    assert torch.autograd.grad(stand_in.sum(), images)[0].flatten(1).norm(dim=1).min() > 0


def test_too_many_shuffles_for_the_grid():
    with pytest.raises(InputError, match="from 1 to 23"):
        ShuffleDetect(BrightestQuarter(), grid=2)


def test_turned_patches_take_all_eight_symmetries():
    image = torch.arange(16.0).view(1, 1, 4, 4)
    corners = [shuffle_patches(image, torch.tensor([[4 * turn, 1, 2, 3]]))[0, 0] for turn in range(8)]
    patch = image[0, 0, :2, :2].numpy()
    wanted = {np.rot90(each, turns).tobytes() for each in (patch, patch.T) for turns in range(4)}
    assert {each[:2, :2].numpy().tobytes() for each in corners} == wanted
    assert all(torch.equal(each[2:], image[0, 0, 2:]) for each in corners)
    assert len(draw_permutations(np.random.default_rng(0), 2, 100, turn=True).unique(dim=0)) == 100


def test_table_a3():
    table = table_a3()
    assert len(table.unique(dim=0)) == 100 and (table.sort().values == torch.arange(16)).all()
    # Its first cycle is (1, 13, 4, 6): patch 1 moves to place 13, and so on.
    assert table[0, [12, 3, 5, 0]].tolist() == [0, 12, 3, 5]


@pytest.mark.parametrize("error_rate", [0, 0.01, 0.03])
def test_the_statistical_stop_keeps_its_error_rate(error_rate):
    votes = torch.rand(20_000, 100) < torch.rand(20_000, 1)
    cast, ayes = replay(votes, 51, error_rate)
    assert ((ayes / cast > 0.505) != (votes.sum(1) >= 51)).float().mean() <= error_rate
    assert cast.float().mean() < {0: 80, 0.01: 30, 0.03: 20}[error_rate]


def test_the_sequential_detector_casts_the_votes_that_the_rule_asks_for(digit_net, digits):
    images, calls = digits[0][:20], []
    detector = ShuffleDetect(digit_net, seed=1)
    labels = detector.shuffled_labels(images)
    assert torch.equal(detector.votes(images), labels[:, 1:] != labels[:, :1])
    cast, ayes = replay(detector.votes(images), 51, 0.03)
    with digit_net.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0]))):
        scores = ShuffleDetect(digit_net, seed=1, error_rate=0.03).score(images)
    assert torch.allclose(scores, ayes / cast) and sum(calls) == 20 + cast.sum() < 20 * 101 / 5


def test_the_papers_measures():
    def votes(*rows):
        return torch.tensor([[letter == "y" for letter in row] for row in rows])

    clean, attacked = votes("nnnn", "yyyn", "nnny"), votes("yyyy", "nnyy", "nnnn")
    found = confusion(clean, attacked, 0.51)
    assert found == (2, 1, 1) and (found.precision, found.recall, found.f1) == pytest.approx([2 / 3] * 3)
    assert psi(attacked)[[1, 3, 3], [0, 1, 3]].tolist() == pytest.approx([1 / 3, 2 / 3, 1 / 3])
    assert s_min(attacked) == 2
    assert (
        t_optimal(clean, attacked, 0.51) == 3 and t_optimal(votes("nnnnnnnn"), votes("nnnnyyyy"), 0.51) == 7
    )


class Brittle(torch.nn.Module):
    """Its logits are small differences of large sums, which bfloat16 loses."""

    def __init__(self, offset):
        super().__init__()
        self.linear, self.offset = torch.nn.Linear(3 * 32 * 32, 40), offset

    def forward(self, images):
        return self.linear(images.flatten(1) + self.offset) - self.offset * self.linear.weight.sum(1)


@pytest.mark.parametrize(("offset", "least", "most"), [(0, 0.01, 0.3), (200, 0.9, 1)])
def test_half_precision_casts_the_same_votes(offset, least, most, monkeypatch):
    monkeypatch.setattr("advsieve.detectors.screening.has_bfloat16", lambda device: True)
    network, images, exact = Brittle(offset), torch.rand(8, 3, 32, 32), []
    wanted = ShuffleDetect(network, seed=0, screened=False).votes(images)
    network.linear.register_forward_hook(lambda *call: exact.append(len(call[2]) * (call[2].itemsize == 4)))
    assert torch.equal(ShuffleDetect(network, seed=0).votes(images), wanted)
    assert 0 < wanted.float().mean() < 1 and least <= (sum(exact) - 8) / 800 <= most


def test_a_network_that_cannot_run_in_bfloat16_still_votes(monkeypatch):
    monkeypatch.setattr("advsieve.detectors.screening.has_bfloat16", lambda device: True)
    network, images = Brittle(0), torch.rand(4, 3, 32, 32)
    wanted = ShuffleDetect(network, seed=0, screened=False).score(images)
    network.linear.register_forward_hook(lambda _, __, output: torch.from_numpy(output.numpy()))
    assert torch.equal(ShuffleDetect(network, seed=0).score(images), wanted) and wanted.any()
