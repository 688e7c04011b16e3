"""Text files as people save them."""

import codecs
import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.storage import files

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-16le", "utf-16be"]
# Windows' own for Western Europe, Cyrillic, Chinese and Japanese. A short text fits too many others.
_CODE_PAGES = ["cp1252", "cp1251", "gb18030", "cp932"]
_MIN_CONFIDENCE = 0.08
"""Below this, a guess rests on an accent or two, and chardet takes "café.jpg" for Cyrillic."""
_BLOCK_BYTES = 1 << 20
_FIRST_LINE_ENDS_IN_CR = re.compile(r"[^\r\n]*\r(?!\n)")


def _encoding(data: bytes, path: str) -> str:
    import chardet  # It is slow to import, and a table in plain ASCII never needs it.

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES)
    encoding = (found["encoding"] or "ascii").lower().replace("ascii", "utf-8")
    if encoding not in _UNICODE:
        encoding = encoding if found["confidence"] >= _MIN_CONFIDENCE else "windows-1252"
        _tell_of_encoding(path, encoding)
    return encoding


@functools.lru_cache(maxsize=64)  # A file is often opened twice.
def _tell_of_encoding(path: str, encoding: str) -> None:
    log.info("%s is not Unicode, and is read as %s. If that is wrong, save it as UTF-8.", path, encoding)


@contextmanager
def open_lines(path: str) -> Iterator[Iterator[str]]:
    """A file's lines, each with its end, in one pass and bounded memory."""
    with files.open_read(path) as file:
        yield itertools.chain.from_iterable(_whole_lines(_decoded_blocks(_unpacked(file, path), path)))


def text_suffix(path: str) -> str:
    """The suffix that tells a text's format: `.tsv` for `a.tsv.gz` too."""
    return files.suffix(path.lower().removesuffix(".gz"))


def _unpacked(file: BinaryIO, path: str) -> Callable[[int], bytes]:
    """A function that reads on, through gzip if the name says so."""
    read = gzip.GzipFile(fileobj=file, mode="rb").read if files.suffix(path) == ".gz" else file.read

    def read_on(size: int) -> bytes:
        try:
            return read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is not a whole gzip file ({error}). Fetch or pack it again.") from None

    return read_on


def _decoded_blocks(read: Callable[[int], bytes], path: str) -> Iterator[str]:
    """Plain ASCII says nothing of the encoding, so chardet is shown the first block that holds anything else."""
    blocks = iter(lambda: read(_BLOCK_BYTES), b"")
    for block in blocks:
        if block.isascii() and b"\0" not in block:  # UTF-16 has nulls.
            yield block.decode()
            continue
        block += read(1024)  # The first accent may lie across the block's end.
        try:
            yield from codecs.iterdecode(itertools.chain([block], blocks), _encoding(block, path))
        except UnicodeError:
            raise InputError(
                f"{path} is not a text file in a known encoding. Unpack it, or save it as UTF-8."
            ) from None


def _whole_lines(blocks: Iterator[str]) -> Iterator[list[str]]:
    """A lone CR ends a line only in a file whose first line ends so. Elsewhere it is part of a caption."""
    unfinished, newline = "", None
    for block in blocks:
        if newline is None:
            newline = "" if _FIRST_LINE_ENDS_IN_CR.match(block) else "\n"
        *lines, unfinished = io.StringIO(unfinished + block, newline).readlines()
        yield lines
    yield [unfinished] if unfinished else []


def read_text(path: str) -> str:
    return decode_text(files.read_bytes(path), path)


def decode_text(data: bytes, path: str) -> str:
    try:
        return data.decode(_encoding(data, path))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text in a known encoding (byte {error.start}). Save it as UTF-8.") from None


def read_lines(path: str) -> list[str]:
    """Lines without their ends. Unlike `splitlines`, this leaves U+2028 or a lone CR inside a caption alone."""
    text = read_text(path)
    return [line.rstrip("\r") for line in text.split("\n" if "\n" in text else "\r")]


def read_json(path: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    return parse_json(read_text(path), path, object_hook)


def parse_json(text: str, where: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(text, strict=False, object_hook=object_hook)
    except json.JSONDecodeError as error:
        line = "" if where.endswith(",") else f"line {error.lineno}, "  # The place of one line of JSON Lines names it.
        place = f"{line}column {error.colno}"
        raise InputError(f"{where} is not valid JSON: {error.msg} at {place}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where} has JSON that is nested too deeply, or a number that is too long.") from None
