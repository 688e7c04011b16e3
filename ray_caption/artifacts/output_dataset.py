"""A caption output as training data, with people's captions told apart from the model's."""

from collections.abc import Iterator
from typing import NamedTuple

from ray_caption.artifacts.caption_output import is_output, open_output, teachers_of
from ray_caption.artifacts.corrections import PHOTO_CHANGED, is_by_person, model_column_names
from ray_caption.datasets.annotations import read_datasets, tidied
from ray_caption.datasets.annotations.dataset import Columns, Dataset
from ray_caption.datasets.annotations.tables import Row, find_layout, from_rows
from ray_caption.errors import InputError
from ray_caption.storage import files


class Labelled(NamedTuple):
    """The datasets at one path, and who wrote their captions."""

    datasets: list[Dataset]
    teachers: list[str]
    corrected: set[str]
    """The `uri`s whose captions are people's corrections."""


def read_labelled(path: str, columns: Columns, only_corrections: bool) -> Labelled:
    """Any dataset that is not an output is read whole, whatever `only_corrections` says."""
    table = open_output(path)[0] if files.is_folder(path) and is_output(path) else None
    if table is None or not (table.corrections or only_corrections):
        return Labelled(read_datasets(path, columns), teachers_of([path]), set())
    layout = find_layout(path, table.schema.names, columns)
    layout = layout._replace(captions=["caption"]) if only_corrections else layout
    flag = model_column_names(table.schema).get(PHOTO_CHANGED.name)
    wanted = ["uri", layout.image, *layout.captions, layout.split, *table.affected_columns]
    corrected, changed = set[str](), set[str]()

    def rows() -> Iterator[Row]:
        for part in table.read(list(dict.fromkeys(filter(None, wanted)))):
            for row, by_person in zip(part.to_pylist(), is_by_person(part), strict=True):
                if by_person and "caption" in layout.captions:
                    (changed if row[flag] else corrected).add(row["uri"])
                if (by_person or not only_corrections) and row["uri"] not in changed:
                    yield f"the row of {row['uri']}", row

    dataset = from_rows(path, layout, rows())
    if only_corrections and not corrected:
        raise InputError(f"{path} has no corrections of its present photos. Make some, or drop `only_corrections`.")
    dataset.left_out["changed since their correction"] += len(changed)
    datasets = tidied([dataset], path)
    return Labelled(datasets, teachers_of([path]) if len(dataset.images) > len(corrected) else [], corrected)
