"""Photos with their captions, as a folder that a trainer reads: WebDataset shards, or Hugging Face's image folder."""

import array
import io
import itertools
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_caption.artifacts.caption_output import confidence_column
from ray_caption.artifacts.export_record import TRAINING_SET_FILE, ExportRecord
from ray_caption.artifacts.recipe import Recipe
from ray_caption.config.settings import BatchSettings, UrlSettings
from ray_caption.errors import InputError, RayCaptionError, TemporaryError
from ray_caption.images.loading import read_failure
from ray_caption.progress import counted, log, meter
from ray_caption.sources.folders import Skipped
from ray_caption.sources.reading import Content, read_items
from ray_caption.sources.uris import IMAGE_SUFFIXES, image_name
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.tables import ErrorKind
from ray_caption.storage.threads import map_ahead

_SHARD_PHOTOS, _SHARD_BYTES = 10_000, 512 * 2**20
_WRITES_AT_ONCE = 16
_SHARD = re.compile(r"(\d{6})\.tar")
_PHOTO = re.compile(r"[0-9a-f]{2}/([0-9a-f]{16})\.\w+")
_METADATA = "metadata.jsonl"


class _Sample(NamedTuple):
    key: str
    """A hash of the `uri`. No name of a user's can lead out of the folder, or break WebDataset's rule on dots."""
    suffix: str
    photo: bytes
    record: dict[str, Any]


def _write_webdataset(samples: Iterator[_Sample], dest: str) -> tuple[int, Callable[[str], bool]]:
    """Returns the photos written, and a test of whether a path below `dest` is a file that it wrote."""
    photos = shards = 0
    for first in samples:
        path = files.join(dest, f"{shards:06d}.tar")
        with files.open_write(path) as file, tarfile.open(fileobj=file, mode="w") as shard:
            for sample in itertools.islice(itertools.chain([first], samples), _SHARD_PHOTOS):
                # Loaders pick a field by its suffix, so all photos get the same one.
                _add(shard, f"{sample.key}.jpg", sample.photo)
                _add(shard, f"{sample.key}.txt", sample.record["caption"].encode())
                _add(shard, f"{sample.key}.json", json.dumps(sample.record).encode())
                photos += 1
                if file.tell() >= _SHARD_BYTES:
                    break
        shards += 1
    return photos, lambda name: bool(_SHARD.fullmatch(name)) and int(name[:6]) < shards


def _add(shard: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    shard.addfile(member, io.BytesIO(data))


def _write_image_folder(samples: Iterator[_Sample], dest: str) -> tuple[int, Callable[[str], bool]]:
    def write(sample: _Sample) -> tuple[str, dict[str, Any]]:
        name = f"{sample.key[:2]}/{sample.key}{sample.suffix}"
        files.write_bytes(files.join(dest, name), sample.photo)
        return sample.key, {"file_name": name, **sample.record}

    keys = array.array("Q")
    with files.open_write(files.join(dest, _METADATA)) as metadata:
        for key, record in map_ahead(write, samples, _WRITES_AT_ONCE):
            metadata.write(json.dumps(record).encode() + b"\n")
            keys.append(int(key, 16))
    written = np.sort(np.frombuffer(keys, np.uint64))

    def is_written(name: str) -> bool:
        photo = _PHOTO.fullmatch(name)
        if photo is None:
            return name == _METADATA
        key = np.uint64(int(photo[1], 16))
        return bool(written.searchsorted(key, "left") < written.searchsorted(key, "right"))

    return len(keys), is_written


TRAINING_SETS = {"webdataset": _write_webdataset, "huggingface": _write_image_folder}


def write_training_set(
    format: str, parts: Iterable[pa.Table], recipe: Recipe, dest: str, overwrite: bool, urls: UrlSettings
) -> int:
    """Write the captioned rows whose photos can be read, in place of an earlier export. Returns how many."""
    if files.stat(dest):
        raise InputError(f"{dest} is a file. Name a folder for the {format} export.")
    is_earlier_export = ExportRecord.find(files.join(dest, TRAINING_SET_FILE)) is not None
    if not (overwrite or is_earlier_export) and any(name[0] != "." for name in files.list_names(dest)):
        raise InputError(f"{dest} has files, and is not an earlier export. Use another folder, or `overwrite=True`.")
    left_out = Skipped()
    samples = _samples(parts, urls, left_out)
    first = next(samples, None)
    if first is None:
        why = f": {left_out.describe()}" if left_out.counts else "."
        raise RayCaptionError(f"No captioned photo is left to export, so nothing was written{why}")
    ExportRecord(photos=None, teachers=[each.describe_names() for each in recipe.choices]).save(
        files.join(dest, TRAINING_SET_FILE)
    )
    photos, is_written = TRAINING_SETS[format](itertools.chain([first], samples), dest)
    for info in files.walk(dest, depth=1) if is_earlier_export else []:
        name = info.path.removeprefix(f"{dest}/")
        if (name == _METADATA or _SHARD.fullmatch(name) or _PHOTO.fullmatch(name)) and not is_written(name):
            files.delete(info.path)
    if left_out.counts:
        log.warning("left out %s: %s", counted(left_out.counts.total(), "photo"), left_out.describe())
    return photos


def _samples(parts: Iterable[pa.Table], urls: UrlSettings, left_out: Skipped) -> Iterator[_Sample]:
    limits = BatchSettings()
    with meter("Exporting", None) as shown:
        for part in parts:
            part, confidence = part.filter(part["caption"].is_valid()), confidence_column(part.schema)
            contents = read_items(part.drop_columns("source_version"), limits.reads_in_flight, limits.max_bytes, urls)
            rows = part.select(["uri", "caption", "source_version", "model_id", confidence]).to_pylist()
            for row, content in zip(rows, contents, strict=True):
                photo = _photo(row, content, left_out)
                if photo is None:
                    continue
                # Readers take each line of a text for a caption of its own.
                record = {"caption": " ".join(row["caption"].splitlines()), "confidence": row[confidence]}
                record |= {"source": row["uri"], "origin": "model-labelled", "model_id": row["model_id"]}
                yield _Sample(fingerprint(row["uri"]), _suffix(row["uri"]), photo, record)
                shown.update(shown.done + 1)


def _photo(row: dict[str, Any], content: Content, left_out: Skipped) -> bytes | None:
    uri = row["uri"]
    if not isinstance(content.data, bytes):
        kind, error = read_failure(content.data)
        if kind == ErrorKind.UNREACHABLE:
            raise TemporaryError(f"Storage did not answer for {uri}. Run the export again.")
        left_out.add(kind, f"{uri} ({error.rstrip('.')})")
    elif content.version != row["source_version"]:
        left_out.add("changed since they were captioned (run caption with check_changes)", uri)
    else:
        return content.data
    return None


def _suffix(uri: str) -> str:
    """Decoders go by content, so the suffix need only say that it is an image."""
    suffix = files.suffix(image_name(uri))
    return suffix if suffix in IMAGE_SUFFIXES - {".jpeg", ".jpe", ".jfif", ".mpo"} else ".jpg"
