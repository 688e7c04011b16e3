"""A caption output folder: its rows and their columns.

First come the columns of `CAPTIONS`, then those of the input's lists, and last the model columns: `confidence`, and
whatever the captioners declare, and `origin`. The parts themselves tell which columns an output has.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.corrections import CORRECTION_COLUMNS, DECLARED_AS, ORIGIN, CaptionTable, model_column_names
from ray_caption.artifacts.export_record import exported_teachers
from ray_caption.artifacts.journal import Journal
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


def caption_table(folder: str, embeddings: bool = False) -> CaptionTable:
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
    return _with_columns(caption_table_with(folder, list_columns(stored)), declared.values())


def caption_table_with(folder: str, extras: Sequence[pa.Field]) -> CaptionTable:
    """A new output's table, for lists with these columns."""
    # A Parquet export that is used as a list brings that metadata along.
    plain = [column.remove_metadata() if DECLARED_AS in (column.metadata or {}) else column for column in extras]
    table = CaptionTable(folder, pa.schema([*CAPTIONS, *plain]), max_small_parts=_MAX_SMALL_PARTS)
    return with_model_columns(table, [CONFIDENCE])


def with_model_columns(table: CaptionTable, declared: Iterable[pa.Field]) -> CaptionTable:
    """Those that the table lacks come last, so that the others keep their places in an export."""
    for column in declared:
        if column.name in CAPTIONS.names or column.name.startswith("_"):
            raise InputError(f"A model cannot add a column {column.name}, as the output needs that name. Rename it.")
        table = _with_columns(table, [column])
    return table


def with_origin(table: CaptionTable, every_column: bool = False) -> CaptionTable:
    """The other columns of corrections come with the first one."""
    return _with_columns(table, CORRECTION_COLUMNS if table.corrections or every_column else [ORIGIN])


def with_corrections(table: CaptionTable, journal: Journal | None = None) -> CaptionTable:
    """With those that the journal has now."""
    return replace(table, corrections=(journal or Journal(table.folder)).latest("correction"))


def _with_columns(table: CaptionTable, declared: Iterable[pa.Field]) -> CaptionTable:
    schema = table.schema
    for column in declared:
        stored_name = model_column_names(schema).get(column.name)
        if stored_name is None:
            name = free_name(column.name.removeprefix("_"), schema.names)
            schema = schema.append(pa.field(name, column.type, metadata={DECLARED_AS: column.name}))
        elif schema.field(stored_name).type != column.type:
            raise InputError(
                f"The column {stored_name} of {table.folder} holds {schema.field(stored_name).type}, and a model now "
                f"gives {column.type}. Use another folder, or start again with `overwrite=True`."
            )
    return replace(table, schema=schema)


def add_columns_to_parts(table: CaptionTable, confirm_lock: Callable[[], None]) -> None:
    """Rewrite the parts with nulls in the table's new columns. Other Parquet readers expect the parts to agree.

    The first part tells the output's columns, so it comes last. After a kill, the next run then does this again.
    """
    table = replace(table, corrections={})  # Until the first part has the columns, they could be dropped again.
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


def further_columns(schema: pa.Schema) -> dict[str, str]:
    """Like `model_column_names`, for those that only some models have, such as the fields of a reply's schema."""
    usual = [each.name for each in (CONFIDENCE, KEYWORDS, KEYWORD_SCORES, EMBEDDING, *CORRECTION_COLUMNS)]
    return {name: stored for name, stored in model_column_names(schema).items() if name not in usual}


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
                "If it was begun with `image_column`, pass that again. Otherwise use another folder, "
                "or start again with `overwrite=True`."
            )


def warn_of_foreign_files(table: PartTable) -> None:
    ours = set(map(files.name, table.parts()))
    others = [name for name in files.list_names(table.folder) if name not in ours and name[0] not in "._"]
    if others:
        log.warning(
            "%s also holds %s, which Parquet readers will trip over; `export` does not", table.folder, others[0]
        )


def open_output(path: files.PathLike, journal: Journal | None = None) -> tuple[CaptionTable, Recipe]:
    """For reading. Its rows have every correction, even one that no part holds yet."""
    table, recipe = open_stored(path, journal)
    return with_origin(table), recipe


def open_stored(path: files.PathLike, journal: Journal | None = None) -> tuple[CaptionTable, Recipe]:
    """With only the columns that its parts have."""
    folder = files.resolve(path)
    recipe = Recipe.find(files.join(folder, RECIPE_FILE))
    if recipe is None:
        raise InputError(f"{path} is not a caption output. Make one with: ray-caption caption PHOTOS -o {path}")
    return with_corrections(caption_table(folder, recipe.embeddings), journal), recipe
