"""Chooses the constants of the Namer, on the training splits alone.

python -m benchmarks.fit_names VARIED.json COCO.json -o scoring.json

`python -m ray_caption.names` then packs them with the table and its vectors.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.names import own_name_shares
from benchmarks.naming_data import Images, NonPhotos, Photos
from ray_caption.artifacts.name_list import BUNDLED_NAMES, TABLE_FILE, NameList, Scoring
from ray_caption.captioners.encoding.text_encoder import TextEncoder
from ray_caption.captioners.own_names import build_names
from ray_caption.models.namer import MIN_SHARE, Namer, calibrated_logits

TRAITS = ["person", "place", "non-photo", "broad", "specific", "further"]
HIDDEN_WIDTH = 12
MAX_FALSE_NON_PHOTOS, MAX_LEAKED = 0.002, 0.007
"""Shares of photos. They leave a margin under what is promised for new photos: 0.3% and 1%."""
UNFITTED = Scoring(scale=100, biases={}, broad_worth=1, step_worth=1, non_photo_share=1, hidden=[], output=[])


def changed(names: NameList, **constants: object) -> NameList:
    return dataclasses.replace(names, scoring=Scoring(**names.scoring.model_dump() | constants))


def minimise(loss: Callable[[Tensor], Tensor], parameters: list[Tensor], examples: int, batch: int, steps: int) -> None:
    optimiser = torch.optim.Adam([each.requires_grad_() for each in parameters], lr=0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(torch.randint(examples, (batch,))).backward()
        optimiser.step()
        schedule.step()


def fit_softmax(names: NameList, photos: Photos, non_photos: NonPhotos) -> NameList:
    """The scale and the biases that give most probability to the rows that vote for the subject."""
    kinds = torch.tensor([[name.name in each for name in names.names] for each in non_photos.kinds])
    is_right = torch.cat([photos.subject_names(names), kinds])
    right_rows = torch.stack([is_right[:, names.lineage(row)].any(dim=1) for row in names.rows], dim=1)
    is_used = right_rows.any(dim=1)
    images = F.normalize(torch.cat([photos.pooled, non_photos.pooled]).float())[is_used]
    cosines, right_rows = images @ torch.from_numpy(names.vectors).T, right_rows[is_used]
    traits = torch.tensor([[trait in names.traits(row) for trait in TRAITS] for row in names.rows]).float()
    hundreds, biases = torch.ones(()), torch.zeros(len(TRAITS))

    def loss(batch: Tensor) -> Tensor:
        logits = 100 * hundreds * cosines[batch] + traits @ biases
        return (logits.logsumexp(dim=1) - logits.masked_fill(~right_rows[batch], -1e4).logsumexp(dim=1)).mean()

    minimise(loss, [hundreds, biases], len(images), batch=48, steps=400)
    return changed(names, scale=round(100 * hundreds.item()), biases=dict(zip(TRAITS, rounded(biases), strict=True)))


def fit_calibration(names: NameList, photos: Photos) -> NameList:
    found = Namer(names).candidates(photos.pooled)
    is_scored = found.shares >= MIN_SHARE
    signals, right = found.signals[is_scored], photos.mentions(names).gather(1, found.names)[is_scored].float()
    hidden, output = 0.3 * torch.randn(HIDDEN_WIDTH, signals.shape[1] + 1), 0.1 * torch.randn(HIDDEN_WIDTH + 1)

    def loss(batch: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(calibrated_logits(signals[batch], hidden, output), right[batch])

    minimise(loss, [hidden, output], len(signals), batch=1024, steps=2000)
    share = found.non_photo_share.quantile(1 - MAX_FALSE_NON_PHOTOS).clamp_min(0.5)
    return changed(names, hidden=rounded(hidden), output=rounded(output), non_photo_share=rounded(share))


def fit_worth(names: NameList, varied: Photos) -> NameList:
    """How readily the subject falls back to a general name."""
    grid = itertools.product([0.1, 0.3], [1.5, 2, 3])
    choices = [changed(names, broad_worth=broad, step_worth=step) for broad, step in grid]
    return max(choices, key=lambda each: varied.named(each, Namer(each)(varied.pooled).subject).mean())


def fit_own_bias(names: NameList, varied: Photos, coco: Photos, encoder: TextEncoder) -> NameList:
    """The largest head start for a user's names that keeps them off other photos."""
    for bias in (1.5, 1, 0.5, 0):
        names = changed(names, biases=names.scoring.biases | {"own": bias})
        given, leaked = own_name_shares(names, varied, coco, encoder, only=False)
        print(f"With a bias of {bias}, own names reach {given:.1%} of their photos and {leaked:.2%} of others")
        if leaked <= MAX_LEAKED:
            break
    return names


def rounded(values: Tensor) -> object:
    return values.double().round(decimals=3).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Images.add_arguments(parser)
    parser.add_argument("--table", default=str(BUNDLED_NAMES / TABLE_FILE))
    parser.add_argument("-o", "--output", required=True)
    options = parser.parse_args()
    torch.manual_seed(0)
    images = Images(options)
    varied, coco = images.varied("train"), images.coco("train")
    photos = Photos(varied.entries + coco.entries, torch.cat([varied.pooled, coco.pooled]))
    names = fit_softmax(build_names(images.backbone, options.table, UNFITTED), varied, images.non_photos("train"))
    names = fit_worth(fit_calibration(names, photos), varied)
    names = fit_own_bias(names, varied, coco, TextEncoder(images.backbone))
    names.scoring.save(options.output)
    print(names.scoring.model_dump(exclude={"hidden", "output"}))


if __name__ == "__main__":
    main()
