"""How a guard generalises, repairs and certifies, how it meets other photos, and ShuffleDetect's grids.

    python -m benchmarks.detection MEASURE --guard DIR --data-dir DIR [SETTING ...]

The settings are those of evaluate.py, whose stored attack sets are reused.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from statistics import mean

import hydra
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from advsieve import Guard, certify, denoise
from advsieve.attacks.base import sent_through
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.cli import build
from advsieve.cli.main import keep_freed_memory
from advsieve.cli.settings import EvaluateSettings, parse
from advsieve.data.splits import open_splits
from advsieve.data.tree import FileTree
from advsieve.detectors.curriculum import FAMILIES, attacked_lessons, clean_lessons, lesson_count
from advsieve.detectors.fused.detector import USUAL_PARTS, FusedDetector
from advsieve.detectors.fused.evidence import STATISTICS, spans_of
from advsieve.detectors.shuffle import ShuffleDetect
from advsieve.experiments.shuffle_paper.tables import sequential_cells
from advsieve.files import cache_folder
from advsieve.guard.calibration import conformal_threshold
from advsieve.images import encode_image, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import FitData, attack_set
from advsieve.loops.store import Store
from advsieve.metrics import auroc, rate
from advsieve.nets.adapter import predict
from advsieve.nets.behaviour import class_count, signature_of
from advsieve.ops.colour import to_grey
from advsieve.ops.devices import batch_size_for
from advsieve.pictures.decode import read_image
from advsieve.report.tables import Cell, Table, Value, cell
from advsieve.training.transfer import with_substitute
from benchmarks import unlisted
from benchmarks.measure import timed
from benchmarks.results import write_tables

_FAMILY_OF = {"pgd_faint": "pgd"} | dict.fromkeys(["jpeg", "jpeg_proof", "webp"], "upload")


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.guard, self.options = Guard.load(options.guard), options
        self.settings = self.composed(*options.settings)
        sizes = self.guard.about["splits"] or {"defence": 0, "calibration": 0}
        self.splits = open_splits(
            self.settings.dataset.name,
            options.data_dir,
            sizes["defence"],
            sizes["calibration"],
            self.guard.preprocessing,
        )
        # As train.py and evaluate.py name their entries.
        signature = signature_of(self.guard.classifier, self.guard.image_shape)
        self.fitting, self.runtime = (
            Runtime(store=Store(cache_folder() / "stages", each), progress=False)
            for each in (None, signature)
        )

    def composed(self, *settings: str) -> EvaluateSettings:
        with hydra.initialize_config_module("advsieve.conf"):
            config = hydra.compose(
                "evaluate",
                [f"dataset={self.guard.about['dataset'] or 'imagenet'}", "output_dir=.", *settings],
            )
        return parse("evaluate", OmegaConf.to_container(config, resolve=True))

    def attacks(
        self, split: str = "test", *settings: str
    ) -> tuple[Tensor, Tensor, dict[str, tuple[Tensor, Tensor]]]:
        """The split's images and labels, and each attack's images with where it succeeded."""
        _, images, labels = getattr(self.splits, split).load(self.settings.limit)
        sets = {
            name: attack_set(
                self.runtime,
                name,
                with_substitute(
                    sent_through(attack, self.guard.preprocessing),
                    self.runtime,
                    self.guard.classifier,
                    self.splits.train,
                ),
                self.guard.classifier,
                images,
                labels,
            )
            for name, attack in build.attacks(self.composed(*self.options.settings, *settings)).items()
        }
        return images, labels, {name: (each.images, each.succeeded) for name, each in sets.items()}

    def parts(self) -> Iterator[Table]:
        """Over the suites `broad` and `field`."""
        guard, whole = self.guard, FusedDetector(self.guard.classifier)
        data = FitData(
            self.fitting,
            guard.classifier,
            self.splits.defence.load()[1:],
            guard.provenance.eps,
            preprocessing=guard.preprocessing,
        )
        measured, count = partial(data.measured, whole, whole.measure), lesson_count(data.defence[0])
        lessons = {family: measured(each) for family, each in attacked_lessons(data, FAMILIES, count)}
        clean = measured(clean_lessons(data.defence[0], count, self.runtime.seed))
        calibration, spans = (
            measured(self.splits.calibration.load().images),
            spans_of(whole.parts, clean.shape[1]),
        )
        attacked = {
            name: measured(images[succeeded])
            for suite in ("broad", "field")
            for name, (images, succeeded) in self.attacks("test", f"suite={suite}")[2].items()
        }

        @cache
        def flags(parts: tuple[str, ...] = USUAL_PARTS, without: str = "") -> dict[str, Tensor]:
            detector = FusedDetector(guard.classifier, parts=parts)
            kept = [at for part in detector.parts for at in spans[part]]
            taught = torch.cat([rows for family, rows in lessons.items() if family != without])
            detector.learn(clean[:, kept], taught[:, kept])
            threshold = conformal_threshold(detector.score_rows(calibration[:, kept]), 0.02)
            return {name: detector.score_rows(rows[:, kept]) > threshold for name, rows in attacked.items()}

        def summary(found: dict[str, Tensor]) -> list[Cell]:
            shares = {name: float(each.float().mean()) for name, each in found.items()}
            return [Value(mean(shares.values())), Value(min(shares.values())), min(shares, key=shares.get)]

        choices = {
            "all": USUAL_PARTS,
            "statistics alone": tuple(STATISTICS),
            "responses alone": tuple(each for each in USUAL_PARTS if each not in STATISTICS),
        }
        rows = [[name, *summary(flags(parts))] for name, parts in choices.items()]
        yield Table("ablation", "Detection by the detector's parts", ["parts", "mean", "lowest", "on"], rows)

        families = {name: name if name in FAMILIES else _FAMILY_OF.get(name, "") for name in attacked}
        unseen = {name: flags(USUAL_PARTS, family)[name] for name, family in families.items()}
        rows = [
            [name, families[name] or "never fitted on", cell(rate(each))] for name, each in unseen.items()
        ]
        rows.append(["mean", "", summary(unseen)[0]])
        yield Table(
            "unseen",
            "Detection when the attack's family is left out of the fit",
            ["attack", "family", "detected"],
            rows,
        )

    def sources(self) -> Iterator[Table]:
        """Each of `--photos` is a folder or archive of clean pictures."""
        rows, (_, height, width) = [], self.guard.image_shape
        for path in self.options.photos:
            tree = FileTree(path)
            names = tree.pictures()[:: max(1, len(tree.pictures()) // self.options.count)][
                : self.options.count
            ]
            pictures = [read_image(BytesIO(content), name) for _, name, content in tree.read(names)]
            whole = torch.stack([self.guard.preprocessing(each) for each in pictures]) / 255
            corners = [
                each[:, -height:, :width]
                for each in pictures
                if each.shape[1] > height and each.shape[2] > width
            ]
            forms = {
                "resized": whole,
                "resized, grey": torch.stack([to_grey(each).expand_as(each) for each in whole]),
                "resized, JPEG 75": torch.stack(
                    [read_image(BytesIO(encode_image(each, "JPEG", quality=75))) for each in whole]
                ),
                "cropped": torch.stack([each.expand(self.guard.image_shape) for each in corners])
                if corners
                else whole[:0],
            }
            rows.append(
                [path.name, *(cell(rate(self.guard.flag(to_uint8(each)))) for each in forms.values())]
            )
        yield Table("sources", "False alarms on clean pictures from other sources", ["source", *forms], rows)

    def unlisted(self) -> Iterator[Table]:
        _, images, labels = self.splits.test.load(self.settings.limit)
        classifier, images = self.guard.classifier, images / 255
        batches = zip(*(each.split(batch_size_for(images)) for each in (images, labels)), strict=True)
        made, right = (
            [unlisted.attacked(classifier, *each) for each in batches],
            predict(classifier, images) == labels,
        )
        rows = []
        for name in made[0]:
            attacked = torch.cat([each[name] for each in made])
            fooled = right & (predict(classifier, attacked / 255) != labels)
            rows.append([name, cell(rate(fooled[right])), cell(rate(self.guard.flag(attacked[fooled])))])
        rows += [
            [f"clean: {name}", "", cell(rate(self.guard.flag(each)))]
            for name, each in unlisted.changed(images).items()
        ]
        yield Table(
            "unlisted",
            "Of attacked images, those made wrong count",
            ["images", "made wrong", "flagged"],
            rows,
        )

    def repair(self) -> Iterator[Table]:
        """`guard.purify` before the unchanged classifier. The constant is the best on these very images."""
        _, images, labels = self.splits.test.load(self.settings.limit)
        guard, levels = self.guard, round(255 * self.guard.provenance.eps)
        sets = {"clean": images}
        for level in sorted({max(1, round(levels / each)) for each in (8, 4, 2, 1)}):
            attack = Pgd(Budget("linf", level / 255), 10)
            sets[f"PGD {level}/255"] = attack_set(
                self.runtime, str(attack.budget), attack, guard.classifier, images, labels
            ).images

        def right(purify: Callable[[Tensor], Tensor]) -> Tensor:
            return torch.stack(
                [
                    predict(guard.classifier, purify(each / 255).clamp(0, 1)) == labels
                    for each in sets.values()
                ]
            )

        constants = {
            f"{sigma}/255{f', chroma {chroma}×' * (chroma > 1)}": right(
                partial(
                    denoise,
                    sigma=[min(1, sigma / 255 * each) for each in (1, chroma, chroma)][: images.shape[1]],
                )
            )
            for sigma in self.options.sigmas
            for chroma in (1, 1.7)[: images.shape[1]]
        }
        best = max(constants, key=lambda name: constants[name].sum())
        ways = {
            "no filter": right(lambda each: each),
            f"the best constant, σ = {best}": constants[best],
            "`guard.purify`": right(guard.purify),
            "the whole guard": torch.stack([guard(each).label == labels for each in sets.values()]),
        }
        rows = [
            [name, *(Value(float(row.float().mean())) for row in (*each, each))]
            for name, each in ways.items()
        ]
        yield Table("repair", f"Accuracy under 10-step PGD, n={len(labels)}", ["way", *sets, "mean"], rows)

    def certified(self) -> Iterator[Table]:
        """ART has no denoiser and no early stop. It gets the same network, on `--count` images."""
        from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

        _, images, labels = self.splits.test.load(self.settings.limit)
        network, few = self.guard.for_smoothing, images[: self.options.count] / 255
        seconds, found = timed(partial(certify, self.guard, images, radius=0.25, seed=0))
        clean = rate(predict(self.guard.classifier, images / 255) == labels)
        shares = [
            cell(clean),
            cell(rate(found.label == labels)),
            Value(float(found.draws.float().mean()), ".0f"),
        ]
        columns = ["bare accuracy", "certified", "draws an image"]
        yield Table("settled", "The radius 0.25 at σ = 0.25 and α = 0.001", columns, [shares])

        classes = class_count(network, images.shape[1:])
        peer = PyTorchRandomizedSmoothing(
            network, nn.CrossEntropyLoss(), images.shape[1:], classes, scale=0.25
        )
        times = {
            "`radius=0.25`, with BM3D": seconds / len(images),
            "`radius=0.25`, no denoiser": timed(partial(certify, network, few, radius=0.25, denoiser=None))[0]
            / len(few),
            "1,000 draws, no denoiser": timed(partial(certify, network, few, denoiser=None))[0] / len(few),
            "ART, 1,000 draws": timed(partial(peer.certify, few.numpy(), 968, batch_size_for(few)))[0]
            / len(few),
        }
        rows = [
            [name, Value(1e3 * each, ",.0f"), Value(times["ART, 1,000 draws"] / each, ".1f")]
            for name, each in times.items()
        ]
        yield Table("timing", "Beside ART's smoothing", ["way", "ms an image", "times faster"], rows)

    def grids(self) -> Iterator[Table]:
        """On the defence split, since a default is chosen from it."""
        clean, _, attacked = self.attacks("defence")
        rows = []
        for grid in (2, 3, 4, 7 if clean.shape[2] == 28 else 8):
            for turn in (False, True):
                detector = ShuffleDetect(self.guard.classifier, 23, grid, seed=0, turn=turn)
                usual = detector.score(clean)
                areas = [
                    auroc(usual, detector.score(images[succeeded])) for images, succeeded in attacked.values()
                ]
                flagged = cell(rate(usual > detector.published_threshold()))
                rows.append(
                    [
                        f"{grid}×{grid}" + ", turned" * turn,
                        flagged,
                        *(Value(each.value, ".2f") for each in areas),
                        Value(mean(each.value for each in areas), ".3f"),
                    ]
                )
        yield Table(
            "grids", "AUROC with 23 shuffles", ["grid", "clean images flagged", *attacked, "mean"], rows
        )

    def sequential(self) -> Iterator[Table]:
        clean, _, attacked = self.attacks()
        detector, rows = ShuffleDetect(self.guard.classifier, seed=0), []
        for name, images in (
            {"clean": clean} | {name: each[0][each[1]] for name, each in attacked.items()}
        ).items():
            rows.append([name, *sequential_cells(detector.votes(images))])
        yield Table("sequential", "Stopping early", ["images", "passes", "times fewer", "same verdict"], rows)

    def screening(self) -> Iterator[Table]:
        clean, _, attacked = self.attacks()
        network, rows = self.guard.classifier.to(self.runtime.device), []
        quick, exact = (ShuffleDetect(network, seed=0, screened=each) for each in (True, False))
        for name, images in ({"clean": clean} | {name: each[0] for name, each in attacked.items()}).items():
            (own, votes), (theirs, wanted) = (timed(partial(each.votes, images)) for each in (quick, exact))
            times = (Value(1e3 * seconds / len(images), ",.0f") for seconds in (own, theirs))
            rows.append([name, Value(votes.numel(), ","), int((votes != wanted).sum()), *times])
        columns = ["images", "votes", "that differ", "ms an image", "in float32 alone"]
        yield Table("screening", "100 shuffles, with clear votes taken in bfloat16", columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "measure",
        choices=["parts", "sources", "unlisted", "repair", "certified", "grids", "sequential", "screening"],
    )
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--guard", type=Path, required=True)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--photos", type=Path, nargs="*", default=[])
    parser.add_argument(
        "--sigmas",
        type=int,
        nargs="*",
        default=[15, 20, 25, 30, 40],
        help="constants for repair, in grey levels",
    )
    parser.add_argument("--count", type=int, default=200, help="pictures from each of --photos")
    parser.add_argument("--output", type=Path, default=Path("outputs/bench/tables.json"))
    options = parser.parse_intermixed_args()
    keep_freed_memory()
    write_tables("detection", list(getattr(Bench(options), options.measure)()), options.output)


if __name__ == "__main__":
    main()
