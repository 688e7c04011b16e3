"""`topics`, `tune` and `analyse`. No other tool does their work, so each has a baseline."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml

import ray_caption
from benchmarks.breadth.contest import Case, Contest, ours, python
from benchmarks.breadth.inputs import sentences
from benchmarks.breadth.models import STARTER, write_photos

_CAPTIONS_EACH = 5
_RATES, _EPOCHS = [3e-3, 1e-3, 3e-4, 1e-4], 4
_PLAIN_TOPICS = """
import glob, json, math, numpy, torch, pyarrow.parquet as pq
from torch.nn import functional as F

words, corpus = json.load(open("words.json")), pq.read_table("work/corpus.parquet").to_pylist()
stored = {row["uri"]: row for row in pq.read_table(glob.glob("work/features/*/part-*")).to_pylist()}

def grid(row):
    cells, pooled = (numpy.frombuffer(row[name], numpy.float16) for name in ("grid", "pooled"))
    return numpy.hstack([cells.reshape(row["shape"]), numpy.tile(pooled, (row["shape"][0], 1))])

grids = torch.tensor(numpy.stack([grid(stored[image["uri"]]) for image in corpus]))
used = [set(" ".join(image["captions"]).split()) for image in corpus]
labels = torch.tensor([[word in own for word in words] for own in used])
folds = torch.tensor([n % 5 if image["split"] == "train" else 5 for n, image in enumerate(corpus)])
epochs, best = max(2, math.ceil(200 / math.ceil((folds < 5).sum() / 32))), []

def evidence(layer, batch):
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        return F.softplus(layer(grids[batch].float()).float()).sum(dim=1)

for fold in range(6):
    layer, seen = torch.nn.Linear(grids.shape[2], len(words)), ((folds < 5) & (folds != fold)).nonzero()[:, 0]
    optimizer = torch.optim.Adam(layer.parameters(), 4e-4, fused=True)
    for batch in (batch for _ in range(epochs) for batch in seen[torch.randperm(len(seen))].split(32)):
        found = evidence(layer, batch).clamp_min(1e-12)
        optimizer.zero_grad()
        torch.where(labels[batch], -torch.log(-torch.expm1(-found)), found).sum(dim=1).mean().backward()
        optimizer.step()
    with torch.no_grad():
        best += evidence(layer, (folds == fold).nonzero()[:, 0]).topk(min(20, len(words))).indices.tolist()
json.dump(best, open("peer.json", "w"))
"""
_TRAIN_IN_TURN = f"""
from tests.support import local
for rate in {_RATES}:
    local.train("work", name=f"rate-{{rate}}", learning_rate=rate, epochs={_EPOCHS}, patience={_EPOCHS})
"""


@contextmanager
def _topics(folder: Path, photos: int) -> Iterator[Contest]:
    """On the starter's grids. The baseline holds them all in memory, and trains the six extractors in turn."""
    paths = np.repeat(write_photos(folder, photos), _CAPTIONS_EACH)
    captions = sentences(len(paths), np.random.default_rng(0)).to_pylist()
    with open(folder / "captions.csv", "w", newline="") as file:
        csv.writer(file).writerows([("file_name", "caption"), *zip(paths, captions, strict=True)])
    ray_caption.prepare(folder / "captions.csv", folder / "work", min_count=1)
    ray_caption.extract(folder / "work", model=STARTER, precision="int8")
    (folder / "words.json").write_text(json.dumps(ray_caption.topics(folder / "work").words))

    def check() -> None:
        assert len(json.loads((folder / "peer.json").read_text())) == photos
        assert len(ray_caption.status(folder / "work")["topics"]) == 1

    own = ours(folder, "topics", "work", clears=["work/topics"])
    yield Contest(own, {"A plain PyTorch loop": python(folder, _PLAIN_TOPICS)}, check)


def _write_scenes(folder: Path, train: int, val: int) -> None:
    """`folder/work`, with a tiny backbone's features. Its decoders have the default size."""
    from tests.support import scenes, tiny  # It imports torch, which the other cases need not wait for.

    ray_caption.prepare(scenes.write_dataset(folder / "data", train, val), folder / "work")
    ray_caption.extract(folder / "work", backbone=tiny.write_backbone(folder / "backbone"))
    ray_caption.topics(folder / "work")


@contextmanager
def _tune(folder: Path, images: int) -> Iterator[Contest]:
    """Four learning rates. The baseline starts no Ray, and takes each to its last epoch."""
    _write_scenes(folder, images, images // 10)
    space = {"train.learning_rate": {"grid": _RATES}}
    job = {"train": {"epochs": _EPOCHS, "patience": _EPOCHS}, "tune": {"space": space}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))

    def check() -> None:
        found = ray_caption.status(folder / "work")
        assert sum(found["searches"]["tune"]["trials"].values()) == len(found["runs"]) == len(_RATES)

    yield Contest(
        ours(folder, "tune", "work", "--config", "job.yaml", clears=["work/runs/tune"]),
        {"Its trials in turn, in one process": python(folder, _TRAIN_IN_TURN, clears=["work/runs/rate-*"])},
        check,
    )


@contextmanager
def _analyse(folder: Path, images: int) -> Iterator[Contest]:
    """The baseline only writes the same captions."""
    from tests.support import local

    _write_scenes(folder, 100, images)
    model = local.train(folder / "work", epochs=2).model
    captioning = ours(
        folder, "caption", "work/corpus.parquet", "--split", "val", "--model", model, "-o", "out", clears=["out"]
    )
    captioning()  # It may compile.

    def check() -> None:
        assert ray_caption.status(folder / "out")["rows"] == len(ray_caption.analyse(folder / "work").captions)

    yield Contest(ours(folder, "analyse", "work"), {"`caption` of that split": captioning}, check)


CASES = [
    Case("topics", "`topics`", (100, 2000), "images", _topics),
    Case("tune", "`tune`, four trials", (100, 1000), "images", _tune),
    Case("analyse", "`analyse`", (20, 2000), "images", _analyse),
]
