"""The images that `benchmarks.names` measures on and `benchmarks.fit_names` fits on, as pooled vectors."""

import argparse
import functools
import io
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from benchmarks import non_photos
from ray_caption.artifacts.model_folder import frozen_backbones, load_model
from ray_caption.artifacts.name_list import NameList
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.encoding.grid_encoder import GridEncoder, grid_encoder
from ray_caption.images.loading import load_pixels
from ray_caption.metrics.naming import names_subject

COCO_PHOTOS = {"train": slice(None, None, 40), "val": slice(500)}
DRAWN_KINDS = {
    "blank": ["blank image"],
    "gradient": ["color gradient"],
    "noise": ["random noise", "pattern"],
    "document": ["document", "text"],
    "table": ["table", "spreadsheet"],
    "chart": ["chart"],
    "logo": ["logo"],
    "diagram": ["diagram"],
    "screenshot": ["screenshot"],
    "barcode": ["barcode", "QR code"],
}
"""For each drawer of `non_photos`, the names that are right, with their kinds."""
SHIPPED_KINDS = {
    "page.png": ["document", "text"],
    "text.png": ["document", "text"],
    "logo.png": ["logo"],
    "horse.png": ["drawing"],
    "phantom.png": ["medical scan", "drawing"],
    "retina.jpg": ["medical scan"],
    "ihc.png": ["microscope image"],
    "cell.png": ["microscope image"],
    "chessboard_GRAY.png": ["pattern"],
    "color.png": ["color gradient", "color palette"],
}
"""The same for the non-photos that come with scikit-image."""


@dataclass
class Photos:
    """Entries of a dataset in Karpathy's layout, and their vectors."""

    entries: list[dict]
    pooled: torch.Tensor

    def subjects(self) -> list[set[str]]:
        return [{sentence["subject"] for sentence in entry["sentences"]} for entry in self.entries]

    def named(self, names: NameList, chosen: torch.Tensor) -> np.ndarray:
        """The strict rule: one of a photo's chosen names, singular or plural, holds the last word of a subject."""
        spellings = [f"{row.name} {row.plural}" for row in names.names]
        texts = (" ".join(spellings[at] for at in row if at >= 0) for row in chosen.reshape(len(chosen), -1).tolist())
        return np.array(list(map(names_subject, texts, self.subjects())))

    def subject_names(self, names: NameList) -> torch.Tensor:
        """(photos, names): whether a name that is not broad ends in the last word of a subject."""
        ending_in = defaultdict(list)
        for at, row in enumerate(names.names):
            for spelling in {row.name, row.plural} if row.level != "broad" else ():
                ending_in[spelling.lower().split()[-1]].append(at)
        found = torch.zeros(len(self.entries), len(names.names), dtype=torch.bool)
        for at, subjects in enumerate(self.subjects()):
            found[at, [name for subject in subjects for name in ending_in[subject.split()[-1]]]] = True
        return found

    def mentions(self, names: NameList) -> torch.Tensor:
        """(photos, names): whether a caption or the class mentions the name, or a kind of it.

        Captions leave much out, so a name that is not mentioned may still be right.
        """
        lineages: dict[str, set[int]] = {}
        for row in names.rows:
            for spelling in (row.name, row.plural, re.sub("^an? ", "", row.prompt)):
                lineages.setdefault(" ".join(_words(spelling)), set()).update(names.lineage(row))
        found = torch.zeros(len(self.entries), len(names.names), dtype=torch.bool)
        for at, entry in enumerate(self.entries):
            for text in [entry.get("label", ""), *(sentence["raw"] for sentence in entry["sentences"])]:
                found[at, [name for phrase in _phrases(text) for name in lineages.get(phrase, ())]] = True
        return found


@dataclass
class NonPhotos:
    kinds: list[list[str]]
    pooled: torch.Tensor

    def called_by_kind(self, names: NameList, subjects: torch.Tensor) -> np.ndarray:
        lineages = (names.lineage(names.names[at]) for at in subjects.tolist())
        said = ({names.names[at].name for at in lineage} for lineage in lineages)
        return np.array([not each.isdisjoint(kinds) for each, kinds in zip(said, self.kinds, strict=True)])


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _phrases(text: str) -> Iterator[str]:
    words = _words(text)
    return (" ".join(words[at : at + length]) for length in range(1, 5) for at in range(len(words) - length + 1))


class Images:
    """Encodes images as the model does in int8, and keeps their vectors in a folder for the next run."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("varied", type=Path, help="a dataset in Karpathy's layout, whose captions mark subjects")
        parser.add_argument("coco", type=Path, help="COCO, or a part of it, in the same layout")
        parser.add_argument("--model", default="siglip-fast")
        parser.add_argument("--keep", type=Path, default=Path("work/naming"), help="the folder for the vectors")

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._model = options, load_model(options.model)
        self._folder = options.keep / Path(options.model).name
        self._folder.mkdir(parents=True, exist_ok=True)
        self.backbone = self._model.description.backbone

    def varied(self, split: str) -> Photos:
        return self._photos("varied", split, slice(None))

    def coco(self, split: str) -> Photos:
        return self._photos("coco", split, COCO_PHOTOS[split])

    def non_photos(self, split: str) -> NonPhotos:
        """Drawn ones, from a seed for each split. Validation also has kinds that were not drawn for the fit."""
        chance, kinds, paths = random.Random(split), [], []
        each = 6 if split == "train" else 4
        drawn = [(DRAWN_KINDS[draw.__name__], draw(chance)) for draw in non_photos.KINDS for _ in range(each)]
        for at, (names, image) in enumerate(drawn + (list(_maps()) if split == "val" else [])):
            kinds.append(names)
            paths.append(str(self._folder.absolute() / f"{split}-{at}.png"))
            image.save(paths[-1])
        if split == "val":
            kinds += SHIPPED_KINDS.values()
            paths += [str(files("skimage") / "data" / name) for name in SHIPPED_KINDS]
        return NonPhotos(kinds, self._pooled(f"non_photos_{split}", paths))

    def _photos(self, name: str, split: str, part: slice) -> Photos:
        index = getattr(self._options, name).absolute()
        entries = [entry for entry in json.loads(index.read_text())["images"] if entry["split"] == split][part]
        paths = [str(index.parent / entry["filepath"] / entry["filename"]) for entry in entries]
        return Photos(entries, self._pooled(f"{name}_{split}", paths))

    def _pooled(self, name: str, paths: list[str]) -> torch.Tensor:
        kept = self._folder / f"{name}.npz"
        if not kept.exists() or list(np.load(kept)["paths"]) != paths:
            batches = (paths[at : at + 64] for at in range(0, len(paths), 64))
            pixels = (load_pixels(batch, self.backbone.preprocessing)[0] for batch in batches)
            np.savez(kept, paths=paths, pooled=torch.cat([self._encoder(each).pooled for each in pixels]))
        return torch.from_numpy(np.load(kept)["pooled"])

    @functools.cached_property
    def _encoder(self) -> GridEncoder:
        (backbone,) = frozen_backbones([self._model])
        return grid_encoder(backbone, DeviceConfig("cpu", "int8", torch.get_num_threads()), self._model.calibration)


def _maps() -> Iterator[tuple[list[str], Image.Image]]:
    samples = Path(matplotlib.get_data_path()) / "sample_data"
    for name, array in [("topobathy.npz", "topo"), ("jacksboro_fault_dem.npz", "elevation")]:
        figure = Figure()
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(np.load(samples / name)[array], cmap="terrain", origin="lower", aspect="auto")
        figure.savefig(png := io.BytesIO())
        yield ["map"], Image.open(png)
