"""Which column of a list names the photos, and which photos a cell names."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ray_caption.errors import InputError
from ray_caption.sources.text_tables import plain_name
from ray_caption.sources.uris import IMAGE_SUFFIXES, is_image_name, is_url

URI_COLUMNS = ("uri", "s3uri", "imageuri", "path", "filepath", "imagepath", "filename", "file", "image", "url")
_PHOTO_URL_COLUMNS = ("imageurl", "imgurl", "photoimageurl", "photourl", "imagelink", "imagesrc")
USUAL_COLUMNS = (*URI_COLUMNS, *_PHOTO_URL_COLUMNS)
_PAGE_COLUMNS = ("url", "photourl")
"""In a shop's catalogue or a photo site's table, these may hold the page that shows the photo."""
_PHOTO_WORD = re.compile(r"(main|product|original|featured)?(image|img|photo|picture)s?(url|link|src|path|file)?s?")
_LESSER_PICTURE = re.compile(r"thumb|avatar|profile|logo|icon|mask")
_SAMPLE_ROWS = 200

_SUFFIX = "|".join(sorted(map(re.escape, IMAGE_SUFFIXES)))
MAY_BE_SEVERAL = rf"""(?i)^\s*\[\s*["'\]]|[\s,;|]https?://|(?:{_SUFFIX})\s*[,;|\n]"""
"""Matches every cell that `photos_in` would split, so that a large list's other cells need no closer look."""
_QUOTED_ITEMS = re.compile(r"""\[\s*(?:(?:"[^"]*"|'[^']*')[\s,]*)*\]""")
_BEFORE_URL = re.compile(r"(?<![\s,;|])[\s,;|]++(?=https?://)", re.IGNORECASE)


def photos_in(cell: Any) -> list[str]:
    """A cell may hold a list, or several URLs or file names with commas, semicolons, bars or line ends between."""
    if isinstance(cell, list):
        return [each.strip() for each in cell if isinstance(each, str) and each.strip()]
    text = cell.strip() if isinstance(cell, str) else ""
    if _QUOTED_ITEMS.fullmatch(text):  # As JSON and pandas write a list
        return photos_in([item[1:-1].replace("\\/", "/") for item in re.findall(r""""[^"]*"|'[^']*'""", text)])
    if is_url(text):
        urls = _BEFORE_URL.split(text)
        # A resizing service's URL may itself hold several, as in `?layers=https://a,https://b`.
        is_nested = urls[0].count("://") > 1 and len(text.split()) == 1
        return [text] if is_nested or len(urls) == 1 else [url.rstrip(",;| ") for url in urls]
    names = photos_in(re.split(r"[,;|\n]", text))
    return names if len(names) > 1 and all(map(is_image_name, names)) else [text] if text else []


def names_photo(cell: Any) -> bool:
    """Whether it is a URL, or a name with an image's suffix."""
    return any(is_url(entry) or is_image_name(entry) for entry in photos_in(cell)[:1])


def _has_image_suffix(cell: Any) -> bool:
    return any(is_image_name(re.split("[?#]", entry)[0] if is_url(entry) else entry) for entry in photos_in(cell)[:1])


def is_photo_heading(name: str) -> bool:
    return bool(_PHOTO_WORD.fullmatch(plain_name(name)))


def column_named(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    """The place of the first of the wanted names. Case and punctuation count only if they tell two columns apart."""
    stripped, plain = [name.strip() for name in names], list(map(plain_name, names))
    for name in wanted:
        if name in stripped and name not in USUAL_COLUMNS:
            return stripped.index(name)
        if plain_name(name) and plain_name(name) in plain:
            return plain.index(plain_name(name))
    return None


def find_photo_column(path: str, first_rows: pa.Table, given: str | None) -> int:
    """The one that the user named, else the one with a usual name, else the one whose cells look like photos."""
    names, sample = first_rows.column_names, first_rows.slice(0, _SAMPLE_ROWS)
    texts = {place: cells.to_pylist() for place, cells in enumerate(sample.columns) if "string" in str(cells.type)}
    usual = column_named(names, [given] if given else USUAL_COLUMNS)
    if given:
        if usual is None or usual not in texts:
            raise no_photo_column(path, names, given)
        return usual
    if usual is not None and usual in texts:
        is_page = plain_name(names[usual]) in _PAGE_COLUMNS and any(
            is_url(entry) for cell in first_rows[usual].to_pylist() for entry in photos_in(cell)
        )
        return _instead_of_page(names, texts, usual) if is_page else usual
    found = _best_columns(names, texts)
    if len(found) > 1:
        first, second = (names[place].strip() for place in found[:2])
        raise InputError(f"{path} may have its photos in {first} or {second}. Name one in `image_column`.")
    if not found:
        raise no_photo_column(path, names, None)
    return found[0]


def _instead_of_page(names: Sequence[str], texts: dict[int, list[Any]], page: int) -> int:
    """The column of photos beside one that may hold pages, or else that one."""
    named = column_named(names, _PHOTO_URL_COLUMNS)
    if named is not None and named != page and named in texts:
        return named
    if any(map(_has_image_suffix, texts[page])):
        return page
    # A name without a URL is often only what the download should be called.
    urls = {
        place: cells
        for place, cells in texts.items()
        if any(is_url(entry) for cell in cells for entry in photos_in(cell))
        and not _LESSER_PICTURE.search(names[place].lower())
    }
    found = _best_columns(names, urls)
    return found[0] if len(found) == 1 else page


def _best_columns(names: Sequence[str], texts: dict[int, list[Any]]) -> list[int]:
    """Those that are most like a column of photos, by their names and by most of their cells."""
    ranks = {}
    for place, cells in texts.items():
        filled = list(filter(photos_in, cells))
        with_suffix, with_photo = (
            sum(map(test, filled)) > len(filled) / 2 for test in (_has_image_suffix, names_photo)
        )
        if with_photo:
            is_lesser = _LESSER_PICTURE.search(names[place].lower())
            ranks[place] = (not is_lesser, is_photo_heading(names[place]), with_suffix)
    return [place for place, rank in ranks.items() if rank == max(ranks.values())]


def no_photo_column(path: str, names: Sequence[str], given: str | None) -> InputError:
    wanted = f"of paths or URLs named {given}" if given else "of images"
    # The first row of a table without a header may hold signed URLs.
    listed = ", ".join(repr(name.strip()[:40]) for name in names[:12] if "://" not in name)
    return InputError(
        f"{path} has no column {wanted} among {listed}. Name one of its columns uri, path, file_name or url, "
        "or choose one with `image_column`."
    )
