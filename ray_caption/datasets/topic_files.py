"""A user's own topics: a table of images with their words, and a plain list of words."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from ray_caption.errors import InputError
from ray_caption.sources.list_formats import is_text_table
from ray_caption.sources.lists import read_list
from ray_caption.sources.uris import image_name
from ray_caption.storage import files
from ray_caption.storage.tables import TOPICS, PartTable
from ray_caption.storage.text_files import read_lines
from ray_caption.text.tokens import tokenize

_COLUMNS = ("topics", "topic", "attributes", "tags", "keywords", "labels")


@dataclass(frozen=True)
class GivenTopics:
    """Each image's topics, from a user's table."""

    path: str
    words: dict[str, list[str]]

    def of(self, uri: str) -> list[str]:
        """A bare file name in the table stands for any image of that name."""
        found = self.words.get(uri, self.words.get(files.join(files.parent(self.path), image_name(uri))))
        if found is None:
            raise InputError(f"{self.path} has no row for {uri}. Add one; its topics may be empty.")
        return found


def read_topics(path: str) -> GivenTopics:
    """Best first. An image may have one row or several."""
    words: dict[str, list[str]] = {}
    for table in _tables(path):
        names = [name.strip().lower() for name in table.column_names]
        column = next((names.index(name) for name in _COLUMNS if name in names), None)
        if column is None:
            raise InputError(f"{path} has no column of topics. Name one of its columns topics.")
        for uri, cell in zip(table["uri"].to_pylist(), table[column].to_pylist(), strict=True):
            texts = cell if isinstance(cell, list) else [cell]
            new = [word for text in texts if text is not None for word in tokenize(str(text))]
            words[uri] = list(dict.fromkeys([*words.get(uri, []), *new]))
    if not any(words.values()):
        raise InputError(f"{path} holds no topics.")
    return GivenTopics(path, words)


def _tables(path: str) -> Iterator[pa.Table]:
    if files.is_folder(path):
        return PartTable(path, TOPICS).read(["uri", "topics"])
    if files.stat(path) is None:
        raise InputError(f"The topics file {path} does not exist.")
    if not (is_text_table(path) or files.suffix(path) == ".parquet"):
        raise InputError(f"{path} is not a table of topics: that is a .csv, .tsv or .parquet file.")
    return read_list(path)


def read_word_list(path: str) -> list[str]:
    words = [word for line in read_lines(path) for word in tokenize(line.partition("#")[0].replace(",", " "))]
    if not words:
        raise InputError(f"{path} holds no words.")
    return list(dict.fromkeys(words))
