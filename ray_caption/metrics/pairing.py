"""Pairing captions with their references, though the two may name an image differently."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from ray_caption.artifacts.caption_output import confidence_column, model_column_names, open_output, teachers_of
from ray_caption.artifacts.recipe import warn_of_upper_bound
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.datasets.annotations import read_datasets
from ray_caption.datasets.annotations.dataset import Columns, caption_text, id_text
from ray_caption.errors import InputError
from ray_caption.progress import counted, log
from ray_caption.sources.spelling import loose_name, loose_names
from ray_caption.sources.uris import image_name, parse_uri
from ray_caption.storage import files
from ray_caption.storage.text_files import read_json

_LOOSE = "\0"  # Keeps loose names apart from ids, so that 12.jpg is not taken for the image with the id 12.


class CaptionedImage(NamedTuple):
    """An image with its references, or with the one caption that is to be scored."""

    names: list[str]
    """What the image may be known by, surest first."""
    captions: list[str]
    split: str = ""
    confidence: float | None = None
    keywords: list[str] | None = None
    """Of a result, best first."""
    subjects: tuple[str, ...] = ()
    """Of references that mark them."""
    new_subject: bool = False


def read_results(path: str) -> Iterator[CaptionedImage]:
    if files.is_folder(path):
        table, recipe = open_output(path)
        warn_of_upper_bound(recipe)
        confidence, keywords = confidence_column(table.schema), _keywords_column(table.schema)
        columns = [name for name in table.schema.names if name in ("uri", "caption", "image_id", confidence, keywords)]
        for part in table.read(columns):
            for row in part.to_pylist():
                if row["caption"] is not None:
                    ids = [] if row.get("image_id") is None else [str(row["image_id"])]
                    names = [row["uri"], *ids, *_endings(row["uri"])]
                    yield CaptionedImage(
                        names, [row["caption"]], confidence=row[confidence], keywords=row.get(keywords)
                    )
        return
    if files.stat(path) is None:
        raise InputError(f"{path} does not exist.")
    if path.lower().endswith((".parquet", ".csv")):
        raise InputError(f"{path} is a table. Name the output's folder, or a COCO results file.")
    entries = read_json(path)
    try:
        for entry in entries if isinstance(entries, list) else [None]:
            key = id_text(entry["image_id"])  # type: ignore[index]
            yield CaptionedImage([key, image_name(key)], [caption_text(entry["caption"])])  # type: ignore[index]
    except (KeyError, TypeError):
        raise InputError(f"{path} is not a COCO results file: a list of objects with image_id and caption.") from None


def _keywords_column(schema: pa.Schema) -> str | None:
    """The model's own comes first. One that a list brought counts only if it holds lists of words."""
    name = model_column_names(schema).get("keywords", "keywords")
    return name if name in schema.names and schema.field(name).type == pa.list_(pa.string()) else None


def _endings(uri: str) -> list[str]:
    """`b/c.jpg` and `c.jpg` for `/a/b/c.jpg`, as a table names photos from any folder; then `prepare`'s loose names."""
    parts = (parse_uri(uri).member or uri).split("/")
    endings = ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
    return [*endings, image_name(uri), *(_LOOSE + name for name in loose_names(image_name(uri)))]


def read_references(path: str, columns: Columns) -> Iterator[CaptionedImage]:
    folder = WorkDir(files.parent(path) if files.name(path) == "corpus.parquet" else path)
    is_corpus = files.stat(folder.corpus_path) is not None
    teachers = folder.vocabulary().teachers if files.stat(folder.vocabulary_path) and is_corpus else teachers_of([path])
    if teachers:
        log.warning(
            "the references are model-labelled, so scores show how near captions are to %s", ", ".join(teachers)
        )
    if is_corpus:
        for row in folder.corpus():
            yield CaptionedImage(_reference_names(row.image_id, row.uri), row.captions, row.split)
        return
    for dataset in read_datasets(path, columns):
        for image in dataset.images:
            names = _reference_names(f"{dataset.name}/{image.id}", image.file)
            yield CaptionedImage(
                names, image.captions, image.split or "", subjects=image.subjects, new_subject=image.new_subject
            )


def _reference_names(image_id: str, file: str) -> list[str]:
    name = image_name(file)
    return [image_id.partition("/")[2], image_id, file, name, posixpath.splitext(name)[0], _LOOSE + loose_name(name)]


def pair_up(results: Sequence[CaptionedImage], truth: Sequence[CaptionedImage]) -> dict[int, CaptionedImage]:
    """Each result under the index of its references."""
    bearers: dict[str, tuple[int, set[int]]] = {}
    for index, image in enumerate(truth):
        for rank, name in enumerate(image.names):
            # One image's id beats another's file name.
            if name not in bearers or rank < bearers[name][0]:
                bearers[name] = (rank, set())
            if rank == bearers[name][0]:
                bearers[name][1].add(index)
    matched: dict[int, CaptionedImage] = {}
    for result in results:
        known = next((name for name in result.names if name in bearers), None)
        if known is None:
            continue
        index, *others = bearers[known][1]
        if others:
            raise InputError(
                f"{len(others) + 1} images in the references are called {known}, so its caption fits none."
            )
        if index in matched:
            raise InputError(
                f"{matched[index].names[0]} and {result.names[0]} are two captions for one image. Keep one."
            )
        matched[index] = result
    return matched


def read_pairs(path: str, truth: Sequence[CaptionedImage], split: str | None) -> dict[int, CaptionedImage]:
    """The captions in `path` that have references in this split, each under the index of its references."""
    wanted = {index for index, image in enumerate(truth) if split in (None, image.split)}
    results = list(read_results(files.resolve(path)))
    # Matching comes first, so that an image of another split is not taken for a namesake in this one.
    known = pair_up(results, truth)
    matched = {index: result for index, result in known.items() if index in wanted}
    if not matched:
        found = f"{results[0].names[0]} among the captions" if results else "no captions"
        raise InputError(
            f"No image has both a caption and references: there is {found} in {path}, "
            f"and {truth[min(wanted)].names[0]} among the references."
        )
    log.info(
        "Scoring %s; unscored: %s without a caption, %s without references",
        counted(len(matched), "image"),
        f"{len(wanted) - len(matched):,}",
        f"{len(results) - len(known):,}",
    )
    return matched
