"""The exhaustive search over the candidates, and the CNN that learns its table."""

import torch
from torch import Tensor

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.upload import Upload
from advsieve.errors import InputError
from advsieve.images import Pairs, is_small
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_images, map_shards
from advsieve.loops.store import Tensors
from advsieve.nets.adapter import logits_in_batches, margin_against
from advsieve.ops.crop import middle
from advsieve.ops.ssim import ssim
from advsieve.purifiers.adaptive_bm3d.candidates import candidates_for, moved
from advsieve.purifiers.adaptive_bm3d.purifier import LOOKED_AT, USUAL_PLAN, AdaptiveBm3d
from advsieve.purifiers.regressor import LambdaRegressor, chart_points, choice_row
from advsieve.training.fit import seeded, train
from advsieve.training.modules import ChanceModule

_SEARCHED_PIXELS, _PHOTO_PAIRS = 2**24, 120
_HELD_OUT_EVERY = 5
# A shorter attack is undone too easily, and would teach filters that are too mild.
_STEPS = 8
# A right label's merit is 1. Photos are few, so theirs rises with the label's lead at this slope.
_SLOPE = 2.0
# It loses this share of the SSIM that the filter loses: enough to settle ties and no more.
_SSIM_WEIGHT = 0.05
_TILE, _FEWEST_ROWS = 64, 1024


def fit_purifier(purifier: AdaptiveBm3d, data: FitData) -> None:
    runtime, shape = data.runtime, data.defence[0].shape[1:]
    purifier.candidates = candidates_for(data.eps, is_small(shape), purifier.grid, purifier.noise)
    source, images = _examples(purifier, data)
    found = _search(purifier, data, images, *(column[source] for column in data.defence))
    # N×views×M: as they are and, if that serves the classifier better, moved.
    merit = found["merit"] if found["merit"].mean(0).amax(1).argmax() else found["merit"][:, :1]
    held_out, plan = source % _HELD_OUT_EVERY == 0, purifier.plan or USUAL_PLAN

    batch_norm, outputs = plan.batch_norm and min(shape[1:]) > 2 ** len(plan.widths), merit[0].numel()
    network = seeded(
        lambda: LambdaRegressor(shape[0], plan.widths, batch_norm, plan.dropout, outputs, residuals=True),
        runtime.seed,
    )
    taught, validation = (_tiles(images[rows], merit[rows].flatten(1)) for rows in (~held_out, held_out))
    repeated = torch.arange(max(len(taught[0]), _FEWEST_ROWS)) % len(taught[0])
    train(
        runtime,
        ChanceModule(network, plan.training, "regressor"),
        (taught[0][repeated], taught[1][repeated]),
        validation,
    )
    purifier.regressor = network.to(runtime.device)

    purifier.constant, *rest = merit.mean(0).argmax(1).tolist()
    purifier.moved_constant = rest[0] if rest else None

    # The last view gives the guard's labels, so it decides.
    judged, constant = merit[held_out, -1], int(merit[~held_out, -1].mean(0).argmax())
    ways = {
        "no filter": 0 if not purifier.candidates[0].lam else None,
        "best constant": constant,
        "regressor": map_images(
            runtime,
            "Choosing λ",
            lambda each: purifier.choices(each / 255, bool(rest)),
            purifier,
            images[held_out],
        ),
        "best per image": judged.argmax(1),
    }
    places = {name: torch.as_tensor(way).expand(len(judged)) for name, way in ways.items() if way is not None}
    rows, right = torch.arange(len(judged)), found["right"][:, len(rest)]
    if judged[rows, places["regressor"]].mean() < judged[:, constant].mean():
        purifier.regressor = None
    lam = torch.tensor([[each.lam] for each in purifier.candidates])
    searched = lam[places["best per image"]]
    data.findings |= {
        "lambda_choices": [
            choice_row(
                name,
                lam[constant if name == "best constant" else 0] if isinstance(ways[name], int) else lam[each],
                searched,
                right[held_out][rows, each],
            )
            for name, each in places.items()
        ],
        "lambda_chosen": "best constant" if purifier.regressor is None else "regressor",
        "lambda_pairs": len(merit),
        "lambda_pairs_repaired": int(right.any(1).sum()),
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
            data.first_attacked(Pgd(Budget("linf", level / 255), _STEPS), len(images)).images
            for level in levels
        ),
    ]
    forms.append(Upload(quality=75).delivered(forms[-1]))
    return torch.arange(len(images)).repeat(len(forms)), torch.cat(forms)


def _search(purifier: AdaptiveBm3d, data: FitData, images: Tensor, clean: Tensor, labels: Tensor) -> Tensors:
    """N×views×M: whether each candidate gives each image the `right` label, and its `merit`."""
    # The package would take months, so it never does the search.
    backend = "auto" if purifier.backend == "package" else purifier.backend
    views = [lambda each: each] if (small := is_small(images.shape[1:])) else [lambda each: each, moved]

    def work(images: Tensor, clean: Tensor, labels: Tensor) -> Tensors:
        leads, losses = [], []
        for candidate in purifier.candidates:
            purified = candidate(images / 255, purifier.profile, backend)
            losses.append(1 - ssim(middle(clean, LOOKED_AT) / 255, middle(purified, LOOKED_AT)))
            logits = (logits_in_batches(data.classifier, view(purified), half) for view in views)
            leads.append(torch.stack([-margin_against(each, labels) for each in logits], dim=1))
        lead, lost = torch.stack(leads, dim=2).nan_to_num(-torch.inf), torch.stack(losses, dim=1)[:, None]
        worth = lead > 0 if small else (_SLOPE * lead).sigmoid()
        return {"right": lead > 0, "merit": worth * (1 - _SSIM_WEIGHT * lost.clamp(0, 1))}

    cache = "lambda", (purifier.candidates, purifier.profile, half := data.half)
    return map_shards(
        data.runtime,
        "Searching for λ",
        torch.no_grad()(work),
        data.classifier,
        (images, clean, labels),
        cache,
    )


def _tiles(images: Tensor, targets: Tensor) -> Pairs:
    """The middle of each image in squares, each with that image's targets. Few photos so make many rows."""
    height, width = (min(_TILE, side) for side in images.shape[2:])
    tiles = (
        middle(images, LOOKED_AT).unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    )
    return tiles.flatten(0, 2), targets.repeat_interleave(tiles.shape[1] * tiles.shape[2], 0)
