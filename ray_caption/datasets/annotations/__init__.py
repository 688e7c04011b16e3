"""Reading annotations. The layout is told from the files; docs/own-data.md lists them all."""

import posixpath
import re
from collections.abc import Callable

from ray_caption.config.settings import SPLIT_NAMES
from ray_caption.datasets.annotations import delimited, paired, published, tables
from ray_caption.datasets.annotations.dataset import Columns, Dataset
from ray_caption.errors import InputError
from ray_caption.sources.folders import files_under
from ray_caption.sources.uris import parse_uri
from ray_caption.storage import files
from ray_caption.storage.text_files import SPREADSHEET_SUFFIXES, text_suffix

_WELL_KNOWN = re.compile(
    r"flickr8k\.token\.txt|results_\d+\.token|results\.csv|(captions|dataset)(_.*)?\.json"
    r"|(captions|metadata)\.(txt|csv|tsv|jsonl|parquet)",
    re.IGNORECASE,
)
_READERS: dict[str, Callable[[str, Columns], Dataset]] = {
    ".json": published.read_json_file,
    ".jsonl": tables.read_json_lines,
    ".ndjson": tables.read_json_lines,
    ".parquet": tables.read_parquet_table,
    ".tar": paired.read_shard,
}


def read_datasets(path: str, columns: Columns = Columns()) -> list[Dataset]:  # noqa: B008 - a tuple
    """The dataset in an annotation file, or those in a folder."""
    if files.stat(path):
        found = [_read_file(path, columns)]
    elif files.is_folder(path):
        found = _read_folder(path, columns)
    else:
        raise InputError(f"{path} does not exist.")
    return tidied(found, path)


def tidied(found: list[Dataset], path: str) -> list[Dataset]:
    """Without the images that have no caption, and with the splits that their paths tell."""
    for dataset in found:
        for image in dataset.images:
            image.captions = [caption for caption in image.captions if caption.strip()]
        dataset.uncaptioned += sum(not image.captions for image in dataset.images)
        dataset.images = [image for image in dataset.images if image.captions]
        # One shard of many may be nothing but failed downloads.
        if not dataset.images and not (len(found) > 1 and dataset.left_out.total()):
            raise InputError(f"{dataset.path} holds no captions.")
    _split_by_path(found, path)
    _split_by_folder(found)
    return found


def _read_file(path: str, columns: Columns) -> Dataset:
    if files.suffix(path) in SPREADSHEET_SUFFIXES:
        raise InputError(f"{path} is a spreadsheet's own file. Save it as CSV.")
    is_streamed = text_suffix(path) in (".jsonl", ".ndjson")  # Only such a reader sees through gzip.
    reader = _READERS.get(text_suffix(path) if is_streamed else files.suffix(path))
    if reader:
        return reader(path, columns)
    return published.read_token_file(path) or delimited.read_delimited(path, columns)


def _read_folder(folder: str, columns: Columns) -> list[Dataset]:
    nearby = [path for path in files_under(folder, depth=2) if not files.name(path).startswith((".", "_"))]
    # Parquet readers pass over folders such as a caption output's `_provenance`.
    nearby = [path for path in nearby if not re.fullmatch(r"/?_[^/]*/[^/]+\.parquet", path.removeprefix(folder))]
    # Beside each shard or folder of photos, img2dataset leaves statistics, and a table that only repeats it.
    shards = {posixpath.splitext(path)[0] for path in nearby if files.suffix(path) == ".tar"}
    downloads = {path.removesuffix("_stats.json") for path in nearby if path.endswith("_stats.json")}
    repeated = shards | set(filter(files.is_folder, downloads))
    nearby = [
        path
        for path in nearby
        if path.removesuffix("_stats.json") not in downloads - {path} and path.removesuffix(".parquet") not in repeated
    ]
    well_known = [path for path in nearby if _WELL_KNOWN.fullmatch(files.name(path))]
    chosen = well_known or [path for path in nearby if files.suffix(path) in (".tar", ".parquet")]
    if chosen:
        return [_read_file(path, columns) for path in chosen]
    sidecars = paired.read_sidecars(folder)
    if sidecars:
        return [sidecars]
    others = [
        path for path in nearby if files.suffix(path) in (".csv", ".tsv", ".jsonl", ".json", *SPREADSHEET_SUFFIXES)
    ]
    if len(others) != 1:
        held = f"both {others[0]} and {others[1]}" if others else "no annotations, and no text files beside its photos"
        raise InputError(f"{folder} holds {held}. Name the annotation file itself.")
    return [_read_file(others[0], columns)]


def _split_by_path(datasets: list[Dataset], folder: str) -> None:
    """Hugging Face's way: `train/metadata.csv`, `test-00000.parquet`. With one name only, it splits nothing."""
    splits = []
    for dataset in datasets:
        words = re.findall("[a-z]+", dataset.path.removeprefix(folder).lower())
        splits.append(next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None))
    is_unsplit = all(each.name in ("table", "shard") and not any(i.split for i in each.images) for each in datasets)
    if is_unsplit and None not in splits and len(set(splits)) > 1:
        for dataset, split in zip(datasets, splits, strict=True):
            for image in dataset.images:
                image.split = split


def _split_by_folder(datasets: list[Dataset]) -> None:
    """Photos in `train/` and `test/`, in any layout. With one name only, it splits nothing."""
    images = [image for dataset in datasets for image in dataset.images]
    if any(image.split for image in images):
        return
    splits = []
    for image in images:
        address = parse_uri(image.file)
        folders = (address.member or address.path).replace("\\", "/").lower().split("/")[:-1]
        splits.append(next((SPLIT_NAMES[name] for name in reversed(folders) if name in SPLIT_NAMES), None))
    # Among folders of cats and trucks, `train` is a vehicle.
    if len(set(splits) - {None}) > 1 and splits.count(None) < len(splits) / 2:
        for image, split in zip(images, splits, strict=True):
            image.split = split
