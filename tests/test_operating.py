"""P-values, a new rate, export and the service."""

import copy
import json
import pickle
from pathlib import Path

import onnxruntime
import pytest
import torch
from commands import advsieve, rows_of, save

from advsieve import Budget, Guard, InputError, ShuffleDetect
from advsieve.attacks.base import run_attack
from advsieve.attacks.pgd import Pgd
from advsieve.guard.calibration import Calibration
from advsieve.images import encode_image
from benchmarks.serving import post, service


@pytest.fixture(scope="module")
def mixed(digit_net, digits):
    """Clean images, then attacked ones."""
    images, labels = (column[:60] for column in digits)
    return torch.cat(
        [images, run_attack(Pgd(Budget("linf", 0.1), 10), digit_net, images, labels, 0).images / 255]
    )


def test_p_values_count_the_clean_scores_that_are_as_high():
    calibration = Calibration(torch.tensor([[3.0, 1, 2, 2]]))
    found = calibration.p_values(torch.tensor([0, 2, 2.5, 9, torch.nan]))
    assert found.tolist() == pytest.approx([1, 0.8, 0.4, 0.2, 0.2])


def test_an_image_is_flagged_when_its_p_value_is_within_the_rate(fused_guard, digits, mixed, tmp_path):
    fused_guard.save(tmp_path)
    verdict, clean = Guard.load(tmp_path)(mixed), fused_guard(digits[0]).p_value
    assert torch.equal(verdict.flagged, verdict.p_value <= 0.02) and 40 < verdict.flagged.sum() < 70
    assert torch.equal(verdict.p_value, fused_guard(mixed).p_value)
    assert all((clean <= level).float().mean() < level + 0.05 for level in (0.05, 0.2, 0.5))
    assert abs((clean <= 0.5).float().mean() - 0.5) < 0.06


def test_a_verdict_explains_itself_and_still_unpacks_into_three(fused_guard, mixed):
    label, _, flagged = verdict = pickle.loads(pickle.dumps(fused_guard(mixed)))
    assert torch.equal(verdict.classifier_label, fused_guard.classifier(mixed).argmax(1))
    assert (label != verdict.classifier_label)[flagged].any()
    speckled = (mixed[:8] + 0.2 * torch.randn(8, 1, 28, 28).sign()).clamp(0, 1)
    statistics = {"nss", "noise", "coarse_noise"}
    assert sum(each in statistics for each in fused_guard(speckled).evidence) >= 6
    assert set(verdict.evidence) - statistics
    pictures = fused_guard([encode_image(each, "PNG") for each in mixed[58:62]])
    assert pictures.evidence == verdict.evidence[58:62] and torch.equal(
        pictures.p_value, verdict.p_value[58:62]
    )


def test_calibrating_sets_the_rate_and_fits_nothing(fused_guard, digits, digit_splits):
    guard = copy.deepcopy(fused_guard)
    scores = guard(digits[0]).score
    guard.calibrate(digits[0][:499].repeat(2, 1, 1, 1), false_alarm=0.1)
    verdict = guard(digits[0])
    assert verdict.flagged[:499].sum() == 49 and 0.05 < verdict.flagged[499:].float().mean() < 0.15
    assert torch.equal(verdict.score, scores) and torch.equal(verdict.flagged, verdict.p_value <= 0.1)
    assert guard.calibrate(digit_splits.calibration.load()[1]).calibration.scores.shape == (1, 500)
    with pytest.raises(InputError, match=r"at least 49 .* there are 10"):
        guard.calibrate(digits[0][:10], 0.02)
    assert guard.provenance.false_alarm == 0.02 and fused_guard.calibration.scores.shape[0] > 1


def test_the_commands_calibrate_and_notice_too_many_flags(saved_guard, digits, mixed, capsys):
    for at, image in enumerate(mixed):
        save(f"{'clean' if at < 60 else 'attacked'}/{at}.png", image)
    assert (
        advsieve("calibrate", "clean", "--guard", "guard", "--false-alarm", "10%", "--output", "guard") == 0
    )
    assert Guard.load("guard/previous/1").provenance.false_alarm == 0.02
    assert advsieve("scan", "clean", "--guard", "guard", "--output", "rows.csv") == 1
    rows = rows_of("rows.csv")
    assert (
        sum(float(row["p_value"]) <= 0.1 for row in rows) == sum(row["flagged"] == "1" for row in rows) == 5
    )
    assert all(row["evidence"] and row["classifier_label"] for row in rows)
    assert "far more" not in capsys.readouterr().err
    advsieve("scan", "attacked", "--guard", "guard")
    assert "far more than the 10%" in capsys.readouterr().err


def test_onnx_gives_the_same_flags_at_any_batch_size(saved_guard, mixed):
    assert advsieve("export", "--guard", "guard", "--output", "guard.onnx") == 0
    session, wanted = onnxruntime.InferenceSession("guard.onnx"), Guard.load("guard")(mixed)
    for count in (1, len(mixed)):
        label, score, flagged = session.run(["label", "score", "flagged"], {"images": mixed[:count].numpy()})
        assert flagged.tolist() == wanted.flagged[:count].tolist()
        assert label.tolist() == wanted.classifier_label[:count].tolist()
        assert score == pytest.approx(wanted.score[:count].numpy(), abs=2e-3)
    bad = torch.stack([mixed[0] * 255, mixed[0] * torch.nan, mixed[0]])
    assert session.run(["flagged"], {"images": bad.numpy()})[0].tolist() == [True, True, False]
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["shape"] == [1, 28, 28]


def test_torch_export_and_compile_give_the_same_flags(fused_guard, mixed):
    wanted, batch = fused_guard(mixed), ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(fused_guard, (mixed[:3],), dynamic_shapes=batch).module()(mixed)
    assert torch.equal(exported.flagged, wanted.flagged) and torch.allclose(
        exported.score, wanted.score, atol=2e-3
    )
    graphs = []
    compiled = torch.compile(fused_guard, backend=lambda graph, _: graphs.append(graph) or graph)(mixed)
    assert len(graphs) == 1 and len(graphs[0].graph.nodes) > 500
    assert torch.equal(compiled.flagged, wanted.flagged) and torch.equal(compiled.label, wanted.label)
    assert compiled.evidence == wanted.evidence


def test_a_random_detector_is_not_exported(digit_net, tmp_path, capsys):
    Guard(digit_net, ShuffleDetect(digit_net), 0.5, image_shape=(1, 28, 28)).save(tmp_path)
    assert advsieve("export", "--guard", tmp_path, "--output", tmp_path / "a.onnx") == 2
    assert "cannot be exported" in capsys.readouterr().err and not (tmp_path / "a.onnx").exists()


def test_the_documented_service_answers_with_the_label_alone(saved_guard, digits):
    jpeg = encode_image(digits[0][0], "JPEG", quality=90)
    with service(Path("guard")) as client:
        assert post(client, jpeg).json() == {"label": int(digits[1][0])}
        assert client.post("/classify", content=jpeg[:100]).status_code == 422
        assert client.post("/classify", content=bytes(20 * 2**20 + 1)).status_code == 413
