"""How well a list of names names photos and non-photos, and whether its probabilities hold.

python -m benchmarks.names VARIED.json COCO.json [--model siglip-fast] [--names vectors.safetensors]

Every figure is from the validation splits.
"""

import argparse
import itertools
import random
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from benchmarks.naming_data import Images, Photos
from ray_caption.artifacts.name_list import NameList, bundled_names
from ray_caption.captioners.encoding.text_encoder import TextEncoder
from ray_caption.models.namer import NO_NAME, Namer

OWN_NAMES, DRAWS = 20, 5
BINS = [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.01]


def own_name_shares(names: NameList, photos: Photos, others: Photos, encoder: TextEncoder, only: bool) -> np.ndarray:
    """Takes 20 of the photos' subjects out of the list, and gives them back as a user's.

    Returns the share of their photos that get them as a keyword, and of other photos that get one as the subject.
    """
    counts = Counter(subject for each in photos.subjects() for subject in each)
    generals = {row.general for row in names.rows}
    choices = sorted(name for name in counts if name in names.index and name not in generals and counts[name] > 1)
    pooled, shares = torch.cat([photos.pooled, others.pooled]), []
    subjects = photos.subjects() + [set()] * len(others.entries)
    mentions = torch.cat([photos.mentions(names), others.mentions(names)])
    for draw in range(DRAWS):
        own = random.Random(draw).sample(choices, OWN_NAMES)
        kept = [at for at, row in enumerate(names.rows) if row.name not in own]
        rest = NameList.of(names.encoder, [names.rows[at] for at in kept], names.vectors[kept], names.scoring)
        both = rest.with_own(own, encoder.encode([rest.own_row(name).text for name in own]), only)
        found = Namer(both)(pooled)
        theirs = [(at, name) for at, each in enumerate(subjects) for name in each.intersection(own)]
        is_other = ~mentions[:, [names.index[name] for name in own]].any(dim=1)
        is_own = torch.isin(found.subject, torch.tensor([both.index[name] for name in own]))
        given = [both.index[name] in found.keywords[at] for at, name in theirs]
        shares.append([np.mean(given), is_own[is_other].float().mean()])
    return np.mean(shares, axis=0)


def print_calibration(label: str, chosen: torch.Tensor, scores: torch.Tensor, mentions: torch.Tensor) -> None:
    is_given = chosen != NO_NAME
    right, scores = mentions.gather(1, chosen.clamp_min(0))[is_given].float(), scores[is_given]
    bins = [(scores >= low) & (scores < high) for low, high in itertools.pairwise(BINS)]
    error = sum(abs((scores[each] - right[each]).sum()) for each in bins) / len(scores)
    print(f"{label}: {len(scores) / len(chosen):.1f} a photo, calibration error {error:.3f}")
    for each in filter(torch.any, bins):
        print(f"  score {scores[each].mean():.2f}, mentioned {right[each].mean():.2f}, of {each.sum()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Images.add_arguments(parser)
    parser.add_argument("--names", type=Path, help="from `python -m ray_caption.names`; the bundled list by default")
    options = parser.parse_args()
    images = Images(options)
    names = NameList.from_bytes(options.names.read_bytes()) if options.names else bundled_names(images.backbone)
    namer, varied, coco, non_photos = Namer(names), images.varied("val"), images.coco("val"), images.non_photos("val")
    print(f"{len(names.names):,} names in {len(names.rows):,} rows, with {options.model}")

    found, is_new = namer(varied.pooled), np.array([entry["new_subject"] for entry in varied.entries])
    for label, chosen in [("The subject is named", found.subject), ("It is in five keywords", found.keywords[:, :5])]:
        hits = varied.named(names, chosen)
        print(f"{label}: {hits.mean():.1%} of {len(hits)}, and {hits[is_new].mean():.1%} of {is_new.sum()} new ones")

    for label, photos in [("varied", varied), ("COCO", coco)]:
        found, mentions = namer(photos.pooled), photos.mentions(names)
        print_calibration(f"Subjects, {label}", found.subject[:, None], found.subject_probability[:, None], mentions)
        print_calibration(f"Keywords, {label}", found.keywords, found.keyword_scores, mentions)
        print(f"Photos taken for non-photos, {label}: {found.is_non_photo.sum()} of {len(photos.entries)}")

    found = namer(non_photos.pooled)
    called = non_photos.called_by_kind(names, found.subject)
    print(
        f"Of {len(called)} non-photos, {found.is_non_photo.sum()} are flagged and {called.sum()} called by their kind"
    )
    for at in np.flatnonzero(~called):
        print(f"  {non_photos.kinds[at][0]} was called {names.names[found.subject[at]].name}")

    for only in (False, True):
        given, leaked = own_name_shares(names, varied, coco, TextEncoder(images.backbone), only)
        print(
            f"Own names{' only' * only}: a keyword of {given:.1%} of their photos, the subject of {leaked:.2%} others"
        )


if __name__ == "__main__":
    main()
