"""Captions in a file of the photo's own name: beside it in a folder, or in a WebDataset shard."""

import posixpath
import unicodedata
from collections import Counter, defaultdict

from ray_caption.datasets.annotations.dataset import (
    MAX_CAPTION_CHARACTERS,
    AnnotatedImage,
    Columns,
    Dataset,
    caption_text,
)
from ray_caption.datasets.annotations.tables import find_caption_columns
from ray_caption.errors import InputError
from ray_caption.sources.containers.shards import sample_key, shard_members
from ray_caption.sources.folders import files_under, without_raw_twins
from ray_caption.sources.uris import is_image_name, member_uri
from ray_caption.storage import files
from ray_caption.storage.text_files import decode_text, parse_json, read_lines

_TEXT_SUFFIXES = (".txt", ".caption")
_MAX_TEXT_BYTES = 100 * MAX_CAPTION_CHARACTERS


def read_sidecars(folder: str) -> Dataset | None:
    """`1.jpg.txt` or `1.txt` for `1.jpg`, with a caption on each line. None if no photo has one."""
    paths = list(files_under(folder))
    texts = {_stem(path): path for path in paths if files.suffix(path) in _TEXT_SUFFIXES}
    images = []
    for path in without_raw_twins(filter(is_image_name, paths)):
        name, text = path.removeprefix(f"{folder}/"), texts.get(_stem(f"{path}.txt")) or texts.get(_stem(path))
        images.append(AnnotatedImage(name, name, captions=list(map(str.strip, read_lines(text))) if text else []))
    return Dataset("folder", folder, images) if any(image.captions for image in images) else None


def _stem(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(path)[0])  # macOS may spell a photo's accents its own way.


def read_shard(path: str, given: Columns) -> Dataset:
    """A photo's captions are the lines of its `.txt`, or else the caption in its `.json`."""
    photos: dict[str, None] = {}
    by_stem: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for member in shard_members(path):
        suffix, where = files.suffix(member.name), f"{member.name!r} in {path}"
        if is_image_name(member.name):
            photos[member.name] = None
        elif suffix in (*_TEXT_SUFFIXES, ".json") and not files.name(member.name).startswith("._"):
            if member.size > _MAX_TEXT_BYTES:
                raise InputError(f"{where} has {member.size:,} bytes; the limit is {_MAX_TEXT_BYTES:,}.")
            text = decode_text(member.read(), where)
            by_stem[_stem(member.name)][suffix] = (
                _in_json(text, given, where) if suffix == ".json" else text.split("\n")
            )
    # A text that has a photo of its very name, as `2024.01.txt` may, is not shared with others of the key `2024`.
    by_key: dict[str, dict[str, list[str]]] = defaultdict(dict)
    claimed = {stem for name in photos for stem in (_stem(name), _stem(f"{name}.txt")) if "." in files.name(stem)}
    for stem in sorted(by_stem.keys() - claimed, key=lambda stem: ("caption" in stem.rpartition(".")[2], stem)):
        by_key[sample_key(stem)] |= by_stem[stem]

    order = (".json",) if given.caption else (*_TEXT_SUFFIXES, ".json")
    images = []
    for name in photos:
        texts = by_key[sample_key(_stem(name))] | by_stem.get(_stem(f"{name}.txt"), {}) | by_stem.get(_stem(name), {})
        captions = next((texts[kind] for kind in order if kind in texts), [])
        key = posixpath.splitext(name)[0].encode(errors="backslashreplace").decode()
        uri = member_uri("tar", name, path)
        images.append(AnnotatedImage(f"{files.name(path)}/{key}", uri, captions=list(map(str.strip, captions))))
    return Dataset("shard", path, images, left_out=Counter({"empty shards": int(not photos and not by_stem)}))


def _in_json(text: str, given: Columns, where: str) -> list[str]:
    record = parse_json(text, where)
    families = find_caption_columns(list(record), given) if isinstance(record, dict) else []
    cells = [record[name] for family in families[:1] for name in family]
    texts = [text for cell in cells for text in (cell if isinstance(cell, list) else [cell]) if isinstance(text, str)]
    try:
        return list(map(caption_text, texts))
    except TypeError as error:
        raise InputError(f"{where} cannot be read: {error}.") from None
