"""`{caption}` and `{keywords}` in a fallback's prompt: what the first model wrote of each image."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import KEYWORDS, list_columns, model_column_names
from ray_caption.artifacts.recipe import Recipe
from ray_caption.batch.plan import Plan
from ray_caption.storage.lookup import lookup_of

_PREFIX = "_first_"
"""The values travel with the images under it, apart from the fallback's own columns of those names."""


def told_columns(recipe: Recipe, output: pa.Schema) -> dict[str, str]:
    """The output's column for each such name in the fallback's prompt. A list's column of the same name comes first."""
    asked = set(recipe.fallback.prompt_columns if recipe.fallback else [])
    asked -= {column.name for column in list_columns(output)}
    offered = {"caption": "caption", KEYWORDS.name: model_column_names(output).get(KEYWORDS.name)}
    return {name: column for name, column in offered.items() if column and name in asked}


@contextmanager
def telling(plan: Plan, rows: Iterable[pa.Table], columns: Mapping[str, str]) -> Iterator[None]:
    """Meanwhile, the plan's images carry their values in these `told_columns` of the rows."""
    if not columns:
        yield
        return
    schema = pa.schema((name, pa.string()) for name in ("uri", *(_PREFIX + name for name in columns)))
    texts = (pa.table([_as_text(part[name]) for name in ("uri", *columns.values())], schema=schema) for part in rows)
    with lookup_of(texts, schema) as lookup:

        def with_values(items: pa.Table) -> pa.Table:
            found = lookup.find(items["uri"]).drop_columns("uri")
            return pa.table([*items.columns, *found.columns], schema=pa.schema([*items.schema, *found.schema]))

        earlier, plan.add_columns = plan.add_columns, with_values
        try:
            yield
        finally:
            plan.add_columns = earlier


def prompt_values(row: Mapping[str, object]) -> dict[str, object]:
    """An image's row, with the first model's values under the names that a prompt has for them."""
    return {**row, **{name.removeprefix(_PREFIX): row[name] for name in row if name.startswith(_PREFIX)}}


def _as_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(values, ", ") if pa.types.is_list(values.type) else values
