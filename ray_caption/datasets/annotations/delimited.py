"""Annotations in CSV and its relatives, as spreadsheets and Kaggle write them."""

import re
from collections.abc import Iterator

from ray_caption.datasets.annotations.dataset import Columns, Dataset
from ray_caption.datasets.annotations.tables import (
    Layout,
    Row,
    find_caption_columns,
    find_image_column,
    find_layout,
    from_rows,
)
from ray_caption.errors import InputError
from ray_caption.sources.text_tables import Header, TextTable, open_table
from ray_caption.sources.uris import is_image_name

# One row of Kaggle's Flickr30k has lost the separator between its number and its caption.
_NUMBER_THEN_CAPTION = re.compile(r"\d+\s{2,}(\S.*)")


def read_delimited(path: str, given: Columns) -> Dataset:
    with open_table(path) as table:
        header = _header(table, given)
        layout = find_layout(path, header.names, given)
        return from_rows(path, layout, _rows(table, header, layout))


def _header(table: TextTable, given: Columns) -> Header:
    """A file without a header is given one, if its rows are pairs of an image and a caption."""
    first_line = next(filter(str.strip, table.first_lines), None)
    if first_line is None:
        raise InputError(f"{table.path} holds no captions.")
    first_row = table.find_header(lambda cells: len(cells) > 1)
    pair = table.find_header(lambda cells: len(cells) > 1 and is_image_name(cells[0]) and " " in cells[1])
    if pair and first_row and pair.lines.start == first_row.lines.start:
        return pair.as_first_row(["image", "caption"])
    header = table.find_header(
        lambda cells: bool(find_image_column(cells, given) and find_caption_columns(cells, given))
    )
    # Given any other line, `find_layout` says which column is missing.
    return header or first_row or Header(range(1), ",", [first_line.strip()[:60]])


def _rows(table: TextTable, header: Header, layout: Layout) -> Iterator[Row]:
    # Separators at the end of the header make no columns, or a caption's commas would cut it short.
    width = max(place for place, name in enumerate(header.names) if name) + 1
    header = header._replace(headings=header.headings[:width])
    names = header.names
    for line, cells in table.rows(header, names.index(layout.image), last_takes_rest=layout.captions == names[-1:]):
        first = cells[0].strip()
        if " " in first and not is_image_name(first) and not any(map(str.strip, cells[1:])):
            raise InputError(
                f"{table.path}, line {line}, is not a row: {first[:60]!r}. Remove it, or quote a caption of two lines."
            )
        row = dict(zip(names, cells, strict=True))
        if not any(row[name].strip() for name in layout.captions):
            fused = (_NUMBER_THEN_CAPTION.fullmatch(cell.strip()) for name, cell in row.items() if name != layout.image)
            row[layout.captions[0]] = next((match[1] for match in fused if match), "")
        yield f"line {line}", row
