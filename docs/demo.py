"""A real photo, attacked, caught and repaired. `make demo` runs this."""

from pathlib import Path

import torch
from skimage import data

import advsieve
from advsieve.attacks.base import run_attack
from advsieve.attacks.pgd import Pgd
from advsieve.cli.main import keep_freed_memory
from advsieve.data.imagenet import imagenet_names
from advsieve.data.splits import open_splits
from advsieve.files import write_atomically
from advsieve.images import encode_image, to_uint8
from advsieve.nets.adapter import predict
from advsieve.purifiers import AdaptiveBm3d
from advsieve.report.figures import sheet, stretched

EPS, FOLDER = 4 / 255, Path("outputs/demo")

keep_freed_memory()
classifier, names = advsieve.load_classifier("resnet18.a1_in1k"), imagenet_names()
print("Fitting a small guard for ResNet-18 on 48 crops of other photos. A real one needs hundreds.")
crops = open_splits("photos", None, 48, 1, classifier.preprocessing).defence.load().images / 255
guard = advsieve.Guard.fit(
    classifier,
    crops,
    predict(classifier, crops),
    EPS,
    false_alarm=0.05,
    detector=advsieve.FusedDetector(classifier, families=["fgsm", "pgd"], lessons=192),
    purifier=AdaptiveBm3d(pairs=40, eps_scales=[0.5, 1], grid=[0.03], noise=[0.05, 0.1]),
    progress=False,
)

clean = guard.preprocess([Path(data.data_dir, "coffee.png")])
attack = Pgd(advsieve.Budget("linf", EPS), steps=20)
attacked = run_attack(attack, classifier, clean, predict(classifier, clean), seed=0).images
files = {FOLDER / "clean.png": to_uint8(clean), FOLDER / "attacked.png": attacked}
for path, image in files.items():
    write_atomically(path, encode_image(image[0], "PNG"))

# The files hold the model's own crop, so they are not cropped again.
images = [advsieve.read_image(path)[None] for path in files]
before, after = (guard(image).rows()[0] for image in images)
for path, verdict in zip(files, (before, after), strict=True):
    print(
        f"{path.name}: ResNet-18 says {names[verdict.classifier_label]!r}. The guard "
        f"{'flags' if verdict.flagged else 'passes'} it (p = {verdict.p_value:.2f}), and says "
        f"{names[verdict.label]!r}."
    )
shown = [255 * images[0], 255 * images[1], stretched(images[1] - images[0]), 255 * guard.purify(images[1])]
captions = [
    f"clean\n{names[before.classifier_label]}",
    f"attacked\n{names[after.classifier_label]}",
    "the change\n(stretched)",
    f"{'flagged, repaired' if after.flagged else 'missed'}\n{names[after.label]}",
]
write_atomically(FOLDER / "demo.png", sheet([torch.cat(shown)], [captions]))
print(f"See {FOLDER / 'demo.png'}")
