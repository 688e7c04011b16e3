"""The features that touch each photo: XMP sidecars against ExifTool, and downloads against img2dataset."""

import csv
import io
import json
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.breadth.contest import Case, Contender, Contest, ours, program
from benchmarks.breadth.inputs import digits, text, write_output
from ray_caption.storage import files
from tests.support.web_server import web_server

_LATENCY_SECONDS = 0.05
_DISTINCT_PHOTOS = 20


def _photo(seed: int) -> bytes:
    """A JPEG of 640 by 480 pixels, and of about a web photo's bytes."""
    noise = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)
    Image.fromarray(noise).resize((640, 480), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


@contextmanager
def _xmp(folder: Path, photos: int) -> Iterator[Contest]:
    """One ExifTool process writes the same captions and keywords from a table. It need not open the photos."""
    names, photo = text(f"{folder}/photos/", digits(np.arange(photos)), ".jpg"), _photo(0)
    (folder / "photos").mkdir()
    for name in names.to_pylist():
        Path(name).write_bytes(photo)
    versions = pa.array([files.stat(name).version for name in names.to_pylist()])
    write_output(folder, np.arange(photos), names.take, source_version=versions.take)
    rows = pq.read_table(folder / "out", columns=["caption", "keywords"]).to_pylist()
    with open(folder / "tags.csv", "w", newline="") as file:
        cells = ([f"peer/{n}.xmp", row["caption"], ";".join(row["keywords"])] for n, row in enumerate(rows))
        csv.writer(file).writerows([["SourceFile", "XMP-dc:Description", "XMP-dc:Subject"], *cells])
    (folder / "peer").mkdir()
    (folder / "targets.txt").write_text("".join(f"peer/{n}.xmp\n" for n in range(photos)))

    def check() -> None:
        for name in ("photos", "peer"):
            assert sum("a brown dog" in path.read_text() for path in folder.glob(f"{name}/*.xmp")) == photos

    yield Contest(
        ours(folder, "export", "out", "--format", "xmp", "--min-confidence", 0, clears=["photos/*.xmp"]),
        {"ExifTool": program(folder, "exiftool", "-sep", ";", "-csv=tags.csv", "-@", "targets.txt", clears=["peer/*"])},
        check,
    )


@contextmanager
def _served(photos: int) -> Iterator[tuple[pa.Array, pa.Array]]:
    """The URLs and ETags of photos on a loopback server, which adds 50 ms to each request."""
    distinct = list(map(_photo, range(_DISTINCT_PHOTOS)))
    with web_server() as server:
        server.files = {f"/{number}.jpg": distinct[number % len(distinct)] for number in range(photos)}
        server.script = lambda request: time.sleep(_LATENCY_SECONDS)
        tags = [str(zlib.crc32(data)) for data in server.files.values()]
        yield pa.array([server.url + path for path in server.files]), pa.array(tags)


def _img2dataset(folder: Path, photos: int, *options: object) -> Contender:
    """It gives each process whole shards, so there are two of each."""
    shared = ["--url_list", "list.parquet", "--input_format", "parquet", "--output_folder", "peer"]
    shared += ["--processes_count", 2, "--thread_count", 64, "--number_sample_per_shard", -(-photos // 2)]
    return program(folder, "img2dataset", *shared, "--enable_wandb", False, *options, clears=["peer"])


def _count_photos(folder: Path) -> int:
    names = []
    for path in folder.glob("*.tar"):
        with tarfile.open(path) as shard:
            names += shard.getnames()
    return sum(name.endswith(".jpg") for name in names)


@contextmanager
def _training_set(folder: Path, photos: int) -> Iterator[Contest]:
    """Both keep each photo's own bytes."""
    with _served(photos) as (urls, tags):
        write_output(folder, np.arange(photos), urls.take, source_version=tags.take)
        rows = pq.read_table(folder / "out", columns=["uri", "caption"])
        pq.write_table(rows.rename_columns(["url", "caption"]), folder / "list.parquet")
        options = ["--caption_col", "caption", "--output_format", "webdataset", "--disable_all_reencoding", True]
        flags = ["--format", "webdataset", "--min-confidence", 0, "--allow-private-urls"]

        def check() -> None:
            assert _count_photos(folder / "ours") == _count_photos(folder / "peer") == photos

        own = ours(folder, "export", "out", "-o", "ours", *flags, clears=["ours"])
        yield Contest(own, {"img2dataset": _img2dataset(folder, photos, *options)}, check)


@contextmanager
def _urls(folder: Path, photos: int) -> Iterator[Contest]:
    """Both download, decode and resize. Ours also runs a tiny model, and the peer stores no photo."""
    from tests.support.collection import write_tiny_model  # It imports torch, which the other cases need not wait for.

    with _served(photos) as (urls, _):
        pq.write_table(pa.table({"url": urls}), folder / "list.parquet")
        flags = ["--model", write_tiny_model(folder), "--show", 0, "--set", "max_words=8", "--allow-private-urls"]
        options = ["--output_format", "dummy", "--image_size", 16, "--resize_mode", "center_crop"]

        def check() -> None:
            assert len(pq.read_table(folder / "ours")["caption"].drop_null()) == photos
            stats = [json.loads(path.read_text()) for path in folder.glob("peer/*_stats.json")]
            assert sum(each["successes"] for each in stats) == photos

        own = ours(folder, "caption", "list.parquet", "-o", "ours", *flags, clears=["ours"])
        yield Contest(own, {"img2dataset": _img2dataset(folder, photos, *options)}, check)


CASES = [
    Case("xmp", "XMP sidecars", (20, 1000), "photos", _xmp),
    Case("training-set", "A training set from URLs", (20, 2000), "photos", _training_set),
    Case("urls", "`caption` of URLs, with a tiny model", (20, 2000), "photos", _urls),
]
