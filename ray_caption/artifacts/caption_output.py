"""A caption output folder: its rows and their columns.

First come the columns of `CAPTIONS`, then those of the input's lists, and last the model columns: `confidence`, and
whatever the captioners declare. The parts themselves tell which columns an output has.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.export_record import exported_teachers
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.errors import InputError
from ray_caption.progress import log, meter
from ray_caption.storage import files
from ray_caption.storage.tables import CAPTIONS, PartTable, read_parquet

CONFIDENCE = pa.field("confidence", pa.float32())
KEYWORDS = pa.field("keywords", pa.list_(pa.string()))
KEYWORD_SCORES = pa.field("keyword_scores", pa.list_(pa.float32()))
EMBEDDING = pa.field("embedding", pa.list_(pa.float32()))
_MAX_SMALL_PARTS = 8
_DECLARED_AS = b"ray_caption.column"
"""In a field's metadata, it has the name that a model column was declared with. A list's column has none."""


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
        else:
            teachers |= set(exported_teachers(path))
    return sorted(teachers)


def caption_table(folder: str, embeddings: bool = False) -> PartTable:
    """The output's rows, with the columns that it has so far.

    The recipe's `embeddings` decides on that one column, as the parts of an unfinished upgrade disagree.
    """
    parts = PartTable(folder, CAPTIONS).parts()
    stored = read_parquet(parts[0]).schema if parts else CAPTIONS
    declared = {name: stored.field(column).with_name(name) for name, column in model_column_names(stored).items()}
    if embeddings:
        declared[EMBEDDING.name] = EMBEDDING
    else:
        declared.pop(EMBEDDING.name, None)
    return with_model_columns(caption_table_with(folder, list_columns(stored)), declared.values())


def caption_table_with(folder: str, extras: Sequence[pa.Field]) -> PartTable:
    """A new output's table, for lists with these columns."""
    # A Parquet export that is used as a list brings that metadata along.
    plain = [column.remove_metadata() if _DECLARED_AS in (column.metadata or {}) else column for column in extras]
    table = PartTable(folder, pa.schema([*CAPTIONS, *plain]), max_small_parts=_MAX_SMALL_PARTS)
    return with_model_columns(table, [CONFIDENCE])


def with_model_columns(table: PartTable, declared: Iterable[pa.Field]) -> PartTable:
    """Those that the table lacks come last, so that the others keep their places in an export."""
    schema = table.schema
    for column in declared:
        if column.name in CAPTIONS.names or column.name.startswith("_"):
            raise InputError(f"A model cannot add a column {column.name}, as the output needs that name. Rename it.")
        stored_name = model_column_names(schema).get(column.name)
        if stored_name is None:
            name = free_name(column.name, schema.names)
            schema = schema.append(pa.field(name, column.type, metadata={_DECLARED_AS: column.name}))
        elif schema.field(stored_name).type != column.type:
            raise InputError(
                f"The column {stored_name} of {table.folder} holds {schema.field(stored_name).type}, and a model now "
                f"gives {column.type}. Use another folder, or start again with `overwrite=True`."
            )
    return replace(table, schema=schema)


def add_columns_to_parts(table: PartTable, confirm_lock: Callable[[], None]) -> None:
    """Rewrite the parts with nulls in the table's new columns. Other Parquet readers expect the parts to agree.

    The first part tells the output's columns, so it comes last. After a kill, the next run then does this again.
    """
    parts = table.parts()
    with meter("Adding columns", len(parts), "parts") as shown:
        for part in reversed(parts):
            rows = read_parquet(part)
            confirm_lock()
            table.write_part(part, rows)
            shown.update(shown.done + 1)


def free_name(name: str, taken: Iterable[str]) -> str:
    """Input that has a column such as `confidence` keeps it, and the model's gets `caption_` before its name."""
    lower_case = {each.lower() for each in taken}
    while name.lower() in lower_case:
        name = f"caption_{name}"
    return name


def model_column_names(schema: pa.Schema) -> dict[str, str]:
    """The output's name for each model column, by the name that it was declared with."""
    return {
        field.metadata[_DECLARED_AS].decode(): field.name for field in schema if _DECLARED_AS in (field.metadata or {})
    }


def confidence_column(schema: pa.Schema) -> str:
    return model_column_names(schema)[CONFIDENCE.name]


def list_columns(schema: pa.Schema) -> list[pa.Field]:
    """Those that the output's lists have added."""
    return [field for field in schema if field.name not in (*CAPTIONS.names, *model_column_names(schema).values())]


def count_doubtful(confidences: pa.ChunkedArray, min_confidence: float) -> int:
    """A caption without a confidence does not count."""
    return pc.sum(pc.less(confidences, min_confidence), min_count=0).as_py()


def check_list_columns(table: PartTable, extras: pa.Schema) -> None:
    """A later run may leave out some of the output's list columns, but it cannot add one."""
    kept = {(field.name, field.type) for field in list_columns(table.schema)}
    for column in extras:
        if (column.name, column.type) not in kept:
            raise InputError(
                f"{table.folder} was begun without the list's column {column.name} ({column.type}). "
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
