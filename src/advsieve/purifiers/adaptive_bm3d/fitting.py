"""The exhaustive search over the candidates, and the CNN that learns its table."""

import torch
from torch import Tensor

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import short_pgd
from advsieve.attacks.upload import Upload
from advsieve.errors import InputError
from advsieve.images import Pairs, is_small
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_images, map_shards
from advsieve.loops.store import Tensors
from advsieve.nets.adapter import predict
from advsieve.ops.ssim import ssim
from advsieve.purifiers.adaptive_bm3d.candidates import candidates_for
from advsieve.purifiers.adaptive_bm3d.purifier import USUAL_PLAN, AdaptiveBm3d, middle
from advsieve.purifiers.regressor import LambdaRegressor, chart_points, choice_row
from advsieve.training.fit import seeded, train
from advsieve.training.modules import ChanceModule

_SEARCHED_PIXELS, _PHOTO_PAIRS = 2**24, 120
_HELD_OUT_EVERY = 5
# A right label's merit is 1, less this share of the SSIM that it loses: enough to settle ties and no more.
_SSIM_WEIGHT = 0.05
_TILE, _FEWEST_ROWS = 64, 1024


def fit_purifier(purifier: AdaptiveBm3d, data: FitData) -> None:
    runtime, shape = data.runtime, data.defence[0].shape[1:]
    purifier.candidates = candidates_for(data.eps, is_small(shape), purifier.grid, purifier.noise)
    source, images = _examples(purifier, data)
    merit = _search(purifier, data, images, *(column[source] for column in data.defence))
    held_out, plan = source % _HELD_OUT_EVERY == 0, purifier.plan or USUAL_PLAN

    batch_norm, outputs = plan.batch_norm and min(shape[1:]) > 2 ** len(plan.widths), len(purifier.candidates)
    network = seeded(
        lambda: LambdaRegressor(shape[0], plan.widths, batch_norm, plan.dropout, outputs, residuals=True),
        runtime.seed,
    )
    taught, validation = (_tiles(images[rows], merit[rows]) for rows in (~held_out, held_out))
    repeated = torch.arange(max(len(taught[0]), _FEWEST_ROWS)) % len(taught[0])
    train(
        runtime,
        ChanceModule(network, plan.training, "regressor"),
        (taught[0][repeated], taught[1][repeated]),
        validation,
    )
    purifier.regressor = network.to(runtime.device)

    judged, constant = merit[held_out], int(merit[~held_out].mean(0).argmax())
    ways = {
        "no filter": 0 if not purifier.candidates[0].lam else None,
        "best constant": constant,
        "regressor": map_images(
            runtime, "Choosing λ", lambda each: purifier.choices(each / 255), purifier, images[held_out]
        ),
        "best per image": judged.argmax(1),
    }
    places = {name: torch.as_tensor(way).expand(len(judged)) for name, way in ways.items() if way is not None}
    reached = {name: judged.gather(1, each[:, None])[:, 0] for name, each in places.items()}
    if reached["regressor"].mean() < reached["best constant"].mean():
        purifier.regressor, purifier.constant = None, int(merit.mean(0).argmax())
    lam = torch.tensor([[each.lam] for each in purifier.candidates])
    searched = lam[places["best per image"]]
    data.findings |= {
        "lambda_choices": [
            choice_row(
                name,
                lam[constant if name == "best constant" else 0] if isinstance(ways[name], int) else lam[each],
                searched,
                reached[name] > 0,
            )
            for name, each in places.items()
        ],
        "lambda_chosen": "best constant" if purifier.regressor is None else "regressor",
        "lambda_pairs": len(merit),
        "lambda_pairs_repaired": int(merit.any(1).sum()),
        "lambda_sample": chart_points(searched, lam[places["regressor"]]),
    }


def _examples(purifier: AdaptiveBm3d, data: FitData) -> Pairs:
    """Which defence image each comes from, and the uint8 images."""
    images, whole = data.defence[0], Budget("linf", data.eps).radius * 255
    levels = sorted({min(255, max(1, round(whole * scale))) for scale in purifier.eps_scales if scale})
    pairs = purifier.pairs or (
        _SEARCHED_PIXELS // images[0, 0].numel() if is_small(images.shape[1:]) else _PHOTO_PAIRS
    )
    images = images[: max(2, pairs // (len(levels) + 2))]
    if len(images) < 2:
        raise InputError("One defence image is too few to learn λ from. Give more.")
    forms = [
        images,
        *(
            data.first_attacked(short_pgd(level / 255, images.shape[1:]), len(images)).images
            for level in levels
        ),
    ]
    forms.append(Upload(quality=75).delivered(forms[-1]))
    return torch.arange(len(images)).repeat(len(forms)), torch.cat(forms)


def _search(purifier: AdaptiveBm3d, data: FitData, images: Tensor, clean: Tensor, labels: Tensor) -> Tensor:
    """N×M: the merit of each candidate for each image, which is 0 for a wrong label."""
    # The package would take months, so it never does the search.
    backend = "auto" if purifier.backend == "package" else purifier.backend

    def work(images: Tensor, clean: Tensor, labels: Tensor) -> Tensors:
        def merit(purified: Tensor) -> Tensor:
            lost = 1 - ssim(middle(clean) / 255, middle(purified))
            return (predict(data.classifier, purified, half) == labels) * (
                1 - _SSIM_WEIGHT * lost.clamp(0, 1)
            )

        return {
            "merit": torch.stack(
                [merit(each(images / 255, purifier.profile, backend)) for each in purifier.candidates], dim=1
            )
        }

    cache = "lambda", (purifier.candidates, purifier.profile, half := data.half)
    return map_shards(data.runtime, "Searching for λ", work, data.classifier, (images, clean, labels), cache)[
        "merit"
    ]


def _tiles(images: Tensor, targets: Tensor) -> Pairs:
    """The middle of each image in squares, each with that image's targets. Few photos so make many rows."""
    height, width = (min(_TILE, side) for side in images.shape[2:])
    tiles = middle(images).unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    return tiles.flatten(0, 2), targets.repeat_interleave(tiles.shape[1] * tiles.shape[2], 0)
