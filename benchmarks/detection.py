"""What the fused detector's parts and lessons add, how it meets other photos, and ShuffleDetect's grids.

    python -m benchmarks.detection MEASURE --guard DIR --data-dir DIR [SETTING ...]

The settings are those of evaluate.py, whose stored attack sets are reused.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import mean

import hydra
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch import Tensor

from advsieve import Guard
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd, log_odds_against, required_gradient
from advsieve.cli import build
from advsieve.cli.main import keep_freed_memory
from advsieve.cli.settings import parse
from advsieve.data.splits import open_splits
from advsieve.data.tree import FileTree
from advsieve.detectors.curriculum import attacked_lessons, clean_lessons, lesson_count, with_unfamiliar
from advsieve.detectors.fused import FAMILIES, PARTS, STATISTICS, VIEWS, FusedDetector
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
from advsieve.ops.colour import to_grey
from advsieve.pictures.decode import read_image
from advsieve.report.tables import Table, Value, cell
from benchmarks.measure import timed
from benchmarks.results import write_tables


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.guard, self.options = Guard.load(options.guard), options
        with hydra.initialize_config_module("advsieve.conf", version_base="1.3"):
            config = hydra.compose(
                "evaluate", [f"dataset={self.guard.about['dataset']}", "output_dir=.", *options.settings]
            )
        self.settings = parse("evaluate", OmegaConf.to_container(config, resolve=True))
        sizes = self.guard.about["splits"]
        self.splits = open_splits(
            self.settings.dataset.name,
            options.data_dir,
            sizes["defence"],
            sizes["calibration"],
            self.guard.preprocessing,
        )
        self.runtime = Runtime(store=Store(cache_folder() / "stages"))

    def attacks(self, split: str = "test") -> tuple[Tensor, Tensor, dict[str, tuple[Tensor, Tensor]]]:
        """The split's images and labels, and each attack's images with where it succeeded."""
        _, images, labels = getattr(self.splits, split).load(self.settings.limit)
        sets = {
            name: attack_set(self.runtime, name, attack, self.guard.classifier, images, labels)
            for name, attack in build.attacks(self.settings).items()
        }
        return images, labels, {name: (each.images, each.succeeded) for name, each in sets.items()}

    def parts(self) -> Iterator[Table]:
        classifier, runtime, whole = self.guard.classifier, self.runtime, FusedDetector(self.guard.classifier)
        data = FitData(runtime, classifier, self.splits.defence.load()[1:], self.guard.provenance.eps)
        measured = partial(data.measured, whole, whole.measure)
        pool = clean_lessons(data.defence[0], count := lesson_count(data.defence[0]), runtime.seed)
        made = dict(attacked_lessons(data, FAMILIES, pool, count))
        lessons = measured(torch.cat(list(made.values()))).split([len(each) for each in made.values()])
        test, _, attacked = self.attacks()
        clean, calibration, test = (
            measured(each)
            for each in (with_unfamiliar(pool, runtime.seed), self.splits.calibration.load().images, test)
        )
        attacked = {
            name: measured(images[succeeded])
            for name, (images, succeeded) in attacked.items()
            if succeeded.any()
        }
        spans = whole.columns(clean.shape[1])

        def flags(parts: tuple[str, ...], without: str = "") -> dict[str, Tensor]:
            detector = FusedDetector(classifier, parts=parts)
            kept = [at for part in detector.parts for at in spans[part]]
            taught = torch.cat(
                [rows for family, rows in zip(made, lessons, strict=True) if family != without]
            )
            detector.learn(clean[:, kept], taught[:, kept])
            threshold = conformal_threshold(detector.experts(calibration[:, kept]), 0.02)
            return {
                name: detector.experts(rows[:, kept]) > threshold
                for name, rows in ({"clean": test} | attacked).items()
            }

        rows = [[name, cell(rate(each))] for name, each in flags(PARTS).items()]
        yield Table("flagged", "Clean images and successful attacks flagged", ["images", "flagged"], rows)

        choices = {
            "all": PARTS,
            "statistics alone": STATISTICS,
            "colour NSS alone": ("nss",),
            "responses alone": ("margin", *VIEWS),
        }
        choices |= {f"without {part}": tuple(each for each in PARTS if each != part) for part in PARTS}
        rows = []
        for name, parts in choices.items():
            shares = [float(each.float().mean()) for each in flags(parts).values()]
            rows.append([name, *(Value(share) for share in shares), Value(mean(shares[1:]))])
        sizes = [f"{name}, n={len(each)}" for name, each in ({"clean": test} | attacked).items()]
        yield Table(
            "ablation", "Images flagged, by the detector's parts", ["parts", *sizes, "mean detection"], rows
        )

        unseen = {name: flags(PARTS, self._family(name))[name] for name in attacked}
        rows = [[name, self._family(name), cell(rate(each))] for name, each in unseen.items()]
        rows.append(["mean", "", Value(mean(float(each.float().mean()) for each in unseen.values()))])
        yield Table(
            "unseen",
            "Detection when the attack's family is left out of the fit",
            ["attack", "family", "detected"],
            rows,
        )

    def _family(self, name: str) -> str:
        return next(family for family in sorted(FAMILIES, key=len, reverse=True) if name.startswith(family))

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

    def resizing(self) -> Iterator[Table]:
        """Attacked pictures that were enlarged or shrunk, and are brought back to size as `scan` would."""
        _, labels, attacked = self.attacks()
        rows = []
        for name, (images, succeeded) in attacked.items():
            images, cells = images[succeeded] / 255, []
            for scale in (1, 2, 0.5):
                sent = (
                    to_uint8(F.interpolate(images, scale_factor=scale, mode="bicubic", antialias=True)) / 255
                )
                seen = torch.stack([*map(self.guard.preprocessing, sent)])
                fools = predict(self.guard.classifier, seen / 255) != labels[succeeded]
                cells += [cell(rate(fools)), cell(rate(self.guard.flag(seen[fools])))]
            rows.append([name, *cells])
        columns = [
            f"{size}: {what}"
            for size in ("as made", "doubled", "halved")
            for what in ("still wrong", "of those, flagged")
        ]
        yield Table("resizing", "Attacks that were resized on the way", ["attack", *columns], rows)

    def field(self) -> Iterator[Table]:
        """Harmless noise, and two attacks unlike those that the detector learns from."""
        _, images, labels = self.splits.test.load(self.settings.limit)
        classifier, generator = self.guard.classifier, torch.Generator().manual_seed(0)
        right = predict(classifier, images / 255) == labels
        noisy = to_uint8((images + 2 * torch.randn(images.shape, generator=generator)) / 255)
        rows = [
            [name, "", cell(rate(self.guard.flag(each)))]
            for name, each in {"clean": images, "noise of 2 grey levels": noisy}.items()
        ]
        pgd = attack_set(
            self.runtime, "PGD", Pgd(Budget("linf", 8 / 255), 30), classifier, images, labels
        ).images
        patched, (top, left) = images / 255, (side // 2 - 2 for side in images.shape[2:])
        for _ in range(30):
            gradient = required_gradient(lambda x: log_odds_against(classifier(x), labels), patched)[1]
            place = ..., slice(top, top + 5), slice(left, left + 5)
            patched[place] = (patched[place] + 0.1 * gradient[place].sign()).clamp(0, 1)
        attacked = {
            "PGD 8/255": pgd,
            "PGD 8/255, saved as JPEG 75": self.guard.preprocess(
                [encode_image(each, "JPEG", quality=75) for each in pgd]
            ),
            "a central 5×5 patch": patched,
        }
        for name, each in attacked.items():
            fooled = right & (predict(classifier, to_uint8(each) / 255) != labels)
            rows.append(
                [name, cell(rate(fooled[right])), cell(rate(self.guard.flag(to_uint8(each)[fooled])))]
            )
        yield Table(
            "field", "Of attacked images, those made wrong count", ["images", "made wrong", "flagged"], rows
        )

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
        "measure", choices=["parts", "sources", "resizing", "field", "grids", "sequential", "screening"]
    )
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--guard", type=Path, required=True)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--photos", type=Path, nargs="*", default=[])
    parser.add_argument("--count", type=int, default=200, help="pictures from each of --photos")
    parser.add_argument("--output", type=Path, default=Path("outputs/bench/tables.json"))
    options = parser.parse_intermixed_args()
    keep_freed_memory()
    write_tables("detection", list(getattr(Bench(options), options.measure)()), options.output)


if __name__ == "__main__":
    main()
