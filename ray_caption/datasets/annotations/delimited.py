"""CSV and its relatives, as spreadsheets and Kaggle write them."""

import csv
import re
from collections.abc import Iterator, Sequence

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
from ray_caption.progress import log
from ray_caption.sources.uris import is_image_name
from ray_caption.storage.csv_header import Header, find_header, plain_name
from ray_caption.storage.text_files import open_lines

_MAX_LINES_IN_A_CELL = 200
# One row of Kaggle's Flickr30k has lost the separator between its number and its caption.
_NUMBER_THEN_CAPTION = re.compile(r"\d+\s{2,}(\S.*)")


def read_delimited(path: str, given: Columns) -> Dataset:
    with open_lines(path) as text:
        lines = list(text)
    start, separator, names = _header(path, lines, given)
    layout = find_layout(path, names, given)
    return from_rows(path, layout, _rows(path, lines, start, separator, names, layout))


def _header(path: str, lines: Sequence[str], given: Columns) -> Header:
    """A file without a header is given one, if its rows are pairs of an image and a caption."""
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} holds no captions.")
    first_row = find_header(lines, lambda cells: len(cells) > 1)
    pair = find_header(lines, lambda cells: len(cells) > 1 and is_image_name(cells[0]) and " " in cells[1])
    if pair and first_row and pair.line == first_row.line:
        return Header(pair.line - 1, pair.separator, ["image", "caption"])
    header = find_header(
        lines, lambda cells: bool(find_image_column(cells, given) and find_caption_columns(cells, given))
    )
    # Given any other line, `find_layout` says which column is missing.
    return header or first_row or Header(1, ",", [lines[0].strip()[:60]])


def _is_pair(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and is_image_name(cells[0]) and " " in cells[1]


def _split(text: str, separator: str) -> list[str] | None:
    """None where the quotes do not pair up."""
    row = re.sub("\r(?!\n)", " ", text.rstrip("\r\n"))
    try:
        return next(csv.reader([row], delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return None


def _rows(
    path: str, lines: Sequence[str], start: int, separator: str, names: list[str], layout: Layout
) -> Iterator[Row]:
    width = max(place for place, name in enumerate(names) if name) + 1
    header, image_at, number = list(map(plain_name, names[:width])), names.index(layout.image), start
    ends_with_caption = layout.captions == [names[width - 1]]

    def is_a_row(line: str) -> bool:
        return any(is_image_name(cell.strip(' "\r\n')) for cell in line.split(separator)[image_at : image_at + 1])

    while number < len(lines):
        text, place = lines[number], f"line {number + 1}"
        number += 1
        # A quoted cell may run over several lines, but not into the next image's row.
        end, cells = number, _split(text, separator)
        last = min(len(lines), number + _MAX_LINES_IN_A_CELL)
        while cells is None and text.count('"') % 2 and end < last and not is_a_row(lines[end]):
            text, end = text + lines[end], end + 1
            cells = _split(text, separator)
        if cells is not None:
            if any(line.count(separator) >= width - 1 for line in lines[number:end]):
                log.warning("%s, %s, opens a quote that closes on line %d. Is that one cell?", path, place, end)
            number = end
        else:  # The quotes are part of the caption, as in files that were never quoted.
            text = lines[number - 1]
            if separator in ",;" and text.count('"') % 2:
                raise InputError(f"{path}, {place}, opens a quote that never closes. Remove it, or close it.")
            cells = text.rstrip("\r\n").split(separator)
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells or list(map(plain_name, cells)) == header:
            continue
        if len(cells) > width:
            *first, rest = text.rstrip(f"\r\n {separator}").split(separator, width - 1)
            if not ends_with_caption or '"' in "".join(first) or rest.lstrip().startswith('"'):
                raise InputError(
                    f"{path}, {place}, has {len(cells)} cells under {width} column names. "
                    f"Put quotes around cells that hold {separator!r}."
                )
            cells = [*first, rest]
        elif len(cells) == 1 and " " in cells[0].strip() and not is_image_name(cells[0].strip()):
            raise InputError(
                f"{path}, {place}, is not a row: {cells[0][:60]!r}. Remove it, or quote a caption of two lines."
            )
        row = dict(zip(names, cells, strict=False))
        if not any(row.get(name, "").strip() for name in layout.captions):
            fused = (_NUMBER_THEN_CAPTION.fullmatch(cell.strip()) for name, cell in row.items() if name != layout.image)
            row[layout.captions[0]] = next((match[1] for match in fused if match), "")
        yield place, row
