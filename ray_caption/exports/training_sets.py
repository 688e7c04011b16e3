"""Photos with their captions, as a folder that a trainer reads: WebDataset shards, or Hugging Face's image folder."""

import io
import itertools
import json
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from PIL import ExifTags, Image

from ray_caption.artifacts.caption_output import confidence_column
from ray_caption.artifacts.corrections import PERSON, is_by_person
from ray_caption.config.settings import BatchSettings, UrlSettings
from ray_caption.errors import RayCaptionError, TemporaryError
from ray_caption.exports.selection import DOUBTFUL
from ray_caption.exports.set_folder import METADATA, SetFolder
from ray_caption.images.decoding_process import DecodingCrashedError, decoding_process
from ray_caption.images.formats import BoundedJpeg
from ray_caption.images.loading import read_failure
from ray_caption.progress import counted, log, meter
from ray_caption.sources.containers.index import content_version
from ray_caption.sources.downloads import OptedOutError
from ray_caption.sources.folders import Skipped
from ray_caption.sources.reading import Content, read_items
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.tables import CHECKSUM, ErrorKind
from ray_caption.storage.threads import map_ahead

_SHARD_PHOTOS, _SHARD_BYTES = 10_000, 512 * 2**20
_WRITES_AT_ONCE = 16
_PLAIN_FORMATS = {"JPEG": ".jpg", "PNG": ".png", "WEBP": ".webp", "GIF": ".gif", "BMP": ".bmp"}
"""Those that any Pillow opens, with their suffixes."""
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_CONVERTED = BoundedJpeg(9000)
"""Pillow warns of an image with many more pixels than such a square has."""


class _Sample(NamedTuple):
    key: str
    """A hash of the `uri`. No name of a user's can lead out of the folder, or break WebDataset's rule on dots."""
    suffix: str
    photo: bytes
    record: dict[str, Any]


def _write_webdataset(samples: Iterator[_Sample], folder: SetFolder) -> int:
    """Returns the photos written."""
    photos = 0
    for number, first in enumerate(samples):
        with folder.open_write(f"{number:06d}.tar") as file, tarfile.open(fileobj=file, mode="w") as shard:
            for sample in itertools.islice(itertools.chain([first], samples), _SHARD_PHOTOS):
                # Loaders pick a field by its suffix, so all photos get the same one.
                _add(shard, f"{sample.key}.jpg", sample.photo)
                _add(shard, f"{sample.key}.txt", sample.record["caption"].encode())
                _add(shard, f"{sample.key}.json", json.dumps(sample.record).encode())
                photos += 1
                if file.tell() >= _SHARD_BYTES:
                    break
    return photos


def _add(shard: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    shard.addfile(member, io.BytesIO(data))


def _write_image_folder(samples: Iterator[_Sample], folder: SetFolder) -> int:
    def write(sample: _Sample) -> dict[str, Any]:
        name = f"{sample.key[:2]}/{sample.key}{sample.suffix}"
        folder.write_bytes(name, sample.photo)
        return {"file_name": name, **sample.record}

    photos = 0
    with folder.open_write(METADATA) as metadata:
        for record in map_ahead(write, samples, _WRITES_AT_ONCE):
            metadata.write(json.dumps(record).encode() + b"\n")
            photos += 1
    return photos


TRAINING_SETS = {"webdataset": _write_webdataset, "huggingface": _write_image_folder}


def write_training_set(
    format: str, parts: Iterable[pa.Table], folder: SetFolder, teachers: list[str], urls: UrlSettings
) -> int:
    """Write the trusted rows whose photos can be read, in place of an earlier export. Returns how many."""
    left_out, doubtful = Skipped(), 0

    def trusted() -> Iterator[pa.Table]:
        nonlocal doubtful
        for part in parts:
            doubtful += pc.sum(part[DOUBTFUL], min_count=0).as_py()
            yield part.filter(pc.field("caption").is_valid() & ~pc.field(DOUBTFUL))

    samples = _samples(trusted(), urls, left_out)
    first = next(samples, None)
    if first is None:
        why = f": {left_out.describe()}" if left_out.counts else "."
        way_on = " To keep doubtful captions, use `min_confidence=0`." if doubtful and not left_out.counts else ""
        raise RayCaptionError(f"No captioned photo is left to export, so nothing was written{why}{way_on}")
    with folder.staging():
        photos = TRAINING_SETS[format](itertools.chain([first], samples), folder)
        if left_out.counts:
            log.warning("left out %s: %s", counted(left_out.counts.total(), "photo"), left_out.describe())
        folder.commit(teachers, photos, doubtful)
    return photos


def _samples(parts: Iterable[pa.Table], urls: UrlSettings, left_out: Skipped) -> Iterator[_Sample]:
    limits = BatchSettings()
    with meter("Exporting", None) as shown:
        for part in parts:
            confidence = confidence_column(part.schema)
            contents = read_items(part.drop_columns("source_version"), limits.reads_in_flight, limits.max_bytes, urls)
            rows = part.select(["uri", "caption", "source_version", CHECKSUM, "model_id", confidence]).to_pylist()
            for row, content, by_person in zip(rows, contents, is_by_person(part), strict=True):
                photo = _photo(row, content, left_out)
                if photo is None:
                    continue
                # Readers take each line of a text for a caption of its own.
                record = {"caption": " ".join(row["caption"].splitlines()), "confidence": row[confidence]}
                record |= {"source": row["uri"], "origin": "model-labelled", "model_id": row["model_id"]}
                record |= {"origin": PERSON, "model_id": None} if by_person else {}
                yield _Sample(fingerprint(row["uri"]), *photo, record)
                shown.update(shown.done + 1)


def _photo(row: dict[str, Any], content: Content, left_out: Skipped) -> tuple[str, bytes] | None:
    uri = row["uri"]
    if isinstance(content.data, OptedOutError):
        left_out.add("served with X-Robots-Tag: noai (`keep_noai=True` keeps them)", uri)
    elif not isinstance(content.data, bytes):
        kind, error = read_failure(content.data)
        if kind == ErrorKind.UNREACHABLE:
            raise TemporaryError(f"Storage did not answer for {uri}. Run the export again.")
        left_out.add(kind, f"{uri} ({error.rstrip('.')})")
    elif _has_changed(row, content.data, content.version):
        left_out.add("changed since they were captioned (run caption with check_changes)", uri)
    else:
        try:
            return _for_loaders(content.data)
        except (ValueError, TimeoutError, DecodingCrashedError) as error:
            left_out.add("not decoded", f"{uri} ({error})")
    return None


def _has_changed(row: dict[str, Any], photo: bytes, version: str | None) -> bool:
    return content_version(photo) != row[CHECKSUM] if row[CHECKSUM] else version != row["source_version"]


def _for_loaders(photo: bytes) -> tuple[str, bytes]:
    """A suffix and a file that a plain Pillow shows as it was captioned. Most photos are such a file already.

    The others, such as HEIC, a rotated photo or one that needed repair, become an upright JPEG.
    """
    if suffix := _plain_suffix(photo):
        return suffix, photo
    limits = BatchSettings()
    return ".jpg", decoding_process(_CONVERTED.decode_options(limits.max_pixels), limits.decode_seconds).decode(photo)


def _plain_suffix(photo: bytes) -> str | None:
    try:
        with Image.open(io.BytesIO(photo), formats=list(_PLAIN_FORMATS)) as image:
            if image.mode not in _PLAIN_MODES or image.width * image.height > _CONVERTED.longest_side**2:
                return None
            image.draft(None, (1, 1))  # This is only to see that it is whole, so the smallest size will do.
            image.load()
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) in (0, 1)
            return _PLAIN_FORMATS.get(image.format or "", ".jpg") if is_upright else None
    except Exception:  # Pillow's decoders raise nearly every type.
        return None
