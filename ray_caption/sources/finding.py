"""Telling what kind of input a name is: a file, a list, a folder, or a pattern."""

import itertools
import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ray_caption.errors import InputError
from ray_caption.sources import lists
from ray_caption.sources.containers.index import CONTAINER_SUFFIXES, is_container
from ray_caption.sources.containers.parquet_images import image_column
from ray_caption.sources.folders import junk_folder, may_be_image
from ray_caption.sources.uris import IMAGE_SUFFIXES
from ray_caption.storage import files
from ray_caption.storage.tables import read_schema

MAX_BRACE_NAMES = 100_000
_BRACES = r"\{\d{1,12}\.\.\d{1,12}\}|\{[^{}/,]*(?:,[^{}/,]*)+\}"
_WILDCARD = re.compile(rf"\*\*/?|\*|\?|\[[^]/]+\]|{_BRACES}")


@dataclass(frozen=True)
class Source:
    """One input that a user named."""

    kind: Literal["file", "folder", "list"]
    path: str
    glob: str = ""
    """What the paths below the folder must match, if anything."""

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


def find_sources(name: files.PathLike) -> list[Source]:
    """A real file or folder wins over reading the name as a pattern."""
    path, typed = files.resolve(name), os.fspath(name)
    if files.stat(path):
        return [Source("list" if _is_list(path) else "file", path)]
    if files.is_folder(path):
        return [Source("folder", path)]
    wildcard = _WILDCARD.search(typed)
    if not wildcard:
        raise InputError(f"{name} does not exist.")
    if _only_braces(typed):
        names = _expand(typed)
        first = files.resolve(names[0])
        if files.is_folder(first) or (files.stat(first) and _is_list(first)):
            return [source for each in names for source in find_sources(each)]
    start = typed.rfind("/", 0, wildcard.start()) + 1
    return [Source("folder", files.resolve(typed[:start] or "."), typed[start:])]


def _is_list(path: str) -> bool:
    suffix = files.suffix(path)
    if suffix == ".parquet":
        return image_column(read_schema(path), path) is None
    if suffix not in (*IMAGE_SUFFIXES, *CONTAINER_SUFFIXES, *lists.LIST_SUFFIXES, ""):
        raise InputError(
            f"{path} is not an image in a supported format, an uncompressed tar shard, a zip archive, "
            "a Parquet file or a list (.txt, .csv)."
        )
    return suffix in lists.LIST_SUFFIXES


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
