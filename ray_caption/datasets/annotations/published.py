"""The layouts of the published datasets: COCO's JSON, Karpathy's JSON and Flickr's token files."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_caption.datasets.annotations.dataset import AnnotatedImage, Columns, Dataset, caption_text, id_text, split_name
from ray_caption.datasets.annotations.tables import JSON_SHAPE, from_records
from ray_caption.errors import InputError
from ray_caption.sources.uris import is_image_name
from ray_caption.storage import files
from ray_caption.storage.text_files import open_lines, parse_json, read_lines, read_text

_TOKEN_LINE = re.compile(r"\s*(?P<file>[^\t]{1,1024}?)(?:#[a-z]{2,3})?#\d+\s+(?P<caption>[^\t]*)\t*")
_NAMES_A_PHOTO = re.compile(r"\.(jpe?g|png)\b", re.IGNORECASE)
_ADVICE = f"This shape works too: {JSON_SHAPE}"
_COCO_IMAGE_KEYS = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "date_captured"}
_FLICKR_SPLIT_FILES = {"trainimages.txt": "train", "devimages.txt": "val", "testimages.txt": "test"}
_REJECTED = object()
"""In place of a caption. VizWiz marks spam, and the canned sentence for a photo that nobody could make out."""


@dataclass(slots=True)
class _CocoCaption:
    image_id: Any
    caption: Any


class _CocoImage(NamedTuple):
    id: Any
    file_name: Any


class _Sentence(NamedTuple):
    raw: Any
    subject: Any


def _compact(ids: dict[int, int], entry: dict[str, Any]) -> Any:
    """Five million captions would take gigabytes as dictionaries. Equal `ids` become one object."""
    if "image_id" in entry and "caption" in entry:
        image_id = entry["image_id"]
        image_id = ids.setdefault(image_id, image_id) if type(image_id) is int else image_id
        is_rejected = entry.get("is_rejected") or entry.get("is_precanned")
        return _CocoCaption(image_id, _REJECTED if is_rejected else entry["caption"])
    if {"id", "file_name"} <= entry.keys() <= _COCO_IMAGE_KEYS:
        return _CocoImage(entry["id"], entry["file_name"])
    return _Sentence(entry["raw"], entry.get("subject")) if "raw" in entry and "tokens" in entry else entry


def read_json_file(path: str, columns: Columns) -> Dataset:
    text = read_text(path)
    # Only COCO's and Karpathy's objects are compacted, as a table's rows may have the same keys.
    is_published = not text[:100].lstrip().startswith("[") and bool(re.search(r'"(annotations|sentences)"\s*:', text))
    content = parse_json(text, path, functools.partial(_compact, {}) if is_published else None)
    del text
    wrong = f"{path} is not a COCO or Karpathy caption file"
    try:
        if isinstance(content, dict) and "annotations" in content:
            return _coco(path, content)
        if isinstance(content, dict) and "images" in content:
            return _karpathy(path, content)
    except KeyError as error:
        raise InputError(f"{wrong}: an entry lacks {error}. {_ADVICE}") from None
    except (TypeError, AttributeError) as error:
        raise InputError(f"{wrong}: {error}. {_ADVICE}") from None
    if isinstance(content, dict) and isinstance(content.get("data"), list):  # TextCaps
        content = content["data"]
    elif isinstance(content, dict) and content and all(map(is_image_name, content)):
        content = [
            {"image": name} | (own if isinstance(own, dict) else {"caption": own}) for name, own in content.items()
        ]
    if not isinstance(content, list):
        raise InputError(f"{wrong}: it has neither 'annotations' nor 'images'. {_ADVICE}")
    return from_records(path, ((f"entry {number}", entry) for number, entry in enumerate(content, 1)), columns)


def _coco(path: str, content: dict[str, Any]) -> Dataset:
    images: dict[str, AnnotatedImage] = {}
    for entry in content.get("images", []):
        image = entry if isinstance(entry, _CocoImage) else _CocoImage(entry["id"], entry.get("file_name"))
        key, file = id_text(image.id), id_text(image.file_name or "")
        if images.setdefault(key, AnnotatedImage(key, file)).file != file:
            raise InputError(f"{path} gives the id {key} to both {images[key].file} and {file}.")
    rejected = 0
    for entry in content["annotations"]:
        if not isinstance(entry, _CocoCaption):
            raise KeyError("caption" if "image_id" in entry else "image_id")
        key = id_text(entry.image_id)
        captions = images.setdefault(key, AnnotatedImage(key, "")).captions
        if entry.caption is _REJECTED:
            rejected += 1
        else:
            captions.append(caption_text(entry.caption))
    return Dataset("coco", path, list(images.values()), left_out=Counter({"rejected captions": rejected}))


def _karpathy(path: str, content: dict[str, Any]) -> Dataset:
    images = []
    for entry in content["images"]:
        sentences = list(map(_sentence, entry["sentences"]))
        images.append(
            AnnotatedImage(
                id=id_text(entry.get("cocoid") or entry["filename"]),
                file=files.join(entry.get("filepath") or "", id_text(entry["filename"])),
                split=split_name(entry.get("split"), f"{entry['filename']} in {path}"),
                captions=[caption_text(sentence.raw) for sentence in sentences],
                subjects=tuple(each.subject for each in sentences if isinstance(each.subject, str) and each.subject),
                new_subject=entry.get("new_subject") is True,
            )
        )
    return Dataset(id_text(content.get("dataset") or "karpathy"), path, images)


def _sentence(entry: Any) -> _Sentence:
    if isinstance(entry, _Sentence):
        return entry
    return _Sentence(entry["raw"] if "raw" in entry else " ".join(entry["tokens"]), entry.get("subject"))


def _lines(path: str) -> Iterator[str]:
    with open_lines(path) as lines:
        yield from (line.rstrip("\r\n") for line in lines)


def read_token_file(path: str) -> Dataset | None:
    """None if the file's first photo is not named as a token file names it."""
    images: dict[str, AnnotatedImage] = {}
    for number, line in enumerate(_lines(path), 1):
        match = _TOKEN_LINE.fullmatch(line)
        if not images and not (match and is_image_name(match["file"]) and not re.search("[,;|]", match["file"])):
            if _NAMES_A_PHOTO.search(line):
                return None
            continue  # A title
        if not line.strip():
            continue
        if not match:
            raise InputError(f"{path}, line {number}, is not 'NAME#0<tab>caption': {line[:60]!r}.")
        images.setdefault(match["file"], AnnotatedImage(match["file"], match["file"])).captions.append(match["caption"])
    for name in files.list_names(files.parent(path)):
        split = _FLICKR_SPLIT_FILES.get(name.lower().removeprefix("flickr_8k."))
        for file in read_lines(files.join(files.parent(path), name)) if split else []:
            if file.strip() in images:
                images[file.strip()].split = split
    return (
        Dataset("flickr8k" if "8k" in files.name(path).lower() else "flickr", path, list(images.values()))
        if images
        else None
    )
