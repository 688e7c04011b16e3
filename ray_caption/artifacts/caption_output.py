"""A caption output folder: its rows and their columns."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.artifacts.training_set import find_mark
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.storage.tables import CAPTIONS, PartTable, read_parquet

_MAX_SMALL_PARTS = 8
_MODEL_COLUMNS = {"confidence": pa.float32(), "embedding": pa.list_(pa.float32())}
_MARK = b"ray_caption.column"
"""In a field's metadata, it tells those two from a list's columns of the same names."""


def model_copy_folder(output: str, model_id: str) -> str:
    return files.join(output, "_model", model_id)


def is_output(folder: str) -> bool:
    return files.stat(files.join(folder, RECIPE_FILE)) is not None


def teachers_of(datasets: Iterable[str]) -> list[str]:
    """The models that wrote those datasets which are caption outputs, or were exported from one."""
    teachers = set()
    for path in datasets:
        if files.is_folder(path) and is_output(path):
            teachers |= {choice.describe_names() for choice in open_output(path)[1].choices}
        elif mark := find_mark(path):
            teachers |= set(mark.teachers)
    return sorted(teachers)


def caption_table(folder: str, embeddings: bool = False) -> PartTable:
    """The output's rows, with whatever columns its lists have added."""
    return caption_table_with(folder, stored_extras(folder), embeddings)


def caption_table_with(folder: str, extras: Sequence[pa.Field], embeddings: bool = False) -> PartTable:
    """A model's columns come last, so that the others keep their places in an export."""
    taken = [column.name for column in extras]
    own = [
        pa.field(free_name(name, taken), kind, metadata={_MARK: name})
        for name, kind in _MODEL_COLUMNS.items()
        if embeddings or name != "embedding"
    ]
    return PartTable(folder, pa.schema([*CAPTIONS, *extras, *own]), max_small_parts=_MAX_SMALL_PARTS)


def free_name(name: str, taken: Iterable[str]) -> str:
    """Input that has a `confidence` or `embedding` column keeps it, and ours gets `caption_` before its name."""
    lower_case = {each.lower() for each in taken}
    while name in lower_case:
        name = f"caption_{name}"
    return name


def model_column_names(schema: pa.Schema) -> dict[str, str]:
    """The output's names for `confidence` and, if it has that, `embedding`."""
    return {field.metadata[_MARK].decode(): field.name for field in schema if _MARK in (field.metadata or {})}


def confidence_column(schema: pa.Schema) -> str:
    return model_column_names(schema)["confidence"]


def stored_extras(folder: str) -> list[pa.Field]:
    """The columns that the output's lists have added."""
    parts = PartTable(folder, CAPTIONS).parts()
    schema = read_parquet(parts[0]).schema if parts else CAPTIONS
    return [field for field in schema if field.name not in (*CAPTIONS.names, *model_column_names(schema).values())]


def count_doubtful(confidences: pa.ChunkedArray, min_confidence: float) -> int:
    """A caption without a confidence does not count."""
    return pc.sum(pc.less(confidences, min_confidence), min_count=0).as_py()


def check_extra_fields(folder: str, stored: Sequence[pa.Field], extras: pa.Schema) -> None:
    """A later run may leave out some of the output's list columns, but it cannot add one."""
    kept = {(field.name, field.type) for field in stored}
    for column in extras:
        if (column.name, column.type) not in kept:
            raise InputError(
                f"{folder} was begun without the list's column {column.name} ({column.type}). "
                "Use another folder, or start again with `overwrite=True`."
            )


def warn_of_foreign_files(table: PartTable) -> None:
    ours = set(map(files.name, table.parts()))
    others = [name for name in files.list_names(table.folder) if name not in ours and name[0] not in "._"]
    if others:
        log.warning(
            "%s also holds %s, which Parquet readers will trip over; `export` does not", table.folder, others[0]
        )


def open_output(path: files.PathLike) -> tuple[PartTable, Recipe]:
    folder = files.resolve(path)
    recipe = Recipe.find(files.join(folder, RECIPE_FILE))
    if recipe is None:
        raise InputError(f"{path} is not a caption output. Make one with: ray-caption caption PHOTOS -o {path}")
    return caption_table(folder, recipe.embeddings), recipe
