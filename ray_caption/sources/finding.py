"""Telling what kind of input a name is: a file, a list, a folder, or a pattern."""

import itertools
import math
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ray_caption.errors import DamagedFileError, InputError
from ray_caption.progress import counted, log
from ray_caption.sources import lists
from ray_caption.sources.containers import parquet_images
from ray_caption.sources.containers.index import CONTAINER_SUFFIXES, is_container
from ray_caption.sources.containers.shards import check_uncompressed
from ray_caption.sources.folders import junk_folder, may_be_image
from ray_caption.sources.list_formats import TEXT_LIST_SUFFIXES
from ray_caption.sources.uris import IMAGE_SUFFIXES, parse_uri
from ray_caption.storage import files
from ray_caption.storage.tables import is_ours, read_schema
from ray_caption.storage.text_files import SPREADSHEET_SUFFIXES, text_suffix

MAX_BRACE_NAMES = 100_000
_TRIED = 5
"""Of a folder's lists, and of a list's entries, those that are looked at to tell what it is."""
_TAR = re.compile(r"\.(tar|tgz|tar\.\w+)$", re.IGNORECASE)
_BRACES = r"\{\d{1,12}\.\.\d{1,12}\}|\{[^{}/,]*(?:,[^{}/,]*)+\}"
_WILDCARD = re.compile(rf"\*\*/?|\*|\?|\[[^]/]+\]|{_BRACES}")


@dataclass(frozen=True)
class Source:
    """One input that a user named."""

    kind: Literal["file", "folder", "list"]
    path: str
    glob: str = ""
    """What the paths below the folder must match, if anything."""
    image_column: str | None = None
    """A list's column of photos, if the user named it."""

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return glob_pattern(self.glob or "**")

    @property
    def depth(self) -> int | None:
        return self.glob.count("/") if self.glob and "**" not in self.glob else None

    @property
    def folder(self) -> str:
        return self.path if self.kind == "folder" else files.parent(self.path)

    def matches(self, path: str) -> bool:
        folder = self.path.rstrip("/") + "/"
        return path.startswith(folder) and bool(self._pattern.fullmatch(path, len(folder)))

    def covers(self, path: str) -> bool:
        """Whether listing this source would find the path, if it still existed."""
        if self.kind == "folder":
            is_read = may_be_image(path) or self.opens(path)
            return is_read and self.matches(path) and not junk_folder(path, self.path)
        return self.kind == "list" or path == self.path

    def opens(self, path: str) -> bool:
        """Whether the file is read as a container. A zip beside photos is often their copy, so it must be named."""
        if self.kind == "file":
            return is_container(path)
        is_wanted = files.suffix(path) != ".zip" or "zip" in self.glob.lower().rpartition(".")[2]
        return is_container(path) and is_wanted and not files.name(path).startswith((".", "_"))

    def named_files(self) -> set[str]:
        """Those that a pattern such as `{000..099}.tar` names one by one, so that none may be absent."""
        return {files.join(self.path, name) for name in _expand(self.glob)} if _only_braces(self.glob) else set()


def find_sources(name: files.PathLike, image_column: str | None = None) -> list[Source]:
    """What a name stands for. Of a table, it tells the user which column is read."""
    sources = _sources(name, image_column)
    first = next(lists.read_entries(sources[0].path, None, image_column), None) if sources[0].kind == "list" else None
    if first and first.rows.num_columns > 1:
        where = sources[0].path if len(sources) == 1 else f"{name} ({counted(len(sources), 'list')})"
        column = first.rows.column_names[first.column].strip()
        log.info("%s: photos from %r; `image_column` chooses another", where, column)
    return sources


def _sources(name: files.PathLike, image_column: str | None) -> list[Source]:
    """A real file or folder wins over reading the name as a pattern."""
    path, typed = files.resolve(name), os.fspath(name)
    if files.stat(path):
        return [Source("list", path, image_column=image_column) if _is_list(path) else Source("file", path)]
    if files.is_folder(path):
        return _lists_or_folder(Source("folder", path), image_column)
    wildcard = _WILDCARD.search(typed)
    if not wildcard:
        raise InputError(f"{name} does not exist.")
    if _only_braces(typed):
        names = _expand(typed)
        first = files.resolve(names[0])
        if files.is_folder(first) or (files.stat(first) and _is_list(first)):
            return [source for each in names for source in _sources(each, image_column)]
    start = typed.rfind("/", 0, wildcard.start()) + 1
    return _lists_or_folder(Source("folder", files.resolve(typed[:start] or "."), typed[start:]), image_column)


def _is_list(path: str) -> bool:
    suffix = files.suffix(path)
    if suffix == ".parquet":
        return parquet_images.image_column(read_schema(path), path) is None
    if text_suffix(path) in TEXT_LIST_SUFFIXES:
        return True
    if suffix in SPREADSHEET_SUFFIXES:
        raise InputError(f"{path} is a spreadsheet's own file. Save it as CSV.")
    if _TAR.search(path):
        with suppress(OSError):  # The listing will meet the same fault, and report it.
            check_uncompressed(path, files.read_range(path, 0, 8))
    if suffix not in (*IMAGE_SUFFIXES, *CONTAINER_SUFFIXES, ""):
        raise InputError(
            f"{path} is not an image in a supported format, an uncompressed tar shard, a zip archive, "
            "a Parquet file or a list (.txt, .csv, .tsv, .jsonl)."
        )
    return False


def _lists_or_folder(folder: Source, image_column: str | None) -> list[Source]:
    """A folder or pattern without any image stands for its lists, as LAION and COYO come."""
    found: list[str] = []
    with suppress(OSError):  # The listing will meet the same fault, and report it.
        for paths in _candidate_lists(folder).values():
            # If one is a list, so are the others of its format: a damaged one must not pass unnoticed.
            if any(_lists_photos(path, folder.path, image_column) for path in paths[:_TRIED]):
                found += paths
    return [Source("list", path, image_column=image_column) for path in sorted(found)] or [folder]


def _candidate_lists(folder: Source) -> dict[str, list[str]]:
    """By suffix. There are none once an image or an archive turns up, which in a folder of photos is at once."""
    by_suffix = defaultdict(list)
    for path in (info.path for info in files.walk(folder.path, depth=folder.depth)):
        if not folder.matches(path) or junk_folder(path, folder.path):
            continue
        is_parquet = files.suffix(path) == ".parquet"
        if not is_parquet and (may_be_image(path) or folder.opens(path)):
            return {}
        is_hidden = "/." in (below := path.removeprefix(folder.path)) or "/_" in below
        if (is_parquet or text_suffix(path) in TEXT_LIST_SUFFIXES) and not is_hidden:
            by_suffix[text_suffix(path)].append(path)
    return {} if any(map(_has_images_inside, by_suffix.get(".parquet", [])[:_TRIED])) else by_suffix


def _has_images_inside(parquet: str) -> bool:
    with suppress(DamagedFileError):
        return not _is_list(parquet)
    return False


def _lists_photos(path: str, folder: str, image_column: str | None) -> bool:
    """Captions or annotations that are left of an emptied folder name nothing that exists, and are no list."""
    with suppress(InputError):
        if files.suffix(path) == ".parquet" and is_ours(path):  # An output may lie inside its input.
            return False
        first = next(lists.read_entries(path, None, image_column), None)
        places = map(parse_uri, first.uris.drop_null()[:_TRIED].to_pylist() if first else [])
        are_real = [not files.is_under(place.path, folder) or os.path.isfile(place.path) for place in places]
        return sum(are_real) > len(are_real) / 2
    return False


def glob_pattern(glob: str) -> re.Pattern[str]:
    try:
        return re.compile(_glob_text(glob), re.DOTALL)
    except re.error as error:
        raise InputError(f"{glob} does not exist, and is not a valid glob: {error.msg}.") from None


def _glob_text(glob: str) -> str:
    def meaning(wildcard: str) -> str:
        if wildcard.startswith("{"):
            return f"(?:{'|'.join(map(_glob_text, _choices(wildcard)))})"
        return {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}.get(wildcard) or wildcard.replace(
            "[!", "[^", 1
        )

    literals, meanings = _WILDCARD.split(glob), map(meaning, _WILDCARD.findall(glob))
    return "".join(re.escape(literal) + after for literal, after in zip(literals, [*meanings, ""], strict=True))


def _only_braces(glob: str) -> bool:
    return bool(re.search(_BRACES, glob)) and not re.search(r"[*?\[]", glob)


def _expand(glob: str) -> list[str]:
    choices = list(map(_choices, re.findall(_BRACES, glob)))
    _check_count(math.prod(map(len, choices)), glob)
    literals = re.split(_BRACES, glob)
    return [
        "".join(itertools.chain(*zip(literals, [*picked, ""], strict=True))) for picked in itertools.product(*choices)
    ]


def _choices(braces: str) -> list[str]:
    if "," in braces:
        return braces[1:-1].split(",")
    first, last = sorted(braces[1:-1].split(".."), key=int)
    _check_count(int(last) - int(first) + 1, braces)
    width = len(first) if first.startswith("0") else 0
    return [f"{number:0{width}}" for number in range(int(first), int(last) + 1)]


def _check_count(count: int, glob: str) -> None:
    if count > MAX_BRACE_NAMES:
        raise InputError(f"{glob} stands for {count:,} names; the limit is {MAX_BRACE_NAMES:,}. Use * in its place.")
