"""The columns of lists that ride along to the output."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.errors import InputError
from ray_caption.sources import lists
from ray_caption.sources.finding import Source
from ray_caption.sources.urls import MAY_HOLD_A_SECRET, without_secrets
from ray_caption.storage.tables import CAPTIONS


class ExtraColumns:
    """Those of all the lists. A name that the output needs itself, such as `caption`, gets `input_` before it."""

    def __init__(self, sources: Sequence[Source]) -> None:
        merged: dict[str, pa.Field] = {}
        for column in (column for each in sources for column in lists.extra_columns(each.path, each.image_column)):
            if pa.types.is_dictionary(column.type):  # A category's small codes would overflow in a larger part.
                column = column.with_type(column.type.value_type)
            if merged.setdefault(column.name, column.with_nullable(True)).type != column.type:
                raise InputError(f"The lists give the column {column.name} two different types. Make them agree.")
        self._names = {name: _stored_name(name, list(merged)) for name in merged}
        self.schema = pa.schema(column.with_name(self._names[name]) for name, column in merged.items())

    def as_stored(self, entries: pa.Table) -> pa.Table:
        """Under the output's names, and without the secrets of the links in them."""
        for place, column in enumerate(entries.schema):
            if column.name in self._names and "string" in str(column.type) and _may_hold_secrets(entries[place]):
                cells = pa.array(map(_cleaned, entries[place].to_pylist()), column.type)
                entries = entries.set_column(place, column, cells)
        return entries.rename_columns([self._names.get(name, name) for name in entries.column_names])


def _stored_name(name: str, taken: Sequence[str]) -> str:
    if name.lower() not in CAPTIONS.names and not name.startswith("_"):
        return name
    name = f"input_{name}"
    while name in taken:
        name = f"input_{name}"
    return name


def _may_hold_secrets(cells: pa.ChunkedArray) -> bool:
    if cells.type not in (pa.string(), pa.large_string()):
        return True
    return bool(pc.any(pc.match_substring_regex(cells, MAY_HOLD_A_SECRET)).as_py())


def _cleaned(cell: object) -> object:
    if isinstance(cell, list | tuple):
        return type(cell)(map(_cleaned, cell))
    if isinstance(cell, dict):
        return {key: _cleaned(value) for key, value in cell.items()}
    return without_secrets(cell) if isinstance(cell, str) else cell
