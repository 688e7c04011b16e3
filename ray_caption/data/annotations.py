"""Readers for caption datasets. The layout is detected from the content."""

import re
from dataclasses import dataclass, field
from typing import Any

from ray_caption.data.text import read_json, read_lines
from ray_caption.errors import InputError
from ray_caption.storage import files

_TOKEN_LINE = re.compile(r"\s*(?P<file>[^\t]+?)#\d+\s+(?P<caption>[^\t]*)\t*")
_FLICKR_SPLIT_FILES = {"trainimages.txt": "train", "devimages.txt": "val", "testimages.txt": "test"}
_KARPATHY_SPLITS = {"train": "train", "restval": "train", "val": "val", "test": "test"}


@dataclass
class AnnotatedImage:
    id: str
    file: str
    """The photo's name, perhaps with folders before it."""
    split: str | None = None
    captions: list[str] = field(default_factory=list)


@dataclass
class Dataset:
    name: str
    """Set before each id in a corpus. It comes from the content, so moving the files changes no id."""
    path: str
    images: list[AnnotatedImage]


def id_text(value: Any) -> str:
    """One spelling for 42, 42.0 and "42"."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TypeError(f"{value!r} is not an image id")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def caption_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a caption")
    return value


def read_datasets(path: str) -> list[Dataset]:
    """The dataset in an annotation file, or those in a folder as its archives unpack."""
    if files.stat(path):
        return [_read_file(path)]
    if not files.is_folder(path):
        raise InputError(f"{path} does not exist.")
    found = _annotation_files(path)
    if not found:
        raise InputError(
            f"{path} holds no Flickr8k.token.txt, captions_*.json or dataset_*.json. Name the annotation file itself."
        )
    return [_read_file(file) for file in found]


def _annotation_files(folder: str) -> list[str]:
    wanted = re.compile(r"flickr8k\.token\.txt|(captions|dataset)(_.*)?\.json", re.IGNORECASE)
    nearby = files.walk(folder, lambda path, error: None, depth=2)
    return [info.path for info in nearby if wanted.fullmatch(files.name(info.path))]


def _read_file(path: str) -> Dataset:
    dataset = _read_json(path) if files.suffix(path) == ".json" else _read_token_file(path)
    for image in dataset.images:
        image.captions = [caption for caption in image.captions if caption.strip()]
    dataset.images = [image for image in dataset.images if image.captions]
    if not dataset.images:
        raise InputError(f"{path} holds no captions.")
    return dataset


def _read_json(path: str) -> Dataset:
    content = read_json(path)
    try:
        if isinstance(content, dict) and "annotations" in content:
            return _coco(path, content)
        if isinstance(content, dict) and "images" in content:
            return _karpathy(path, content)
    except KeyError as error:
        raise InputError(f"{path} is not a COCO or Karpathy caption file: an entry lacks {error}.") from None
    except (TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a COCO or Karpathy caption file: {error}.") from None
    raise InputError(f"{path} is not a COCO or Karpathy caption file: it has neither 'annotations' nor 'images'.")


def _coco(path: str, content: dict[str, Any]) -> Dataset:
    images: dict[str, AnnotatedImage] = {}
    for entry in content.get("images", []):
        key, file = id_text(entry["id"]), str(entry.get("file_name", ""))
        if images.setdefault(key, AnnotatedImage(key, file)).file != file:
            raise InputError(f"{path} gives the id {key} to both {images[key].file} and {file}.")
    for entry in content["annotations"]:
        key = id_text(entry["image_id"])
        images.setdefault(key, AnnotatedImage(key, "")).captions.append(caption_text(entry["caption"]))
    return Dataset("coco", path, list(images.values()))


def _karpathy(path: str, content: dict[str, Any]) -> Dataset:
    images = []
    for entry in content["images"]:
        split = entry.get("split")
        if split is not None and split.strip().lower() not in _KARPATHY_SPLITS:
            raise InputError(
                f"{path} puts {entry['filename']} in the split {split!r}; use train, restval, val or test."
            )
        images.append(
            AnnotatedImage(
                id=id_text(entry.get("cocoid") or entry["filename"]),
                file=files.join(entry.get("filepath") or "", entry["filename"]),
                split=split and _KARPATHY_SPLITS[split.strip().lower()],
                captions=[caption_text(s["raw"] if "raw" in s else " ".join(s["tokens"])) for s in entry["sentences"]],
            )
        )
    return Dataset(str(content.get("dataset") or "karpathy"), path, images)


def _read_token_file(path: str) -> Dataset:
    images: dict[str, AnnotatedImage] = {}
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        if not (match := _TOKEN_LINE.fullmatch(line)):
            raise InputError(
                f"{path}, line {number}, is not 'NAME#0<tab>caption': {line[:60]!r}. "
                "The layouts read are Flickr's token file, COCO JSON and Karpathy JSON."
            )
        images.setdefault(match["file"], AnnotatedImage(match["file"], match["file"])).captions.append(match["caption"])
    for name in files.list_names(files.parent(path)):
        split = _FLICKR_SPLIT_FILES.get(name.lower().removeprefix("flickr_8k."))
        for file in read_lines(files.join(files.parent(path), name)) if split else []:
            if file.strip() in images:
                images[file.strip()].split = split
    return Dataset("flickr8k" if "8k" in files.name(path).lower() else "flickr", path, list(images.values()))
