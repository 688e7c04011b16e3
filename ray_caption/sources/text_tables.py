"""The one reader of CSV and its relatives: for lists of images, annotations, topics and tables to join.

A well-formed file is believed, and its cells come back as they were written. Only a row that breaks the rules of
CSV is read in another way, or refused with its line.
"""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.sources.uris import is_image_name, is_url
from ray_caption.storage.text_files import open_lines

_HEADER_WITHIN_LINES = 20
_SEPARATORS = ",;\t|"
_RARE_IN_TEXT = "\t|"
"""Files with these separators are often written without any quoting, so a quote in them may be part of the text."""
_PADDING = " \ufeff"
_LONE_CR = re.compile(r"\r(?![\r\n]|$)")

Row = tuple[int, list[str]]
"""The line that it begins on, counted from 1, and a cell for each column."""


def plain_name(column: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, column.lower()))


class Header(NamedTuple):
    """A table's column names, and where they stand."""

    lines: range
    """The lines that it takes up, counted from 0. The rows follow them."""
    separator: str
    headings: list[str]
    """The names as they are written."""

    @property
    def names(self) -> list[str]:
        return [heading.strip() for heading in self.headings]

    def as_first_row(self, names: list[str]) -> "Header":
        """For a table without a header, whose first row this is."""
        return Header(range(self.lines.start, self.lines.start), self.separator, names)


class TextTable:
    """An open file. Find its header, and then read its rows, once."""

    def __init__(self, path: str, lines: Iterator[str]) -> None:
        self.path = path
        self.first_lines = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
        self._later_lines = lines

    def find_header(self, is_header: Callable[[list[str]], bool]) -> Header | None:
        """The first row whose cells pass the test under some separator. Titles may stand above it."""
        for start in range(len(self.first_lines)):
            readings = [self._as_header(start, separator) for separator in _SEPARATORS]
            passing = [reading for reading in readings if is_header(reading.names)]
            if passing:
                return max(passing, key=lambda reading: len(reading.names))
        return None

    def _as_header(self, start: int, separator: str) -> Header:
        lines = [_LONE_CR.sub(" ", line) for line in self.first_lines[start:]]
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            cells = next(reader)
            written = next(csv.reader(lines, delimiter=separator))
        except csv.Error:  # A cell over the module's size limit is no column name.
            return Header(range(start, start + 1), separator, [])
        # The two differ in more than spaces where a space stands before a quote.
        is_same = [cell.strip() for cell in written] == [cell.strip() for cell in cells]
        return Header(range(start, start + reader.line_num), separator, written if is_same else cells)

    def rows(
        self, header: Header, image_column: int, *, last_takes_rest: bool = False, warn: bool = True
    ) -> Iterator[Row]:
        """The rows under a header, without blank ones and repeats of the header.

        With `last_takes_rest`, the last column may hold the separator without quotes.
        """
        return iter(_Rows(self.path, self._lines_under(header), header, image_column, last_takes_rest, warn))

    def batches(self, header: Header, image_column: int, size: int, *, warn: bool = True) -> Iterator[pa.Table]:
        """The same as `rows`, as columns of text, and many times as fast."""
        return _Rows(self.path, self._lines_under(header), header, image_column, False, warn).batches(size)

    def _lines_under(self, header: Header) -> "_Lines":
        return _Lines(itertools.chain(self.first_lines[header.lines.stop :], self._later_lines))


def text_columns(rows: Sequence[Sequence[str]], headings: Sequence[str]) -> pa.Table:
    """Every cell stays text: an id such as 007 must come out as it went in."""
    return pa.table([pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)], names=headings)


@contextmanager
def open_table(path: str) -> Iterator[TextTable]:
    with open_lines(path) as lines:
        yield TextTable(path, lines)


class _Lines:
    """Feeds a CSV reader, and remembers the lines of the current row so that they can be read again."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.taken: list[str] = []
        self._lines, self._again = lines, deque[str]()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines)
        self.taken.append(line)
        return line

    def take(self, count: int) -> list[str]:
        """So many lines at once, or more if more were given back."""
        self.taken += [*self._again, *itertools.islice(self._lines, max(0, count - len(self._again)))]
        self._again.clear()
        return self.taken

    def give_back(self, keep: int) -> None:
        self._again.extendleft(reversed(self.taken[keep:]))
        del self.taken[keep:]


class _Rows:
    """One pass over a table's rows."""

    def __init__(
        self, path: str, lines: _Lines, header: Header, image_column: int, last_takes_rest: bool, warn: bool
    ) -> None:
        self._path, self._lines, self._header = path, lines, header
        self._separator, self._width = header.separator, len(header.headings)
        self._image_column, self._last_takes_rest, self._warn = image_column, last_takes_rest, warn
        self._line_number = header.lines.stop + 1
        self._image_heading, self._plain_names = header.names[image_column].lower(), list(map(plain_name, header.names))

    def __iter__(self) -> Iterator[Row]:
        reader = csv.reader(self._lines, delimiter=self._separator, strict=True)
        taken, width = self._lines.taken, self._width
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = self._fitted(self._ill_formed())
            else:
                if ' "' in taken[0] and any(_has_space_before_quote(cell, taken) for cell in cells):
                    cells = self._fitted(self._ill_formed())
                elif len(taken) > 1 or len(cells) != width:
                    cells = self._fitted(self._checked(cells))
            line_number = self._line_number
            self._pass_lines()
            if not self._is_filler(cells):
                yield line_number, cells

    def batches(self, size: int) -> Iterator[pa.Table]:
        """Arrow parses each stretch of plain rows. A stretch with any other row is read a row at a time."""
        rows = iter(self)
        while lines := self._lines.take(size):
            batch = _parse_plain(lines, self._header)
            if batch is not None and not self._has_filler(batch):
                self._pass_lines()
                yield batch
                continue
            self._lines.give_back(keep=0)
            if some := [cells for _, cells in itertools.islice(rows, size)]:
                yield text_columns(some, self._header.headings)

    def _pass_lines(self) -> None:
        self._line_number += len(self._lines.taken)
        self._lines.taken.clear()

    def _is_filler(self, cells: Sequence[str]) -> bool:
        """Whether the row is blank, or repeats the header."""
        image = cells[self._image_column].strip(_PADDING).lower()
        if not image and not any(map(str.strip, cells)):
            return True
        return image == self._image_heading and list(map(plain_name, cells)) == self._plain_names

    def _has_filler(self, batch: pa.Table) -> bool:
        images = pc.utf8_trim(batch[self._image_column], _PADDING)
        names = images.filter(pc.less_equal(pc.utf8_length(images), len(self._image_heading))).unique().to_pylist()
        suspects = pa.array([name for name in names if name.lower() in ("", self._image_heading)], pa.string())
        if not len(suspects):
            return False
        columns = batch.filter(pc.is_in(images, suspects)).columns
        return any(map(self._is_filler, zip(*(cells.to_pylist() for cells in columns), strict=True)))

    def _checked(self, cells: list[str]) -> list[str]:
        """A row that the CSV reader accepted, but whose quotes may mean something else."""
        taken = self._lines.taken
        first, last = self._split(taken[0]), self._split(taken[-1])
        may_be_unquoted = self._separator in _RARE_IN_TEXT
        if len(taken) == 1:
            return first if may_be_unquoted and len(cells) < len(first) == self._width else cells
        # A cell of several lines, or two rows that each hold one quote, as in `12"`?
        are_whole_rows = min(len(first), len(last)) >= min(len(cells), self._width)
        with_image = self._names_image(first) + self._names_image(last)
        if are_whole_rows and with_image == 2 and may_be_unquoted:
            self._lines.give_back(keep=1)
            return first
        if are_whole_rows and with_image != 1 and self._warn:
            self._warn = False
            log.warning(
                "%s opens a quote that closes on line %d, so those lines are read as one row. "
                "If they are several, remove the quotes",
                self._where(),
                self._line_number + len(taken) - 1,
            )
        return cells

    def _ill_formed(self) -> list[str]:
        """A row that is not CSV. It has a space before a quoted cell, a lone CR, or quotes as part of its text."""
        self._lines.give_back(keep=0)
        lines = (_LONE_CR.sub(" ", line) for line in self._lines)
        try:
            cells = next(csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True))
        except csv.Error:
            self._lines.give_back(keep=1)
            return self._without_quoting(self._lines.taken[0])
        return self._checked(cells)

    def _without_quoting(self, line: str) -> list[str]:
        cells = self._split(line)
        if max(map(len, cells)) > csv.field_size_limit():
            raise InputError(f"{self._where()} has a cell of over {csv.field_size_limit():,} characters. Shorten it.")
        if self._separator not in _RARE_IN_TEXT:
            if line.count('"') % 2:
                raise InputError(f"{self._where()} opens a quote that never closes. Remove it, or close it.")
            if any(cell.count('"') % 2 for cell in cells[: self._width - self._last_takes_rest]):
                raise InputError(f"{self._where()} has a stray quote. Inside a quoted cell, write each quote twice.")
        return cells

    def _fitted(self, cells: list[str]) -> list[str]:
        """With a cell for each column. Programs leave out empty cells at the end of a row, or add some."""
        width, separator = self._width, self._separator
        if cells == ["```"]:  # The table was copied from a chat or a README, with its code fence.
            return [""] * width
        if not any(map(str.strip, cells[width:])):
            return (cells + [""] * width)[:width]
        *first, rest = self._lines.taken[0].rstrip(f"\r\n {separator}").split(separator, width - 1)
        if not self._last_takes_rest or '"' in "".join(first) or rest.lstrip().startswith('"'):
            raise InputError(
                f"{self._where()} has {len(cells)} cells under {width} column names. "
                f"Put quotes around cells that hold {separator!r}."
            )
        self._lines.give_back(keep=1)
        return [*first, rest]

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self._separator)

    def _names_image(self, cells: list[str]) -> bool:
        cell = cells[self._image_column].strip(' "') if self._image_column < len(cells) else ""
        return is_image_name(cell) or is_url(cell)

    def _where(self) -> str:
        return f"{self._path}, line {self._line_number},"


def _parse_plain(lines: list[str], header: Header) -> pa.Table | None:
    """None unless each line is one whole row of well-formed CSV."""
    text, separator = "".join(lines), header.separator
    if text.startswith("\ufeff") or max(map(len, lines)) > csv.field_size_limit():  # Arrow would let both pass.
        return None
    data = text.encode()
    if '"' in text:
        cell = rf'(?:[^"{separator}\r\n]*|"(?:[^"\r\n]|"")*")'
        if not pc.match_substring_regex(pa.scalar(data), rf"^{cell}(?:[{separator}\r\n]{cell})*$").as_py():
            return None
    names = [str(place) for place in range(len(header.headings))]
    try:
        batch = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:  # A row has too many cells, or too few.
        return None
    return batch.rename_columns(header.headings) if len(batch) == len(lines) else None


def _has_space_before_quote(cell: str, lines: list[str]) -> bool:
    """As in `a.jpg, "A dog"`. A quoted cell may begin so too, but then the file has its quotes doubled."""
    return cell.startswith(" ") and cell.lstrip(" ").startswith('"') and cell.replace('"', '""') not in "".join(lines)
